"""Correct kernels: arguments, targets, autotuning and what a launch reports."""

import contextvars

import lanecheck
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def store_scalars(integers, floats, unused, one, small, large, flag, pair, double: tl.float64):
    tl.store(integers, one + small)
    tl.store(integers + 1, large)
    tl.store(integers + 2, flag.to(tl.int64))
    tl.store(floats, tl.load(pair[0]) * pair[1])
    tl.store(floats + 1, double)


def test_every_kind_of_argument(gpu):
    integers, floats = torch.empty(3, dtype=torch.int64), torch.empty(2, dtype=torch.float64)
    three = triton.reinterpret(torch.tensor([3.0]).view(torch.int32), tl.float32)
    store_scalars[(1,)](integers, floats, None, 1, -7, -(1 << 40), True, (three, 0.5), 0.1)
    assert integers.tolist() == [-6, -(1 << 40), 1] and floats.tolist() == [1.5, 0.1]


@triton.jit
def divide_and_add(x, out, divisor, offset):
    index = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + index, tl.load(x + index) / divisor + offset)


@pytest.mark.parametrize("is_fused", [True, False])
def test_fusion_follows_ptxas(gpu, is_fused):
    x, out = torch.randn(256), torch.empty(256)
    reciprocal = torch.empty(128)
    divide_and_add[(1,)](torch.ones(128), reciprocal, 3.0, 0.0, enable_fp_fusion=is_fused)
    divide_and_add[(2,)](x, out, 3.0, 0.25, enable_fp_fusion=is_fused)

    fused, unfused = (x.double() * reciprocal[0].double() + 0.25).float(), x * reciprocal[0] + 0.25
    assert not torch.equal(fused, unfused)
    assert torch.equal(out, fused if is_fused else unfused)
    launch = gpu.launches[-1]
    assert (launch.name, launch.grid, launch.block) == ("divide_and_add", (2, 1, 1), (128, 1, 1))
    assert (launch.evidence, launch.is_exact) == ("measured", True)
    assert (launch.fusion == "ptxas") == is_fused


def test_empty_grid_launches_nothing(gpu):
    divide_and_add[(0,)](torch.empty(0), torch.empty(0), 3.0, 0.0)
    assert gpu.launches == []


def test_exit_leaves_no_emulated_kernel_for_a_real_device(gpu):
    kernel = divide_and_add[(1,)](torch.ones(128), torch.empty(128), 3.0, 0.0)
    assert 0 not in divide_and_add.device_caches
    assert kernel.module is None


@triton.jit
def multiply_matrices(a, b, c, inner_size, TILE: tl.constexpr):
    index = tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, inner_size, TILE):
        a_tile = tl.load(a + index[:, None] * inner_size + start + index[None, :])
        total += tl.dot(a_tile, tl.load(b + (start + index[:, None]) * TILE + index[None, :]))
    tl.store(c + index[:, None] * TILE + index[None, :], total)


@pytest.mark.parametrize(
    ("target", "opcode"), [("sm80", "mma.sync"), ("sm89", "mma.sync"), ("sm90", "wgmma")]
)
def test_pipelined_matmul_on_each_target(target, opcode):
    a, b = torch.randint(-8, 8, (64, 320)).half(), torch.randint(-8, 8, (320, 64)).half()
    c = torch.empty(64, 64)
    with lanecheck.emulate_gpu(target) as gpu:
        multiply_matrices[(1,)](a, b, c, 320, 64)
    assert torch.equal(c, a.float() @ b.float())
    (launch,) = gpu.launches
    assert opcode in launch.ptx and f".target sm_{target[2:]}" in launch.ptx
    assert launch.is_exact == (target == "sm90")


@triton.jit
def copy_tiles(source, destination, row_count):
    descriptor = tl.make_tensor_descriptor(destination, [row_count, 64], [64, 1], [32, 64])
    row = tl.program_id(0) * 32
    descriptor.store([row, 0], source.load([row, 0]))


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_host_and_device_tensor_descriptors(target):
    source = torch.randn(40, 56).half()

    def copy_matrix():
        triton.set_allocator(
            lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda")
        )
        destination = torch.empty(40, 64, dtype=torch.float16)
        copy_tiles[(2,)](TensorDescriptor.from_tensor(source, [32, 64]), destination, 40)
        return destination

    with lanecheck.emulate_gpu(target):
        destination = contextvars.copy_context().run(copy_matrix)
    assert torch.equal(destination, torch.nn.functional.pad(source, (0, 8)))


def test_missing_allocator_fails_as_on_a_gpu(gpu):
    source = torch.zeros(40, 56, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="no allocator was set"):
        copy_tiles[(2,)](TensorDescriptor.from_tensor(source, [32, 64]), torch.empty(40, 64).half(), 40)


@triton.jit
def increment_rows(x, row_stride, BLOCK: tl.constexpr):
    index = tl.program_id(0) * row_stride + tl.arange(0, BLOCK)
    tl.store(x + index, tl.load(x + index) + 1)


@triton.jit
def sum_rows(x, out, row_stride):
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * row_stride + tl.arange(0, 8))))


def test_view_with_overlapping_rows_is_in_bounds(gpu):
    windows, out = torch.arange(20.0).unfold(0, 8, 3), torch.empty(5)
    sum_rows[(5,)](windows, out, 3)
    assert torch.equal(out, windows.sum(1))


@triton.jit
def print_value(x):
    tl.device_print("value", tl.load(x))


def test_device_print_reaches_stdout(gpu, capsys):
    print_value[(1,)](torch.tensor([42]), num_warps=1)
    assert capsys.readouterr().out.count("value: 42") == 32


def make_autotuned_kernel():
    configs = [triton.Config({"BLOCK": 32}, num_warps=count) for count in (64, 1, 2)]
    return triton.autotune(configs, key=[], restore_value=["x"], cache_results=True)(increment_rows)


@pytest.mark.parametrize(
    ("policy", "expected_thread_counts"),
    [("first", [32]), (-1, [64]), (lambda name, configs: configs[2], [64]), ("all", [32, 64, 32])],
)
def test_autotune_policy(policy, expected_thread_counts):
    kernel, x = make_autotuned_kernel(), torch.zeros(32)
    with lanecheck.emulate_gpu(autotune=policy) as gpu:
        kernel[(1,)](x, 32)
    assert [launch.block[0] for launch in gpu.launches] == expected_thread_counts
    assert x.tolist() == [1] * 32
    assert kernel.cache == {}


@pytest.mark.parametrize(
    ("policy", "error_type", "message"),
    [
        (0, triton.OutOfResources, "threads"),
        (3, ValueError, "kernel increment_rows has 3 configurations"),
        (lambda name, configs: None, TypeError, "must return a triton.Config"),
    ],
)
def test_invalid_autotune_choice(policy, error_type, message):
    with lanecheck.emulate_gpu(autotune=policy), pytest.raises(error_type, match=message):
        make_autotuned_kernel()[(1,)](torch.zeros(32), 32)


def test_tensor_without_memory_is_refused(gpu):
    with pytest.raises(ValueError, match="argument x is on device meta"):
        increment_rows[(1,)](torch.empty(32, device="meta"), 32, 32, num_warps=1)


def test_tensor_whose_storage_was_freed_is_refused(gpu):
    x = torch.zeros(32)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="argument x needs 128 bytes, but its storage has 0"):
        increment_rows[(1,)](x, 32, 32, num_warps=1)


def test_subnormals_are_kept_in_a_process_that_flushes_them(gpu):
    x, out = torch.full((256,), 2.0**-126), torch.empty(256)
    assert torch.set_flush_denormal(True)
    try:
        divide_and_add[(2,)](x, out, 4.0, 0.0)
    finally:
        torch.set_flush_denormal(False)
    assert (out == 2.0**-128).all()
