"""Records Triton's launches on a GPU, including those of Inductor."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner

from .. import _core
from .._arrays import find_dtype_name
from .compiled_kernel import (
    get_ptx,
    list_scratch_buffers,
    load_module,
    make_launch_config,
    make_module_options,
)
from .launch_arguments import LaunchArguments
from .launch_tensors import count_spanned_bytes
from .patching import patch_attributes
from .results import Size3

_is_autotuning = ContextVar("is_autotuning", default=False)


@contextmanager
def _skip_launches() -> Iterator[None]:
    token = _is_autotuning.set(True)
    try:
        yield
    finally:
        _is_autotuning.reset(token)


def _merge_spans(tensors: Iterable[Any]) -> list[Any]:
    """Returns disjoint byte tensors that cover `tensors`."""
    spans: list[Any] = []
    for tensor in sorted(tensors, key=lambda tensor: tensor.data_ptr()):
        begin = tensor.data_ptr()
        end = begin + count_spanned_bytes(tensor)
        if spans and begin < spans[-1].data_ptr() + len(spans[-1]):
            tensor = spans.pop()
            begin, end = tensor.data_ptr(), max(end, tensor.data_ptr() + len(tensor))
        storage = tensor.untyped_storage()
        span = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        spans.append(span.set_(storage, begin - storage.data_ptr(), (end - begin,)))
    return spans


def _read_bytes(span: Any) -> bytes:
    return bytes(span.cpu().numpy())


class LaunchRecorder:
    def __init__(self) -> None:
        major, minor = torch.cuda.get_device_capability()
        self.writer = _core.CaptureWriter(f"sm{major}{minor}")
        self.launch_count = 0
        self.is_open = True

    def record_launch(
        self, kernel: Any, grid: Size3, stream: int, values: tuple[Any, ...], launch: Callable[[], None]
    ) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{kernel.name}: capture_launches cannot record a launch into a CUDA graph")
        torch.cuda.synchronize()
        arguments = LaunchArguments(kernel, values, is_emulated=False)
        with ExitStack() as stack:
            scratch_addresses = set()
            for scratch in list_scratch_buffers(kernel, grid):
                buffer = None
                if scratch.byte_count > 0:
                    # The launcher must use the buffer that is recorded.
                    allocate = scratch.allocator.get()
                    buffer = allocate(scratch.byte_count, scratch.alignment, stream)
                    scratch.allocator.set(lambda *request, result=buffer: result)
                    stack.callback(scratch.allocator.set, allocate)
                    scratch_addresses.add(buffer.data_ptr())
                arguments.add_pointer(scratch.name, buffer)

            captured = _core.CapturedLaunch(
                get_ptx(kernel),
                kernel.name,
                kernel.metadata.enable_fp_fusion,
                make_launch_config(kernel, grid),
                arguments.pack(load_module(kernel).list_parameters(kernel.name)),
            )
            for name, tensor in arguments.tensors.items():
                captured.add_tensor(
                    name,
                    tensor.data_ptr(),
                    find_dtype_name(tensor),
                    tensor.element_size(),
                    tensor.shape,
                    tensor.stride(),
                )
            spans = _merge_spans(arguments.tensors.values())
            for span in spans:
                captured.set_memory_before(span.data_ptr(), _read_bytes(span))
            try:
                launch()
                torch.cuda.synchronize()
            except RuntimeError as error:
                # A replay can explain the failure.
                captured.gpu_error = str(error).partition("\n")[0]
                self._add_launch(kernel, captured)
                raise
        for span in spans:
            # Scratch memory is not an output, and has bytes that depend on the driver.
            if span.data_ptr() not in scratch_addresses:
                captured.set_memory_after(span.data_ptr(), _read_bytes(span))
        self._add_launch(kernel, captured)

    def _add_launch(self, kernel: Any, captured: _core.CapturedLaunch) -> None:
        self.writer.add_launch(captured, make_module_options(kernel.metadata))
        self.launch_count += 1


def _patch_triton(stack: ExitStack, recorder: LaunchRecorder) -> None:
    get_original_launcher = CompiledKernel.run.fget

    def get_launcher(kernel: Any) -> Callable[..., None]:
        launcher = get_original_launcher(kernel)

        def launch_kernel(x: int, y: int, z: int, stream: int, *launcher_arguments: Any) -> None:
            def launch() -> None:
                launcher(x, y, z, stream, *launcher_arguments)

            grid = (operator.index(x), operator.index(y), operator.index(z))
            # Inductor keeps this function beyond the context.
            if not recorder.is_open or _is_autotuning.get() or 0 in grid:
                launch()
            else:
                _function, _metadata, _hook_argument, _enter_hook, _exit_hook, *values = launcher_arguments
                recorder.record_launch(kernel, grid, stream, tuple(values), launch)

        return launch_kernel

    patch_attributes(stack, CompiledKernel, run=property(get_launcher))
    patch_attributes(stack, Autotuner, _bench=_skip_launches()(Autotuner._bench))


def _patch_inductor(stack: ExitStack) -> None:
    """Inductor's own launcher bypasses Triton's and discards the PTX, so its kernels are loaded again."""
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    run_original = CachingAutotuner.run
    substitutes: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def make_substitute(tuner: Any, launcher: Any) -> Any:
        if tuner.fn.fn is None:  # It was compiled in another process.
            tuner.fn = tuner._reload_kernel().fn
        with config.patch(use_static_cuda_launcher=False):
            return tuner._precompile_config(launcher.config).make_launcher()

    def run_tuner(tuner: Any, /, *args: Any, stream: int, benchmark_run: bool = False, **kwargs: Any) -> Any:
        if benchmark_run or _is_autotuning.get() or tuner.device_props.type != "cuda":
            with _skip_launches():
                return run_original(tuner, *args, stream=stream, benchmark_run=benchmark_run, **kwargs)
        with _skip_launches():
            if not tuner.launchers:
                tuner.precompile()
            if len(tuner.launchers) > 1:
                tuner.autotune_to_one_config(*args, **kwargs)
            (launcher,) = tuner.launchers
            is_tuned = getattr(launcher.config, "found_by_coordesc", False)
            if tuner.inductor_meta.get("coordinate_descent_tuning") and not is_tuned:
                launcher = tuner.coordinate_descent_tuning(launcher, *args, **kwargs)
                tuner.launchers = [launcher]
        if launcher not in substitutes:
            substitutes[launcher] = make_substitute(tuner, launcher)
        with ExitStack() as launch_stack:
            patch_attributes(launch_stack, tuner, launchers=[substitutes[launcher]], _cached_launcher=None)
            return run_original(tuner, *args, stream=stream, **kwargs)

    patch_attributes(stack, CachingAutotuner, run=run_tuner)


def start_recording(stack: ExitStack) -> LaunchRecorder:
    if not torch.cuda.is_available() or torch.version.hip:
        raise RuntimeError("capture_launches needs an NVIDIA GPU, and PyTorch finds none")
    recorder = LaunchRecorder()
    stack.callback(setattr, recorder, "is_open", False)
    _patch_triton(stack, recorder)
    _patch_inductor(stack)
    return recorder
