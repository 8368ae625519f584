"""The pytest option --emulate-gpu, which runs tests that were written for device="cuda" on the CPU."""

from contextlib import ExitStack
from typing import Any

import pytest

from ._gpu.devices import DEVICES
from ._gpu.session import EmulatedGpu, emulate_gpu
from ._ptx import normalize_target_name


class _EmulationSummary:
    def __init__(self, gpu: EmulatedGpu) -> None:
        self.gpu = gpu

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        launches = self.gpu.launches
        terminalreporter.write_line(
            f"lanecheck: {len(launches)} launches emulated on {self.gpu.device.target}, "
            f"{sum(launch.is_exact for launch in launches)} exact, "
            f"{sum(bool(launch.findings) for launch in launches)} with findings"
        )


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lanecheck")
    group.addoption(
        "--emulate-gpu", action="store_true", help="run Triton and FlyDSL kernels on the CPU, with checks"
    )
    group.addoption(
        "--emulate-target",
        default="sm90",
        type=normalize_target_name,
        choices=DEVICES,
        help="the GPU to emulate (sm90)",
    )


def _start_emulation(config: pytest.Config, options: Any) -> None:
    if not options.emulate_gpu or config.pluginmanager.has_plugin("lanecheck-summary"):
        return
    stack = ExitStack()
    config.add_cleanup(stack.close)
    try:
        gpu = stack.enter_context(emulate_gpu(options.emulate_target))
    except (ModuleNotFoundError, RuntimeError) as error:
        raise pytest.UsageError(f"--emulate-gpu: {error}") from None
    config.pluginmanager.register(_EmulationSummary(gpu), "lanecheck-summary")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may query `torch.cuda` when it is imported."""
    _start_emulation(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    """A worker of pytest-xdist has its options only now."""
    _start_emulation(config, config.option)
