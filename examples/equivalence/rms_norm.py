"""RMSNorm in Triton, and its definition in PyTorch."""

import torch
import triton
import triton.language as tl

EPS = 1e-6


@triton.jit
def normalize_row(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, width: int, eps: float, block_width: tl.constexpr
) -> None:
    column = tl.arange(0, block_width)
    mask = column < width
    offset = tl.program_id(0) * width + column
    row = tl.load(x + offset, mask, other=0).to(tl.float32)
    mean_square = tl.sum(row * row) / width
    tl.store(out + offset, row * tl.rsqrt(mean_square + eps) * tl.load(weight + column, mask), mask)


def run_kernel(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    row_count, width = x.shape
    normalize_row[(row_count,)](x, weight, out, width, EPS, triton.next_power_of_2(width))
    return out


def run_reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rows = x.float()
    return (rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + EPS)).to(x.dtype) * weight
