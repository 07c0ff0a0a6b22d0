"""The operator behind fp8_mm's gradient for x: ``grad @ W``, a slab of the weight at a time.

As one opaque node, it keeps a compiler from decoding the whole weight and saving that.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mirgemm._library import library, ops

_SLAB_BYTES = 16 * 2**20
_ALIGNED_COLUMNS = 16  # cuBLAS and dequantize are fastest on rows that start 16 bytes apart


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


def _grad_x(
    grad: Tensor,
    w: Tensor,
    w_scale: Tensor | None,
    w_block: list[int] | None,
    w_scale_divides: bool,
    dtype: torch.dtype,
) -> Tensor:
    # float16 lacks the range of a scaled weight, and most CPUs have no fast bfloat16 product.
    in_bfloat16 = grad.is_cuda and grad.dtype == dtype == torch.bfloat16
    working = torch.bfloat16 if in_bfloat16 else torch.float32
    (n, k), m = w.shape, math.prod(grad.shape[:-1])
    rows = grad.to(working).contiguous().view(m, n)
    result = rows.new_empty([*grad.shape[:-1], k])

    # A slab of columns spans all of N, so no sum is carried from one slab to the next.
    width = max(_SLAB_BYTES // (max(n, 1) * working.itemsize), 1)
    if width > _ALIGNED_COLUMNS:
        width -= width % _ALIGNED_COLUMNS
    block_width = w_block[1] if w_block else max(k, 1)
    for columns in slabs(k, width, block_width):
        scale = w_scale
        if scale is not None and w_block:
            scale = scale_of_slab(scale, block_width, columns)
        if scale is not None and w_scale_divides:
            scale = scale.float().reciprocal()
        slab = ops.dequantize.default(w[:, columns], scale, w_block, dtype=working)
        # With out=, autocast leaves the product alone.
        torch.mm(rows, slab, out=result.view(m, k)[:, columns])
        del slab  # before the next one is allocated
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
