"""Typed wrappers of the operators. They check nothing, so both spellings of a call agree."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from mirgemm._library import ops

Block: TypeAlias = tuple[int, int]
ActQuant: TypeAlias = Literal["none", "token", "group", "tensor", "static"]
Accum: TypeAlias = Literal["precise", "fast", "invariant"]
Precision: TypeAlias = Literal["fp32", "tf32"]

# Naming the overload here saves resolving it on every call.
_fp8_mm: Callable[..., Tensor] = ops.fp8_mm.default
_fp8_grouped_mm: Callable[..., Tensor] = ops.fp8_grouped_mm.default
_quantize: Callable[..., tuple[Tensor, Tensor]] = ops.quantize.default
_dequantize: Callable[..., Tensor] = ops.dequantize.default
_tiled_mm: Callable[..., Tensor] = ops.tiled_mm.default


def product_options(
    x_block: Block | None,
    w_block: Block | None,
    w_scale_divides: bool,
    act_quant: ActQuant,
    act_pow2: bool,
    act_amax_limit: float | None,
    out_dtype: torch.dtype | None = None,
    accum: Accum = "precise",
) -> dict[str, object]:
    """Those of fp8_mm's keyword arguments that do not have their defaults.

    PyTorch parses each keyword anew. Passing all eight would add 3 microseconds to a call.
    """
    options: dict[str, object] = {}
    if x_block is not None:
        options["x_block"] = x_block
    if w_block is not None:
        options["w_block"] = w_block
    if w_scale_divides:
        options["w_scale_divides"] = w_scale_divides
    if act_quant != "none":
        options["act_quant"] = act_quant
    if act_pow2:
        options["act_pow2"] = act_pow2
    if act_amax_limit is not None:
        options["act_amax_limit"] = act_amax_limit
    if out_dtype is not None:
        options["out_dtype"] = out_dtype
    if accum != "precise":
        options["accum"] = accum
    return options


def fp8_mm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    x_block: Block | None = None,
    w_block: Block | None = None,
    w_scale_divides: bool = False,
    act_quant: ActQuant = "none",
    act_pow2: bool = False,
    act_amax_limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    accum: Accum = "precise",
) -> Tensor:
    """Computes ``F.linear(x * x_scale, w * w_scale, bias)`` for an FP8 weight.

    The two operands' formats and scale forms are independent. Sizes may be 0, and with K = 0 each
    row of the result is the bias. The backward pass saves ``w`` and ``w_scale``, and not ``x``. A
    profile lists a call that needs no gradient as ``_mirgemm::fp8_mm``.

    One compiled graph serves every M, even one that depends on data. The exception is a grid of
    scales whose blocks span several rows of a dynamic size: PyTorch itself guards on whether that
    grid has one row. While tracing, the check of a data-dependent size waits for run time, as does
    the limit of 2^31 for a dynamic size.

    Args:
        x: Activations, ``[..., K]``, FP8 or float.
        w: The FP8 weight, ``[N, K]``, with any strides.
        x_scale: For an FP8 ``x``, one scale in all, for each row or for each block. For a float
            ``x``, only the single scale of ``act_quant="static"``.
        w_scale: One scale in all, for each row of ``w`` or for each block.
        bias: Float ``[N]``, added before the result is rounded.
        x_block: The rows and columns under one cell of ``x_scale``, or the ``(1, k)`` groups of
            ``act_quant="group"``.
        w_block: The rows and columns under one cell of ``w_scale``.
        w_scale_divides: Divide ``w`` by ``w_scale`` instead of multiplying.
        act_quant: How to quantize a float ``x`` to e4m3 first: not at all (``"none"``), by row
            (``"token"``), by part of a row (``"group"``), as a whole (``"tensor"``), or with
            ``x_scale`` (``"static"``).
        act_pow2: The ``pow2`` of that quantization.
        act_amax_limit: The ``amax_limit`` of that quantization.
        out_dtype: A float dtype. By default that of ``x``, or bfloat16 if ``x`` is FP8.
        accum: ``"precise"`` keeps running sums in float32, and ``"fast"`` may leave them in the
            tensor cores. ``"invariant"`` is precise, and gives a row the same bits in any batch.

    Returns:
        A new contiguous tensor, ``[..., N]``.
    """
    options = product_options(
        x_block, w_block, w_scale_divides, act_quant, act_pow2, act_amax_limit, out_dtype, accum
    )
    return _fp8_mm(x, w, x_scale, w_scale, bias, **options)


def fp8_grouped_mm(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    x_block: Block | None = None,
    w_block: Block | None = None,
    w_scale_divides: bool = False,
    act_quant: ActQuant = "none",
    act_pow2: bool = False,
    act_amax_limit: float | None = None,
    out_dtype: torch.dtype | None = None,
    accum: Accum = "precise",
) -> Tensor:
    """Computes ``fp8_mm`` for each expert's rows and weight, in one call.

    The keyword arguments are those of ``fp8_mm``.

    - An expert may have no rows, and its weights are then not read. NaN or infinity in an expert's
      weight spoils that column in its own rows only.
    - Rows past the last offset may hold anything. They get a gradient of zero, and
      ``act_quant="tensor"`` leaves them out of its one scale for all experts.
    - A block of several rows of ``x`` may span experts. A 1-D ``w_scale`` never means rows.
    - The kernel is chosen from the sizes alone, as if rows were routed at random. With
      ``accum="invariant"``, a row's bits depend neither on T nor on the routing of other rows.
    - On a GPU, the backward pass has no tensor cores for blocks of ``w`` whose height is no
      multiple of 32, as it transposes them.

    Args:
        x: Activations, ``[T, K]``, FP8 or float, sorted by expert and not padded.
        w: The experts' FP8 weights, ``[E, N, K]``, with any strides.
        offsets: Each expert's end row, int32 or int64 ``[E]``, on the device of ``x``. Offsets that
            fall or leave ``[0, T]`` are an error on a CPU. A GPU takes their running maximum,
            clamped to that range.
        x_scale: As in ``fp8_mm``. With ``act_quant="static"`` it may also be ``[E]``.
        w_scale: One scale in all, for each expert (``[E]`` or ``[E, 1, 1]``), for each row of ``w``
            or for each block.
        bias: Float ``[E, N]``.

    Returns:
        A new contiguous tensor, ``[T, N]``, with zeros in the rows past the last offset.
    """
    return _fp8_grouped_mm(
        x,
        w,
        offsets,
        x_scale,
        w_scale,
        bias,
        x_block=x_block,
        w_block=w_block,
        w_scale_divides=w_scale_divides,
        act_quant=act_quant,
        act_pow2=act_pow2,
        act_amax_limit=act_amax_limit,
        out_dtype=out_dtype,
        accum=accum,
    )


def quantize(
    x: Tensor,
    block: Block | None = None,
    scale: Tensor | None = None,
    *,
    per_tensor: bool = False,
    dtype: torch.dtype | None = None,
    pow2: bool = False,
    amax_limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Converts a float tensor to FP8 values and float32 scales, by default one for each row.

    Args:
        x: A float tensor, ``[..., K]``.
        block: The rows and columns that share a scale.
        scale: Scales to use instead of computing them. They are not checked, and a copy is
            returned. Values beyond their range saturate.
        per_tensor: Compute one scale for all of ``x``.
        dtype: ``torch.float8_e4m3fn``, the default, or ``torch.float8_e5m2``.
        pow2: Round computed scales up to powers of two.
        amax_limit: The largest magnitude that a computed scale has to cover.

    Returns:
        Contiguous ``(q, scale)``, whose product approximates ``x``. NaN and infinities become NaN.
    """
    return _quantize(
        x, block, scale, per_tensor=per_tensor, dtype=dtype, pow2=pow2, amax_limit=amax_limit
    )


def dequantize(
    q: Tensor,
    scale: Tensor | None = None,
    block: Block | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiplies FP8 values by their scales.

    Args:
        q: An FP8 tensor, ``[..., K]``.
        scale: One scale in all, for each row or for each block.
        block: The rows and columns under one cell of ``scale``.
        dtype: A float dtype, by default bfloat16.

    Returns:
        A new contiguous tensor of ``q``'s shape.
    """
    return _dequantize(q, scale, block, dtype=dtype)


def tiled_mm(
    a: Tensor, b: Tensor, *, precision: Precision = "fp32", out_dtype: torch.dtype | None = None
) -> Tensor:
    """Computes ``a @ b.mT`` for two float tensors of one dtype, with any sizes and strides.

    Sums are float32 and are rounded once, and repeating a call repeats its bits. With K = 0 the
    result is zero. The backward pass saves each operand only for the other's gradient, and runs in
    float32 if ``out_dtype`` differs from the operands' dtype.

    An operand that the kernels cannot read in place is copied once, and the copies take at most
    twice the size of ``a`` and ``b``. A CPU reads any rows and columns, and a GPU dense ones that
    start on 16-byte boundaries: rows, and on Hopper also columns, except for float32 with
    ``"tf32"``. The matrices of a batch must also be evenly spaced. Those that share one ``b`` are
    multiplied as one tall matrix, and are copied to make one if they have fewer than 512 rows each.

    Args:
        a: ``[..., M, K]``, in bfloat16, float16 or float32.
        b: ``[N, K]``, or ``[..., N, K]`` with the leading sizes of ``a``.
        precision: ``"fp32"`` is as accurate as float32 arithmetic, and ``"tf32"`` lets a GPU round
            float32 operands to TF32. 16-bit operands ignore it, and are summed in float32.
        out_dtype: A float dtype, by default that of the operands.

    Returns:
        A new contiguous tensor, ``[..., M, N]``.
    """
    return _tiled_mm(a, b, precision=precision, out_dtype=out_dtype)
