"""What the emulator needs from Triton's `CompiledKernel`."""

import itertools
import math
import re
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime import _allocation

from .. import _ptx
from .launching import get_cache_directory, load_code_object
from .results import Size3

_modules: WeakKeyDictionary[Any, _ptx.Module] = WeakKeyDictionary()


class ScratchBuffer(NamedTuple):
    name: str
    byte_count: int
    alignment: int
    allocator: Any  # Has get() and set() for the function that `triton.set_allocator` took.


def make_module_options(metadata: Any) -> _ptx.ModuleOptions:
    """Selects the ptxas and the options that Triton compiled the kernel with."""
    optimisation = ["--opt-level", "0"] if knobs.nvidia.disable_ptxas_opt else []
    return _ptx.ModuleOptions(
        allows_fusion=metadata.enable_fp_fusion,
        ptxas=get_ptxas(metadata.target.arch).path,
        nvdisasm=knobs.nvidia.nvdisasm.path,
        ptxas_options=optimisation + (metadata.ptx_options or "").split(),
        cache_directory=get_cache_directory("fusion"),
    )


def get_ptx(kernel: Any) -> str:
    """Triton 3.9's LLVM numbers the lines of inline assembly as if they were lines of the Python source.

    A load would be reported on the following line, so only the first position in each such block is kept.
    """

    def keep_first_position(block: re.Match[str]) -> str:
        positions = itertools.count()
        return re.sub(r"\n\s*\.loc\s.*", lambda line: "" if next(positions) else line[0], block[0])

    return re.sub(r"(?s)// begin inline asm.*?// end inline asm", keep_first_position, kernel.asm["ptx"])


def get_code(kernel: Any) -> str | bytes:
    """PTX, or an AMD code object."""
    return bytes(kernel.asm["hsaco"]) if kernel.metadata.target.backend == "hip" else str(kernel.asm["ptx"])


def load_module(kernel: Any) -> _ptx.Module:
    if kernel not in _modules:
        code, architecture = get_code(kernel), kernel.metadata.target.arch
        _modules[kernel] = (
            load_code_object(code, architecture)
            if isinstance(code, bytes)
            else _ptx.Module(
                get_ptx(kernel).encode(), f"sm{architecture}", make_module_options(kernel.metadata)
            )
        )
    return _modules[kernel]


def list_scratch_buffers(kernel: Any, grid: Size3) -> list[ScratchBuffer]:
    """Every entry's last two parameters point to these."""
    metadata = kernel.metadata
    block_count = math.prod(grid) * metadata.num_ctas
    allocators = {"global_scratch": _allocation._allocator, "profile_scratch": _allocation._profile_allocator}
    return [
        ScratchBuffer(
            name,
            # Triton 3.6 has no global scratch memory on AMD GPUs.
            getattr(metadata, f"{name}_size", 0) * block_count,
            getattr(metadata, f"{name}_align", 1),
            allocator,
        )
        for name, allocator in allocators.items()
    ]


def get_block_size(kernel: Any) -> Size3:
    return (kernel.metadata.target.warp_size * kernel.metadata.num_warps, 1, 1)


def make_launch_config(kernel: Any, grid: Size3) -> _ptx.LaunchConfig:
    """`grid` counts programs, each of which is a cluster of `num_ctas` blocks."""
    cluster_size = kernel.metadata.num_ctas
    block_counts = (grid[0] * cluster_size, grid[1], grid[2])
    if not all(0 < count < 1 << 31 for count in block_counts):
        raise ValueError(f"{kernel.name}: grid is {grid}; each size must be from 0 to 2^31 - 1")
    return _ptx.LaunchConfig(
        block_counts, get_block_size(kernel), (cluster_size, 1, 1), kernel.metadata.shared
    )
