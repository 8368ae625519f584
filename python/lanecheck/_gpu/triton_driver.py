"""A Triton driver that compiles for a target with no GPU, and launches on the emulator."""

import functools
import operator
from contextlib import ExitStack
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import ty_to_cpp
from triton.compiler import CompiledKernel
from triton.runtime import OutOfResources

from .autotuning import is_dry_run, patch_autotuner
from .compiled_kernel import (
    ScratchBuffer,
    get_block_size,
    get_code,
    list_scratch_buffers,
    load_module,
    make_launch_config,
)
from .launch_arguments import LaunchArguments
from .launching import LaunchRequest, record_refusal, run_launch
from .patching import patch_attributes
from .results import KernelError, Launch, Size3
from .session import get_active_gpu

_MAX_THREAD_REGISTERS = 255


class _DeviceIndex(int):
    """Equals 0 as a number. Triton keys compiled kernels by device, so each target has its own key."""

    __hash__ = object.__hash__


@functools.cache
def _get_device_index(target: str) -> int:
    return _DeviceIndex()


class _EmulatedDriver:
    map_python_to_cpp_type = staticmethod(ty_to_cpp)

    def __init__(self) -> None:
        self.utils = self

    def get_current_target(self) -> Any:
        device = get_active_gpu().device
        if device.is_amd:
            return GPUTarget("hip", device.target, device.warp_size)
        return GPUTarget("cuda", device.capability, device.warp_size)

    def get_current_device(self) -> int:
        return _get_device_index(get_active_gpu().device.target)

    def set_current_device(self, device: object) -> None:
        pass

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_device_capability(self, device: object = None) -> Any:
        return torch.cuda.get_device_capability()

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_properties(self, device: object) -> dict[str, int | str]:
        properties = get_active_gpu().device
        return {
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "max_num_regs": properties.regs_per_multiprocessor,
            "multiprocessor_count": properties.multi_processor_count,
            "warpSize": properties.warp_size,
            "arch": properties.target,
            "max_threads_per_sm": properties.max_threads_per_multi_processor,
        }

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> None:
        pass

    def clear_cache(self, cache: None) -> None:
        pass

    def unload_module(self, module: object) -> None:
        """Triton 3.9 calls it when it destroys a kernel that a real GPU has loaded."""


def _check_resources(kernel: Any) -> None:
    """Replaces `CompiledKernel._init_handles`, and leaves the kernel unloaded for a real driver."""
    device = get_active_gpu().device
    thread_count = get_block_size(kernel)[0]
    for required, limit, resource in (
        (kernel.metadata.shared, device.shared_memory_per_block_optin, "shared memory"),
        (thread_count, device.max_threads_per_block, "threads"),
    ):
        if required > limit:
            raise OutOfResources(required, limit, resource)
    if not hasattr(kernel, "n_regs"):
        # Wrappers compute occupancy from it. This is its upper bound.
        kernel.n_regs = min(device.regs_per_multiprocessor // thread_count, _MAX_THREAD_REGISTERS)
        kernel.n_spills, kernel.n_max_threads = 0, device.max_threads_per_block


def _allocate_scratch(scratch: ScratchBuffer) -> Any:
    if scratch.byte_count == 0:
        return None
    # This fails where a GPU would, but PyTorch does not align CPU memory enough to use the result.
    scratch.allocator.get()(scratch.byte_count, scratch.alignment, 0)
    buffer = torch.empty(scratch.byte_count + scratch.alignment, dtype=torch.uint8, device="cuda")
    return buffer[-buffer.data_ptr() % scratch.alignment :][: scratch.byte_count]


def _run_launch(kernel: Any, grid: Size3, values: tuple[Any, ...]) -> Launch:
    config = make_launch_config(kernel, grid)
    arguments = LaunchArguments(kernel, values, is_emulated=True)
    for scratch in list_scratch_buffers(kernel, grid):
        arguments.add_pointer(scratch.name, _allocate_scratch(scratch))
    with record_refusal():
        module = load_module(kernel)
    packed_arguments = arguments.pack(module.list_parameters(kernel.name))
    return run_launch(
        LaunchRequest(
            module,
            get_code(kernel),
            kernel.name,
            grid,
            get_block_size(kernel),
            config,
            packed_arguments,
            arguments.tensors,
        )
    )


def _launch_kernel(kernel: Any, x: int, y: int, z: int, *launcher_arguments: Any) -> None:
    """Replaces `CompiledKernel.run`."""
    __tracebackhide__ = True
    _stream, _function, _packed_metadata, hook_argument, enter_hook, exit_hook, *values = launcher_arguments
    _check_resources(kernel)
    grid = (operator.index(x), operator.index(y), operator.index(z))
    if 0 in grid or is_dry_run.get():
        return
    if enter_hook is not None:
        enter_hook(hook_argument)
    launch = _run_launch(kernel, grid, tuple(values))
    if exit_hook is not None:
        exit_hook(hook_argument)
    if launch.findings:
        raise KernelError(launch)


def patch_triton(stack: ExitStack) -> None:
    if triton.knobs.runtime.interpret:
        raise RuntimeError(
            "TRITON_INTERPRET is set, so Triton compiles no kernels; unset it to use emulate_gpu"
        )
    patch_attributes(stack, triton.runtime.driver, _active=_EmulatedDriver())
    patch_attributes(stack, CompiledKernel, _init_handles=_check_resources, run=_launch_kernel)
    patch_autotuner(stack)
