from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

class Tensor:
    def __init__(
        self,
        name: str,
        address: int,
        element_bytes: int,
        shape: Sequence[int],
        strides: Sequence[int],
        may_be_uninitialised: bool,
        /,
    ) -> None: ...

class LaunchConfig:
    def __init__(
        self, grid: Sequence[int], block: Sequence[int], cluster: Sequence[int], shared_bytes: int, /
    ) -> None: ...

class SourceLine:
    def __init__(self, path: str, line: int, /) -> None: ...
    path: str
    line: int

class RoundingSite:
    """The conversions or arithmetic of one source line that round to one format in one mode."""

    source: SourceLine
    format: str  # A dtype's name, or "tf32".
    mode: str  # "nearest_even", "toward_zero", "down", "up" or "nearest_away".
    inexact_count: int
    overflow_count: int  # Finite values that became infinite or NaN.
    underflow_count: int  # Nonzero values that became zero.

class LossSite:
    """A source line whose instructions consumed rounded bits in place of unrounded values."""

    source: SourceLine
    count: int

class TracedAccess:
    """A global load or store by one warp."""

    source: SourceLine
    kernel: str
    launch_index: int
    block: list[int]
    first_thread: int  # That of lane 0.
    first_lane: int  # 32 for the upper half of a wave of 64, else 0.
    index_lines: list[SourceLine]  # Those that compute its address and its mask, nearest first.

class Dependencies:
    """The backward slice of one element. The arrays have an entry for each load of a byte that no traced
    launch wrote. A float is represented by its last byte.
    """

    accesses: list[TracedAccess]
    store_index: int  # In `accesses`, or -1 if no traced launch wrote the element.
    store_lane: int
    lines: list[SourceLine]  # Those that compute the element.
    cut_lines: list[SourceLine]
    # The most roundings of a sum that one line applies in succession, by line.
    accumulators: list[tuple[SourceLine, int]]
    # The lines that compute an f32 value of which only the upper half is then used, as bf16.
    truncated_lines: list[SourceLine]
    is_complete: bool  # False if the element depends on a value that the trace could not follow.
    addresses: npt.NDArray[np.uint64]
    access_indices: npt.NDArray[np.int32]
    lanes: npt.NDArray[np.int32]
    # -1 if the value reaches the element. Otherwise, the index in `cut_lines` of a select, maximum, minimum
    # or zero factor that discards it.
    cut_indices: npt.NDArray[np.int32]

class Shadow:
    """A tag for each byte of memory, by host address. 0 is none."""

    def read_tags(self, address: int, byte_count: int, /) -> npt.NDArray[np.uint32]: ...
    def write_tags(self, address: int, tags: npt.NDArray[np.uint32], /) -> None: ...
    def erase_tags(self, address: int, byte_count: int, /) -> None: ...

class UnroundedRun(Shadow):
    """Launches keep an f32 value beside each narrow float, but for the roundings of `rounded_lines`."""

    def __init__(self, rounded_lines: Sequence[SourceLine], /) -> None: ...
    # Of contiguous elements: their f32 values, and whether each differs from its bits.
    def read_values(
        self, address: int, count: int, dtype: str, /
    ) -> tuple[npt.NDArray[np.float32], npt.NDArray[np.bool_]]: ...
    # Stores the rounded bits, and keeps the values beside them.
    def write_values(self, address: int, values: npt.NDArray[np.float32], dtype: str, /) -> None: ...
    def list_roundings(self) -> list[RoundingSite]: ...
    def list_losses(self) -> list[LossSite]: ...

UNKNOWN_NODE: int

class ValueTrace(Shadow):
    """Launches compute their usual bits, and record from which values each was computed."""

    # Of a launch with more blocks, it records a sample. The others store the tag UNKNOWN_NODE.
    def __init__(self, max_block_count: int = ...) -> None: ...
    def find_dependencies(self, address: int, dtype: str, includes_cut_paths: bool, /) -> Dependencies: ...

class RunSettings:
    # Such launches check only bounds.
    shadow: Shadow | None
    def __init__(
        self, is_checked: bool, timeout_seconds: float, thread_count: int, schedule_seed: int
    ) -> None: ...

class TensorElement:
    tensor: str
    index: list[int]

class Finding:
    kind: str
    text: str
    path: str
    line: int
    block: list[int]
    thread: int
    lane: int
    count: int
    element: TensorElement | None

class LaunchResult:
    findings: list[Finding]
    unchecked_rules: list[str]
    printed_text: bytes
    kernel_info: KernelInfo
    lane_instruction_count: int

class Parameter:
    offset: int
    byte_count: int

class KernelInfo:
    fusion: str
    evidence: str
    unmeasured_opcodes: list[str]
    depends_on_schedule: bool
    is_exact: bool

class ModuleOptions:
    def __init__(
        self,
        allows_fusion: bool = True,
        ptxas: str = "",
        nvdisasm: str = "",
        ptxas_options: Sequence[str] = (),
        cache_directory: str = "",
    ) -> None: ...

class Module:
    def __init__(self, code: bytes, target: str, options: ModuleOptions, /) -> None: ...
    def list_parameters(self, kernel: str, /) -> list[Parameter]: ...
    def load_kernel(self, kernel: str, /) -> KernelInfo: ...
    def launch(
        self,
        kernel: str,
        config: LaunchConfig,
        arguments: bytes,
        tensors: Sequence[Tensor],
        settings: RunSettings,
        /,
    ) -> LaunchResult: ...

def encode_tensor_map(
    address: int,
    data_type: int,
    shape: Sequence[int],
    stride_bytes: Sequence[int],
    box_shape: Sequence[int],
    swizzle: int,
    fills_with_nan: bool,
) -> bytes: ...
def fill_uninitialised(address: int, byte_count: int, /) -> None: ...
def map_uninitialised(byte_count: int, /) -> npt.NDArray[np.uint8]: ...
def normalize_target_name(target: str, /) -> str: ...
def get_shared_memory_limit(target: str, /) -> int: ...
