"""The operations of harness/worker/buffer_device.h, for a Python callable on NumPy or PyTorch arrays."""

import mmap
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from ._arrays import Array, NumPyArrayFactory, TorchArrayFactory
from ._gpu.session import get_active_gpu, is_emulating

Kernel: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array], Mapping[str, Any]], object]
# Name, dtype, shape, strides, buffer index, and byte offset in that buffer.
TensorSpec: TypeAlias = tuple[str, str, list[int], list[int], int, int]


class Unsupported(Exception):
    """Raised by a kernel, with the reason, to have a case skipped."""


def _escape_surrogates(text: object) -> str:
    """Text from os.fsdecode may contain lone surrogates, which UTF-8 cannot encode."""
    return str(text).encode(errors="backslashreplace").decode()


class ArrayDevice:
    """`index` selects a buffer, and `begin` and `end` are byte offsets in it."""

    def __init__(self, kernel: Kernel, arrays: NumPyArrayFactory, graphs: bool) -> None:
        self.kernel = kernel
        self.arrays = arrays
        self.gpu = arrays if isinstance(arrays, TorchArrayFactory) and arrays.is_on_gpu else None
        if graphs and not self.gpu:
            raise ValueError("graphs=True needs a GPU as the device")
        self.uses_graphs = graphs and not is_emulating()
        self.graph: Any = None
        self.buffers: dict[int, Array] = {}
        self.host_memory: Array = None

    def get_free_gpu_bytes(self) -> int:
        if not self.gpu or is_emulating():
            return 0
        cuda, device = self.gpu.torch.cuda, self.gpu.device
        return int(
            cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device)
        )

    def call_method(self, name: str, *arguments: object) -> tuple[object, str | None, str | None]:
        """Returns the method's result, the reason to skip the case, and the message of a failure."""
        skip_reason = failure = None
        try:
            return getattr(self, name)(*arguments), None, None
        except Unsupported as reason:
            skip_reason = _escape_surrogates(reason) or "the kernel does not support the case"
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            failure = _escape_surrogates(f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})")
        self.buffers, self.graph = {}, None
        return None, skip_reason, failure

    def allocate_buffers(self, sizes: list[int], host_descriptor: int) -> None:
        self.host_memory = np.frombuffer(mmap.mmap(host_descriptor, 0), np.uint8)
        self.buffers = self.buffers or dict(enumerate(map(self.arrays.allocate_buffer, sizes)))

    def release_buffer(self, index: int) -> None:
        self.graph = None
        del self.buffers[index]

    def upload_range(self, index: int, begin: int, end: int, host_offset: int) -> None:
        self.buffers[index][begin:end] = self.arrays.copy_from_host(self.host_memory[host_offset:][begin:end])

    def download_range(self, index: int, begin: int, end: int, host_offset: int) -> None:
        self.host_memory[host_offset:][begin:end] = self.arrays.copy_to_host(self.buffers[index][begin:end])

    def fill_range(self, index: int, begin: int, end: int, pattern: int) -> None:
        self._view_as_int16(index, begin, end).fill_(pattern)

    def find_first_change(self, index: int, begin: int, end: int, pattern: int) -> int | None:
        chunk_bytes = 1 << 28  # bounds the size of the temporary masks
        for chunk_begin in range(begin, end, chunk_bytes):
            is_changed = (
                self._view_as_int16(index, chunk_begin, min(chunk_begin + chunk_bytes, end)) != pattern
            )
            if is_changed.any():
                return chunk_begin + 2 * int(is_changed.byte().argmax())
        return None

    def launch_kernel(
        self,
        inputs: list[TensorSpec],
        outputs: list[TensorSpec],
        params: dict[str, Any],
        is_capture: bool,
        is_replay: bool,
    ) -> str:
        """Returns the kernel's name."""

        declared_forms = getattr(self.kernel, "lanecheck_forms", ())
        for form in filter(None, params.get("forms", "").split(",")):
            if form not in declared_forms:
                raise Unsupported(
                    f"the call has the form {form}, which the kernel's lanecheck_forms does not list"
                )

        def call_kernel() -> None:
            self.kernel(self._make_views(inputs), self._make_views(outputs), dict(params))

        if self.gpu:
            cuda = self.gpu.torch.cuda
            with cuda.device(self.gpu.device):
                cuda.synchronize()
                if self.uses_graphs and is_replay:
                    self.graph.replay()
                else:
                    call_kernel()  # before a capture, this compiles the kernel
                if self.uses_graphs and is_capture:
                    self.graph = cuda.CUDAGraph()
                    with cuda.graph(self.graph):
                        call_kernel()
                cuda.synchronize()
        else:
            call_kernel()
        return _escape_surrogates(getattr(self.kernel, "__name__", ""))

    def is_emulating(self) -> bool:
        return is_emulating() and bool(get_active_gpu().launches)

    def launch_with_shadow(
        self,
        inputs: list[TensorSpec],
        outputs: list[TensorSpec],
        params: dict[str, Any],
        is_trace: bool,
        runs: list[tuple[int, int, int, str]],
    ) -> object:
        from ._shadow_launch import run_unrounded, trace_element  # It imports PyTorch.

        call_kernel = partial(self.kernel, self._make_views(inputs), self._make_views(outputs), dict(params))
        if is_trace:
            return trace_element(call_kernel, self.buffers, runs[0])
        return run_unrounded(call_kernel, self.buffers, runs)

    def _make_views(self, specs: list[TensorSpec]) -> Mapping[str, Array]:
        """The mapping is read-only, since `outputs[name] = result` would write nothing."""
        views = {}
        for name, dtype, shape, strides, index, offset in specs:
            elements = self.arrays.view_as_dtype(self.buffers[index][offset:], dtype)
            views[name] = self.arrays.view_with_strides(elements, shape, strides)
        return MappingProxyType(views)

    def _view_as_int16(self, index: int, begin: int, end: int) -> Array:
        assert isinstance(self.arrays, TorchArrayFactory)  # only a GPU's buffers have unmirrored ranges
        return self.buffers[index][begin:end].view(self.arrays.torch.int16)
