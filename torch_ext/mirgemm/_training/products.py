"""The products of a training step, on operands that are quantized already."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mirgemm._autograd.routing import sum_by_expert
from mirgemm._ops import fp8_grouped_mm, fp8_mm
from mirgemm._training.operands import BLOCK_SIDE, Operand


def product(
    a: Operand, b: Operand, offsets: Tensor | None, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """``a @ b.mT + bias``. With offsets, each expert has some rows of a, and a matrix of b."""
    options: dict[str, Any] = {"x_block": a.block, "w_block": b.block, "out_dtype": dtype}
    if offsets is None:
        return fp8_mm(a.codes, b.codes, a.scale, b.scale, bias, **options)
    return fp8_grouped_mm(a.codes, b.codes, offsets, a.scale, b.scale, bias, **options)


def weight_gradient(grad_t: Operand, x_t: Operand, dtype: torch.dtype) -> Tensor:
    """From ``[N, T]`` and ``[K, T]`` to ``[N, K]``. Blocks are 1×128 in both operands."""
    return product(grad_t, x_t, None, dtype)


def grouped_weight_gradient(
    grad_t: Operand, x_t: Operand, offsets: Tensor, dtype: torch.dtype
) -> Tensor:
    """As ``weight_gradient``, but to ``[E, N, K]``: each expert sums over its own part of T.

    The host may not read the offsets, so the parts are cut into chunks of one length. A grouped
    product takes each chunk for an expert, and the results are added up by real expert.
    """
    experts, (n, t), k = offsets.shape[0], grad_t.codes.shape, x_t.codes.shape[0]
    if t == 0:
        return offsets.new_zeros([experts, n, k], dtype=dtype)
    columns, is_own, chunk_ends = _chunks(offsets, t)
    count = columns.shape[0]
    a, b = _gather(grad_t, columns, is_own), _gather(x_t, columns, is_own)
    scale = a.scale if a.scale is None or a.scale.dim() == 0 else a.scale.flatten(0, 1)
    # Chunks that no expert needs lie past the last offset, and cost no arithmetic.
    row_ends = torch.arange(1, count + 1, device=offsets.device).minimum(chunk_ends[-1]) * n
    terms = product(Operand(a.codes.flatten(0, 1), scale, a.block), b, row_ends, torch.float32)
    return sum_by_expert(terms.view(count, n * k), chunk_ends, dtype).view(experts, n, k)


def _chunks(offsets: Tensor, t: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each chunk's columns, which of those are its expert's, and where each expert's chunks end.

    Chunks start where blocks of scales do. They are a block longer than an even share of the
    columns, so that twice as many chunks as experts are enough for any routing.
    """
    experts, device = offsets.shape[0], offsets.device
    length = ((t - 1) // (experts * BLOCK_SIDE) + 2) * BLOCK_SIDE
    ends = offsets.long()
    starts = pad(ends[:-1], (1, 0))
    origins = starts - starts % BLOCK_SIDE
    counts = (ends - origins + length - 1) // length
    chunk_ends = counts.cumsum(0)

    chunks = torch.arange(2 * experts, device=device)
    owners = torch.searchsorted(chunk_ends, chunks, right=True).clamp(max=experts - 1)
    firsts = origins[owners] + (chunks - (chunk_ends - counts)[owners]) * length
    columns = firsts[:, None] + torch.arange(length, device=device)
    is_own = (columns >= starts[owners, None]) & (columns < ends[owners, None])
    return columns.clamp(max=t - 1), is_own, chunk_ends


def _gather(operand: Operand, columns: Tensor, is_own: Tensor) -> Operand:
    """From ``[R, T]`` to ``[chunks, R, length]``, with zeros in other experts' columns."""
    codes, scale, block = operand
    chunks = (codes.view(torch.uint8)[:, columns] * is_own).transpose(0, 1).contiguous()
    if scale is not None and block is not None:
        scale = scale[:, columns[:, ::BLOCK_SIDE] // BLOCK_SIDE].transpose(0, 1).contiguous()
    elif scale is not None and scale.dim() > 0:
        scale = scale.repeat(columns.shape[0], 1, 1)
    return Operand(chunks.view(codes.dtype), scale, block)
