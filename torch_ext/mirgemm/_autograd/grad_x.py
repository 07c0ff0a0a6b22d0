"""The operator behind fp8_mm's gradient for x: ``grad @ W``.

As one opaque node, it keeps a compiler from decoding the whole weight and saving that.

In bfloat16, Hopper has kernels that read a usual weight transposed. Any other is decoded a slab at
a time, which takes 16 MiB, or as much as the two gradients do. On a GPU that product runs in
bfloat16 or float16 if x and the result both have that dtype, and otherwise in float32. For float16,
the weight is first rescaled to fit its range.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mirgemm._library import library, ops
from mirgemm._machine import back_end
from mirgemm._ops import fp8_mm, tiled_mm

_SLAB_BYTES = 16 * 2**20
_ALIGNED_COLUMNS = 16  # cuBLAS and dequantize are fastest on rows that start 16 bytes apart
_FLOAT16_TOP = 2.0**15
_TILE_COLUMNS = 128  # of w, which share a scale in the kernels that read it transposed


def slabs(k: int, width: int, block_width: int) -> Iterator[slice]:
    """Cuts k columns into runs of at most ``width``: whole blocks, or else parts of one."""
    step = max(width // block_width, 1) * block_width
    for first in range(0, k, step):
        end = min(first + step, k)
        for start in range(first, end, width):
            yield slice(start, min(start + width, end))


def scale_of_slab(w_scale: Tensor, block_width: int, columns: slice) -> Tensor:
    """The cells of a grid that cover some columns of the weight."""
    return w_scale[..., columns.start // block_width : -(-columns.stop // block_width)]


def float16_factor(values: Tensor) -> Tensor:
    """What to divide each float32 row by, to bring it to the top of float16's range."""
    largest = values.abs().nan_to_num_(nan=0, posinf=0).amax(-1, keepdim=True)
    return (largest / _FLOAT16_TOP).clamp_(min=torch.finfo(torch.float32).tiny)


def _slab_bytes(rows: Tensor, result: Tensor) -> int:
    """Narrow products are slow, so many rows get a slab as large as their own memory."""
    return max(_SLAB_BYTES, rows.nbytes + result.nbytes)


def _working_dtype(grad: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Most CPUs have no fast 16-bit product."""
    return dtype if grad.is_cuda and grad.dtype == dtype else torch.float32


def _multiply(
    rows: Tensor, w: Tensor, scale: Tensor | None, block: list[int] | None, out: Tensor
) -> None:
    if rows.dtype != torch.float16 or w.numel() == 0:
        # With out=, autocast leaves the product alone.
        torch.mm(rows, ops.dequantize.default(w, scale, block, dtype=rows.dtype), out=out)
        return
    # A scaled weight may lie beyond float16's range.
    scale = rows.new_ones((), dtype=torch.float32) if scale is None else scale.float()
    factor = float16_factor(scale.flatten() * torch.finfo(w.dtype).max)
    slab = ops.dequantize.default(w, scale / factor, block, dtype=torch.float16)
    torch.mul(tiled_mm(rows, slab.mT, out_dtype=torch.float32), factor, out=out)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return back_end(device) == "sm90"


def _can_be_transposed(w: Tensor, w_block: list[int] | None) -> bool:
    """Whether Hopper has kernels for ``w.mT``. The portable ones would be slower than slabs."""
    k = w.shape[1]
    return (
        w.dtype == torch.float8_e4m3fn
        and min(w.shape) > 1
        and w.stride(1) == 1
        and w.stride(0) >= k
        and w.stride(0) % _ALIGNED_COLUMNS == w.data_ptr() % _ALIGNED_COLUMNS == 0
        and (w_block is None or w_block[1] % _TILE_COLUMNS == 0 or w_block[1] >= k)
    )


def _transposed(w: Tensor, w_scale: Tensor | None, w_block: list[int] | None) -> dict[str, Any]:
    """fp8_mm's arguments for the transpose of a weight."""
    if w_scale is None or w_scale.numel() == 1:
        return {"w": w.mT, "w_scale": w_scale}
    block_rows, block_cols = w_block or (1, w.shape[1])
    grid = w_scale if w_block else w_scale.view(-1, 1)
    return {"w": w.mT, "w_scale": grid.mT, "w_block": (block_cols, block_rows)}


def _grad_x(
    grad: Tensor,
    w: Tensor,
    w_scale: Tensor | None,
    w_block: list[int] | None,
    w_scale_divides: bool,
    dtype: torch.dtype,
) -> Tensor:
    is_bfloat16 = grad.dtype == dtype == torch.bfloat16
    if is_bfloat16 and _is_hopper(grad.device) and _can_be_transposed(w, w_block):
        return fp8_mm(grad, **_transposed(w, w_scale, w_block), w_scale_divides=w_scale_divides)

    working = _working_dtype(grad, dtype)
    (n, k), m = w.shape, math.prod(grad.shape[:-1])
    rows = grad.to(working).contiguous().view(m, n)
    result = rows.new_empty([*grad.shape[:-1], k])

    # A slab of columns spans all of N, so no sum is carried from one slab to the next.
    width = max(_slab_bytes(rows, result) // (max(n, 1) * working.itemsize), 1)
    if width > _ALIGNED_COLUMNS:
        width -= width % _ALIGNED_COLUMNS
    block_width = w_block[1] if w_block else max(k, 1)
    for columns in slabs(k, width, block_width):
        scale = w_scale
        if scale is not None and w_block:
            scale = scale_of_slab(scale, block_width, columns)
        if scale is not None and w_scale_divides:
            scale = scale.float().reciprocal()
        _multiply(rows, w[:, columns], scale, w_block, out=result.view(m, k)[:, columns])
    return result.to(dtype)


def _fake(
    grad: Tensor,
    w: Tensor,
    w_scale: Tensor | None,
    w_block: list[int] | None,
    w_scale_divides: bool,
    dtype: torch.dtype,
) -> Tensor:
    return grad.new_empty([*grad.shape[:-1], w.shape[1]], dtype=dtype)


# It checks nothing: fp8_mm has accepted the weight, and autograd vouches for the gradient.
library.define(
    "_fp8_mm_grad_x(Tensor grad, Tensor w, Tensor? w_scale, int[]? w_block, bool w_scale_divides, "
    "ScalarType dtype) -> Tensor"
)
library.impl("_fp8_mm_grad_x", _grad_x, "CompositeExplicitAutograd")
torch.library.register_fake("mirgemm::_fp8_mm_grad_x", _fake, lib=library)

grad_x: Callable[..., Tensor] = ops._fp8_mm_grad_x.default
