"""The GPU that each target reports itself as."""

from dataclasses import dataclass

from .. import _ptx


@dataclass(frozen=True)
class DeviceProperties:
    """Has the attributes of `torch.cuda.get_device_properties()`."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    total_memory: int
    L2_cache_size: int
    max_threads_per_multi_processor: int
    warp_size: int = 32
    gcnArchName: str = ""  # Empty for an NVIDIA GPU.
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65_536

    @property
    def is_amd(self) -> bool:
        return bool(self.gcnArchName)

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor

    @property
    def target(self) -> str:
        return self.gcnArchName or f"sm{self.capability}"

    @property
    def shared_memory_per_block_optin(self) -> int:
        return _ptx.get_shared_memory_limit(self.target)

    @property
    def shared_memory_per_block(self) -> int:
        return self.shared_memory_per_block_optin if self.is_amd else 48 << 10

    @property
    def shared_memory_per_multiprocessor(self) -> int:
        # CUDA reserves 1 KiB for each block.
        return self.shared_memory_per_block_optin + (0 if self.is_amd else 1024)


DEVICES = {
    device.target: device
    for device in (
        DeviceProperties("NVIDIA A100-SXM4-80GB", 8, 0, 108, 80 << 30, 40 << 20, 2048),
        DeviceProperties("NVIDIA L40S", 8, 9, 142, 48 << 30, 96 << 20, 1536),
        DeviceProperties("NVIDIA H100 80GB HBM3", 9, 0, 132, 80 << 30, 50 << 20, 2048),
        DeviceProperties("AMD Instinct MI300X", 9, 4, 304, 192 << 30, 4 << 20, 2048, 64, "gfx942"),
        DeviceProperties("AMD Instinct MI355X", 9, 5, 256, 288 << 30, 4 << 20, 2048, 64, "gfx950"),
        DeviceProperties("AMD Radeon 8060S", 11, 5, 20, 96 << 30, 2 << 20, 2048, 32, "gfx1151"),
        DeviceProperties("AMD Radeon AI PRO R9700", 12, 0, 32, 32 << 30, 8 << 20, 2048, 32, "gfx1201"),
    )
}
