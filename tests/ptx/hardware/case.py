"""A PTX kernel with its data, which runs both on a GPU and in the emulator."""

import ctypes
import dataclasses
import zlib

import numpy as np


@dataclasses.dataclass
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled. The encoded map is stored at `map_offset` of the input."""

    data_type: int
    sizes: list
    strides: list
    box: list
    element_strides: list
    swizzle: int = 0
    fill: int = 0
    interleave: int = 0
    l2_promotion: int = 0
    map_offset: int = 0
    is_output: bool = False
    data_offset: int = 0

    def encode(self, function, base_address):
        """`function` has the signature of cuTensorMapEncodeTiled. Returns None if it refuses."""
        storage = ctypes.create_string_buffer(256)
        address = (ctypes.addressof(storage) + 127) // 128 * 128
        status = function(
            ctypes.c_void_p(address),
            self.data_type,
            len(self.sizes),
            ctypes.c_void_p(base_address + self.data_offset),
            (ctypes.c_uint64 * 5)(*self.sizes),
            (ctypes.c_uint64 * 5)(*self.strides),
            (ctypes.c_uint32 * 5)(*self.box),
            (ctypes.c_uint32 * 5)(*self.element_strides),
            self.interleave,
            self.swizzle,
            self.l2_promotion,
            self.fill,
        )
        return ctypes.string_at(address, 128) if status == 0 else None


@dataclasses.dataclass
class Case:
    """`body` starts with %in, %out, %thread, %block and %shared, a 1024-byte aligned shared address."""

    name: str
    body: str
    input: bytes
    output: bytes  # The initial contents.
    block_count: int = 1
    thread_count: int = 32
    cluster_size: int = 1
    shared_bytes: int = 16
    tensor_maps: tuple = ()

    def format_ptx(self):
        cluster = f".reqnctapercluster {self.cluster_size}, 1, 1" if self.cluster_size > 1 else ""
        return f""".version 8.7
.target sm_90a
.address_size 64
.visible .entry test(.param .u64 input, .param .u64 output) {cluster}
{{
.shared .align 1024 .b8 tile[{self.shared_bytes}];
.reg .b64 %in, %out, %x<8>;
.reg .b32 %thread, %block, %shared, %t<16>;
.reg .pred %p<4>;
ld.param.u64 %in, [input];
ld.param.u64 %out, [output];
mov.u32 %thread, %tid.x;
mov.u32 %block, %ctaid.x;
mov.u32 %shared, tile;
{self.body}
ret;
}}
"""


def make_generator(name):
    """NumPy keeps the streams of RandomState unchanged between releases."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def format_registers(prefix, count, first=0):
    return "{" + ", ".join(f"%{prefix}{first + i}" for i in range(count)) + "}"


def format_thread_address(destination, base, bytes_per_thread):
    return f"""mov.u32 %t0, %ntid.x;
mad.lo.u32 %t0, %block, %t0, %thread;
mad.wide.u32 {destination}, %t0, {bytes_per_thread}, {base};
"""


def format_shared_copy(label, address, byte_count, to_shared):
    """The block copies `byte_count` bytes between global `address` and %shared."""
    load, store = "ld.global.b32 %t2, [%x7];", "st.shared.b32 [%t1], %t2;"
    if not to_shared:
        load, store = "ld.shared.b32 %t2, [%t1];", "st.global.b32 [%x7], %t2;"
    return f"""shl.b32 %t0, %thread, 2;
{label}:
setp.ge.u32 %p0, %t0, {byte_count};
@%p0 bra {label}_end;
mad.wide.u32 %x7, %t0, 1, {address};
add.u32 %t1, %shared, %t0;
{load}
{store}
mov.u32 %t1, %ntid.x;
mad.lo.u32 %t0, %t1, 4, %t0;
bra {label};
{label}_end:
fence.proxy.async;
bar.sync 0;
"""
