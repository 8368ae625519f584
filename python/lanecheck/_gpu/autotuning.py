"""Selects an autotuned kernel's configuration, since emulated timings say nothing about a GPU's."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from triton.runtime import Autotuner

from .patching import patch_attributes
from .session import AutotunePolicy, EmulatedGpu, get_active_gpu

# While true, a launch is compiled and loaded, but does not run.
is_dry_run = ContextVar("is_dry_run", default=False)


def _select_config(policy: AutotunePolicy, name: str, configs: list[Any]) -> Any:
    if callable(policy):
        config = policy(name, configs)
        if not hasattr(config, "all_kwargs"):
            raise TypeError(f"autotune returned {config!r} for kernel {name}; it must return a triton.Config")
        return config
    if not -len(configs) <= int(policy) < len(configs):
        raise ValueError(f"autotune is {policy}, but kernel {name} has {len(configs)} configurations")
    return configs[int(policy)]


def _copy_tuner(original: Any, policy: AutotunePolicy) -> Any:
    """The copy has its own cache, so neither the original nor the disk cache learns an emulated choice."""
    tuner = copy.copy(original)
    tuner.cache, tuner.cache_results = {}, False
    has_valid_config = False

    def prune_configs(kwargs: dict[str, Any]) -> list[Any]:
        nonlocal has_valid_config
        has_valid_config = False
        configs = list(type(tuner).prune_configs(tuner, kwargs))
        if isinstance(policy, str):
            return configs
        # With one configuration, Triton 3.9 would skip `reset_to_zero`.
        return [_select_config(policy, tuner.base_fn.__name__, configs)] * 2

    def run_benchmark(call_kernel: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        """Triton skips a configuration that does not fit, and takes the first of equal times."""
        nonlocal has_valid_config
        if has_valid_config and policy != "all":
            return [math.inf] * len(quantiles)
        token = is_dry_run.set(policy != "all")
        try:
            call_kernel()
        finally:
            is_dry_run.reset(token)
        has_valid_config = True
        return [0.0] * len(quantiles)

    tuner.prune_configs, tuner.do_bench = prune_configs, run_benchmark
    return tuner


def patch_autotuner(stack: ExitStack) -> None:
    run_original = Autotuner.run
    tuners_by_gpu: WeakKeyDictionary[EmulatedGpu, dict[Any, Any]] = WeakKeyDictionary()

    def run_tuner(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        gpu = get_active_gpu()
        tuners = tuners_by_gpu.setdefault(gpu, {})
        if original not in tuners:
            tuners[original] = _copy_tuner(original, gpu.autotune)
        tuner = tuners[original]
        tuner.configs = original.configs
        kernel = run_original(tuner, *args, **kwargs)
        original.best_config = tuner.best_config  # Wrappers read it.
        return kernel

    patch_attributes(stack, Autotuner, run=run_tuner)
