"""The operator behind fp8_grouped_mm's gradient for x: ``grad @ W`` for each expert's rows.

That is a weight-only fp8_grouped_mm by the transposed weights, which needs no more of the routing
than the forward pass did. Its fast kernels want dense rows, so the weights are transposed in
memory, a slab of all experts' columns at a time.

A slab takes 64 MiB, or 128 columns of all experts if that is more. Row scales and the gradient of
the bias each take a float32 ``[T, N]`` as well.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mirgemm._autograd.grad_x import float16_factor, scale_of_slab, slabs
from mirgemm._autograd.routing import repeat_by_expert
from mirgemm._library import library, ops
from mirgemm._ops import Block, fp8_grouped_mm

_SLAB_BYTES = 64 * 2**20
_TILE_COLUMNS = 128  # a slab that is no multiple of this leaves part of a kernel's tiles idle
_ROW_BYTES = 16  # the alignment of a slab's rows


def _times_row_scales(
    grad: Tensor, w_scale: Tensor, offsets: Tensor, divides: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Also returns what each row of the product is to be multiplied by, if anything."""
    factors = w_scale.float().flatten(1)
    factors = repeat_by_expert(factors.reciprocal() if divides else factors, offsets, len(grad))
    rows, working = factors.mul_(grad), dtype if grad.dtype == dtype else torch.float32
    if working != torch.float16:
        return rows.to(working), None
    # A scaled gradient may lie beyond float16's range.
    row_factors = float16_factor(rows)
    return rows.div_(row_factors).half(), row_factors


def _grouped_grad_x(
    grad: Tensor,
    w: Tensor,
    offsets: Tensor,
    w_scale: Tensor | None,
    w_block: list[int] | None,
    w_scale_divides: bool,
    dtype: torch.dtype,
) -> Tensor:
    experts, n, k = w.shape
    if grad.numel() == 0 or w.numel() == 0:
        return grad.new_zeros([len(grad), k], dtype=dtype)
    row_factors = None
    if w_scale is not None and w_block is None:
        if w_scale.numel() in (1, experts):
            w_scale = w_scale.flatten()
        else:
            # A row's scale would change with every term of the sum, which no fast kernel allows.
            grad, row_factors = _times_row_scales(grad, w_scale, offsets, w_scale_divides, dtype)
            w_scale, w_scale_divides = None, False
    grad = grad.contiguous()

    pitch = -(-n // _ROW_BYTES) * _ROW_BYTES
    width = max(_SLAB_BYTES // (experts * pitch * _TILE_COLUMNS), 1) * _TILE_COLUMNS
    memory = w.new_empty([experts, min(width, k), pitch])
    block: Block | None = (w_block[1], w_block[0]) if w_block else None
    block_width = block[0] if block else k
    result = grad.new_empty([len(grad), k], dtype=dtype)
    for columns in slabs(k, width, block_width):
        slab = memory[:, : columns.stop - columns.start, :n].copy_(w[..., columns].mT)
        scale = w_scale
        if scale is not None and block:
            scale = scale_of_slab(scale, block_width, columns).mT
        part = fp8_grouped_mm(
            grad,
            slab,
            offsets,
            w_scale=scale,
            w_block=block,
            w_scale_divides=w_scale_divides,
            out_dtype=dtype if row_factors is None else torch.float32,
        )
        result[:, columns] = part if row_factors is None else part.mul_(row_factors)
        del part  # before the next one is allocated
    return result


def _fake(
    grad: Tensor,
    w: Tensor,
    offsets: Tensor,
    w_scale: Tensor | None,
    w_block: list[int] | None,
    w_scale_divides: bool,
    dtype: torch.dtype,
) -> Tensor:
    return grad.new_empty([grad.shape[0], w.shape[2]], dtype=dtype)


library.define(
    "_fp8_grouped_mm_grad_x(Tensor grad, Tensor w, Tensor offsets, Tensor? w_scale, "
    "int[]? w_block, bool w_scale_divides, ScalarType dtype) -> Tensor"
)
library.impl("_fp8_grouped_mm_grad_x", _grouped_grad_x, "CompositeExplicitAutograd")
torch.library.register_fake("mirgemm::_fp8_grouped_mm_grad_x", _fake, lib=library)

grouped_grad_x: Callable[..., Tensor] = ops._fp8_grouped_mm_grad_x.default
