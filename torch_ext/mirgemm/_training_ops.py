"""Typed wrappers of the operators for training. Like those in ``_ops.py``, they check nothing."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from mirgemm._library import ops
from mirgemm._ops import Block

Dual: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor]
MergedResults: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
TwoDuals: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]

_quantize_dual: Callable[..., Dual] = ops.quantize_dual.default
_swiglu_quantize_dual: Callable[..., Dual] = ops.swiglu_quantize_dual.default
_swiglu_grad_quantize_dual: Callable[..., TwoDuals] = ops.swiglu_grad_quantize_dual.default
_merged_swiglu_grad_quantize_dual: Callable[..., MergedResults] = (
    ops.merged_swiglu_grad_quantize_dual.default
)
_fp8_wgrad: Callable[..., Tensor] = ops.fp8_wgrad.default


def quantize_dual(
    x: Tensor,
    block: Block | None = None,
    scale: Tensor | None = None,
    offsets: Tensor | None = None,
    index: Tensor | None = None,
    *,
    per_tensor: bool = False,
    as_is: bool = True,
    transposed: bool = True,
) -> Dual:
    """Computes ``quantize(x)`` and ``quantize(x.mT)`` together, in e4m3.

    The rows of both results are padded with zeros to a multiple of 16.

    The bits are those of ``quantize``. It reads ``x`` once for block scales or a given scale, and
    otherwise twice. With a ``block``, ``scale_t`` is column-major. With ``offsets``, ``q_t`` leaves
    out the rows past the last one, and its row scales are ``[E, K, 1]``.

    Args:
        x: A float tensor, ``[T, K]`` or ``[E, T, K]``.
        block: ``(1, 128)`` or ``(128, 128)``, in each result. By default a row shares a scale.
        scale: A 0-D float32 scale to use instead of computing any.
        offsets: Where each expert's rows end. In the transpose, each expert then has scales of its
            own and is padded to a multiple of 128, as ``fp8_wgrad`` wants it.
        index: int64. Quantize ``x[index]``, with zeros for an index that is negative or too large.
        per_tensor: Compute one scale for all of ``x``.
        as_is: If False, the first two results are empty.
        transposed: If False, the last two are.

    Returns:
        ``(q, scale, q_t, scale_t)``. NaN and infinities become NaN.
    """
    return _quantize_dual(
        x, block, scale, offsets, index, per_tensor=per_tensor, as_is=as_is, transposed=transposed
    )


def swiglu_quantize_dual(
    gate: Tensor,
    up: Tensor,
    block: Block | None = None,
    offsets: Tensor | None = None,
    row_weights: Tensor | None = None,
    *,
    per_tensor: bool = False,
    transposed: bool = True,
) -> Dual:
    """Computes ``quantize_dual(silu(gate) * up)`` without storing that product.

    The other arguments are those of ``quantize_dual``.

    Args:
        gate: ``[T, K]``, in bfloat16 or float16.
        up: Of the same shape and dtype.
        row_weights: ``[T]`` floats, such as a router's, that each multiply a row of the product.

    Returns:
        ``(q, scale, q_t, scale_t)``.
    """
    return _swiglu_quantize_dual(
        gate, up, block, offsets, row_weights, per_tensor=per_tensor, transposed=transposed
    )


def swiglu_grad_quantize_dual(
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    block: Block | None = None,
    *,
    per_tensor: bool = False,
    transposed: bool = True,
) -> TwoDuals:
    """Computes ``quantize_dual`` of both gradients of ``silu(gate) * up`` without storing them.

    The other arguments are those of ``swiglu_quantize_dual``.

    Args:
        grad: The gradient of that product, of ``gate``'s shape and dtype.

    Returns:
        The four results for the gate's gradient, and then the four for up's.
    """
    return _swiglu_grad_quantize_dual(
        grad, gate, up, block, per_tensor=per_tensor, transposed=transposed
    )


def merged_swiglu_grad_quantize_dual(
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    block: Block | None = None,
    offsets: Tensor | None = None,
    row_weights: Tensor | None = None,
    *,
    per_tensor: bool = False,
    transposed: bool = True,
    recomputes: bool = False,
) -> MergedResults:
    """``swiglu_grad_quantize_dual`` for a gate and an up that came from one product.

    It quantizes one matrix, in which the gate's gradient and then up's lie side by side. Each is
    padded with zeros to a multiple of 128 columns. The other arguments are those of the other two.

    Args:
        recomputes: Also give the transpose of ``swiglu_quantize_dual``, which a forward pass then
            need not save. If False, the last two results are empty.

    Returns:
        ``(q, scale, q_t, scale_t)``, the ``[T]`` float32 gradient of ``row_weights``, and that
        transpose with its scale.
    """
    options = {"per_tensor": per_tensor, "transposed": transposed, "recomputes": recomputes}
    return _merged_swiglu_grad_quantize_dual(grad, gate, up, block, offsets, row_weights, **options)


def fp8_wgrad(
    grad_t: Tensor,
    x_t: Tensor,
    grad_scale: Tensor,
    x_scale: Tensor,
    offsets: Tensor | None = None,
    *,
    block: Block | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes a weight's gradient, ``grad.T @ x``, from the transposes of ``quantize_dual``.

    Its scales are 0-D, of rows or of blocks, and it is as accurate as ``fp8_mm``.

    Args:
        grad_t: The output's gradient, transposed: ``[N, T]`` in e4m3.
        x_t: The input, transposed: ``[K, T]`` in e4m3.
        grad_scale: The float32 scale that came with ``grad_t``.
        x_scale: The one that came with ``x_t``.
        offsets: Those that ``quantize_dual`` was given. Each expert sums over its own columns.
        block: ``(1, 128)``, if both scales are of such blocks.
        out_dtype: A float dtype, by default bfloat16.

    Returns:
        A new contiguous tensor, ``[N, K]``, or with offsets ``[E, N, K]``.
    """
    return _fp8_wgrad(grad_t, x_t, grad_scale, x_scale, offsets, block=block, out_dtype=out_dtype)
