"""Tests of emulate_gpu. They need PyTorch and Triton, and no GPU."""

import os

import lanecheck
import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def isolate_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        if "TRITON_CACHE_DIR" not in os.environ:
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def gpu():
    with lanecheck.emulate_gpu(timeout=60) as emulated_gpu:
        yield emulated_gpu
