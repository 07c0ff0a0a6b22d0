"""Typed wrappers of the fused operators. Like those in ``_ops.py``, they check nothing.

PyTorch parses each keyword anew, so they leave out those that have their defaults.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from mirgemm._library import ops
from mirgemm._ops import Accum, ActQuant, Block, product_options

Activation: TypeAlias = Literal["none", "silu", "gelu", "gelu_tanh"]
Norm: TypeAlias = Literal["rms", "layer"]

DEFAULT_EPS = 1e-6

_fp8_multi_mm: Callable[..., list[Tensor]] = ops.fp8_multi_mm.default
_fp8_fused_mm: Callable[..., Tensor] = ops.fp8_fused_mm.default
_fp8_fused_mm_quantize: Callable[..., tuple[Tensor, Tensor]] = ops.fp8_fused_mm_quantize.default
_norm_quantize: Callable[..., tuple[Tensor, Tensor, Tensor]] = ops.norm_quantize.default
_gated_quantize: Callable[..., tuple[Tensor, Tensor]] = ops.gated_quantize.default


def _result_options(
    prefix: str, block: Block | None, pow2: bool, amax_limit: float | None
) -> dict[str, object]:
    options: dict[str, object] = {}
    if block is not None:
        options[prefix + "block"] = block
    if pow2:
        options[prefix + "pow2"] = pow2
    if amax_limit is not None:
        options[prefix + "amax_limit"] = amax_limit
    return options


def fp8_multi_mm(
    x: Tensor,
    w: Sequence[Tensor],
    x_scale: Tensor | None = None,
    w_scale: Sequence[Tensor | None] = (),
    bias: Sequence[Tensor | None] = (),
    *,
    x_block: Block | None = None,
    w_block: Block | None = None,
    w_scale_divides: bool = False,
    act_quant: ActQuant = "none",
    act_pow2: bool = False,
    act_amax_limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    accum: Accum = "precise",
) -> list[Tensor]:
    """Computes ``fp8_mm`` for several weights that share ``x``, which is quantized only once.

    The keyword arguments are those of ``fp8_mm``, and apply to every weight.

    ``torch.ops.mirgemm.fp8_multi_mm`` has no defaults for its first five arguments.

    Args:
        x: Activations, ``[..., K]``, FP8 or float.
        w: One or more FP8 weights, ``[N, K]``, each with its own N and strides.
        x_scale: As in ``fp8_mm``.
        w_scale: Empty, or a scale or ``None`` for each weight.
        bias: Empty, or a bias or ``None`` for each weight.

    Returns:
        A new contiguous tensor, ``[..., N]``, for each weight.
    """
    options = product_options(
        x_block, w_block, w_scale_divides, act_quant, act_pow2, act_amax_limit, out_dtype, accum
    )
    return _fp8_multi_mm(x, w, x_scale, w_scale, bias, **options)


def fp8_fused_mm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    up: Tensor | None = None,
    up_scale: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation = "none",
    merged: bool = False,
    x_block: Block | None = None,
    w_block: Block | None = None,
    w_scale_divides: bool = False,
    act_quant: ActQuant = "none",
    act_pow2: bool = False,
    act_amax_limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    accum: Accum = "precise",
) -> Tensor:
    """Computes ``activation(x @ w.T + bias) * (x @ up.T + up_bias) + residual``.

    The other arguments are those of ``fp8_mm``. Its keyword arguments apply to both weights.

    A product may be rounded to ``out_dtype`` before it is finished.

    Args:
        up: An FP8 weight of ``w``'s shape. Without it or ``merged``, there is no second factor.
        up_scale: The scale of ``up``.
        up_bias: The bias of ``up``.
        residual: A float tensor of the result's shape, with any strides.
        activation: ``"none"``, ``"silu"``, ``"gelu"`` or ``"gelu_tanh"``.
        merged: ``w`` is ``[2 * N, K]``, and its last N rows take the place of ``up``.

    Returns:
        A new contiguous tensor, ``[..., N]``.
    """
    options = product_options(
        x_block, w_block, w_scale_divides, act_quant, act_pow2, act_amax_limit, out_dtype, accum
    )
    if activation != "none":
        options["activation"] = activation
    if merged:
        options["merged"] = merged
    return _fp8_fused_mm(x, w, x_scale, w_scale, bias, up, up_scale, up_bias, residual, **options)


def fp8_fused_mm_quantize(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    up: Tensor | None = None,
    up_scale: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_scale: Tensor | None = None,
    *,
    activation: Activation = "none",
    merged: bool = False,
    x_block: Block | None = None,
    w_block: Block | None = None,
    w_scale_divides: bool = False,
    act_quant: ActQuant = "none",
    act_pow2: bool = False,
    act_amax_limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    accum: Accum = "precise",
    out_block: Block | None = None,
    out_pow2: bool = False,
    out_amax_limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes ``fp8_fused_mm``, and quantizes the result to e4m3 for the next product.

    Args:
        out_scale: One stored scale to use instead of computing any.
        out_dtype: The type in which a product may be held before it is finished.
        out_block: ``(1, k)`` for a scale for each k columns. By default each row has one.
        out_pow2: The ``pow2`` of that quantization.
        out_amax_limit: The ``amax_limit`` of that quantization.

    Returns:
        ``(q, scale)``, as ``quantize`` returns them.
    """
    options = product_options(
        x_block, w_block, w_scale_divides, act_quant, act_pow2, act_amax_limit, out_dtype, accum
    )
    if activation != "none":
        options["activation"] = activation
    if merged:
        options["merged"] = merged
    options.update(_result_options("out_", out_block, out_pow2, out_amax_limit))
    return _fp8_fused_mm_quantize(
        x, w, x_scale, w_scale, bias, up, up_scale, up_bias, residual, out_scale, **options
    )


def norm_quantize(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    *,
    norm: Norm = "rms",
    eps: float = DEFAULT_EPS,
    weight_offset: float = 0.0,
    block: Block | None = None,
    pow2: bool = False,
    amax_limit: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes ``norm(x + residual) * (weight + weight_offset) + bias`` to e4m3.

    The sum is rounded to the dtype of ``x``, and all the rest is computed in float32.

    On a GPU it takes one launch for 16-bit aligned rows of up to 32768 values, with a scale for
    each row or each 32, 64, 128 or 256 columns. Any other call takes a second pass.

    Args:
        x: A float tensor, ``[..., K]``.
        weight: Float ``[K]``, or ``[B, 1, K]`` for an ``x`` of ``[B, T, K]``.
        bias: Of one of the same shapes.
        residual: A float tensor of ``x``'s shape.
        scale: One stored scale to use instead of computing any.
        norm: ``"rms"`` for RMSNorm or ``"layer"`` for LayerNorm, over the last dimension.
        eps: Added to the mean square or the variance.
        weight_offset: Added to ``weight``, as 1 is in Gemma and in adaptive norms.
        block: ``(1, k)`` for a scale for each k columns. By default each row has one.
        pow2: As in ``quantize``.
        amax_limit: As in ``quantize``.

    Returns:
        ``(q, scale)`` as ``quantize`` returns them, and then ``x + residual``. Without a residual,
        that is an empty tensor.
    """
    options = _result_options("", block, pow2, amax_limit)
    if norm != "rms":
        options["norm"] = norm
    if eps != DEFAULT_EPS:
        options["eps"] = eps
    if weight_offset != 0:
        options["weight_offset"] = weight_offset
    return _norm_quantize(x, weight, bias, residual, scale, **options)


def gated_quantize(
    gate: Tensor,
    up: Tensor | None = None,
    scale: Tensor | None = None,
    *,
    activation: Activation = "silu",
    block: Block | None = None,
    pow2: bool = False,
    amax_limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes ``activation(gate) * up``, computed in float32, to e4m3.

    On a GPU it takes one launch where ``norm_quantize`` does.

    Args:
        gate: A float tensor, ``[..., K]``.
        up: A float tensor of the same shape. Without it, there is no second factor.
        scale: One stored scale to use instead of computing any.
        activation: ``"none"``, ``"silu"``, ``"gelu"`` or ``"gelu_tanh"``.
        block: ``(1, k)`` for a scale for each k columns. By default each row has one.
        pow2: As in ``quantize``.
        amax_limit: As in ``quantize``.

    Returns:
        ``(q, scale)``, as ``quantize`` returns them.
    """
    options = _result_options("", block, pow2, amax_limit)
    if activation != "silu":
        options["activation"] = activation
    return _gated_quantize(gate, up, scale, **options)
