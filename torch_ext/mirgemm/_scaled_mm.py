"""A stand-in for ``torch._scaled_mm``, which translates its conventions to those of ``fp8_mm``."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from mirgemm._facades import stored_of
from mirgemm._fakes import checks
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, fail
from mirgemm._ops import Block, fp8_mm, quantize

_BLOCK_SIZE = 128

_Result = TypeVar("_Result")


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Computes ``(input * scale_a) @ (mat2 * scale_b) + bias``, as ``torch._scaled_mm`` does.

    It follows PyTorch on an H100, but takes any size, layout and device.

    It also takes any pair of scale forms, two e5m2 operands, and any bias dtype with any
    ``out_dtype``. It does not repeat these faults of PyTorch's:

    - PyTorch 2.11 ignores ``scale_result`` on a GPU, and its CPU kernel divides by it.
    - With K = 0, it drops the bias on a GPU.
    - It can read the wrong 128×128 scales if the number of blocks along K is no multiple of 4, as
      cuBLAS expects them padded.

    An FP8 result includes the bias before ``scale_result``, saturates infinities, keeps NaN, and
    takes a temporary float32 ``[M, N]``. Under ``torch.compile(fullgraph=True)``, ``out`` must have
    its size already. While tracing, M may depend on data unless ``scale_a`` has 128×128 blocks.

    Args:
        input: FP8, ``[M, K]``.
        mat2: FP8, ``[K, N]``. Column-major is fastest.
        scale_a: Float32. One element, ``[M, 1]``, or a grid of 1×128 or 128×128 blocks.
        scale_b: Float32. One element, ``[1, N]``, or a grid of 128×1 or 128×128 blocks.
        bias: Float, with N elements.
        scale_result: One float32 element that multiplies an FP8 result before it is rounded. As
            in PyTorch, a float result is not scaled.
        out_dtype: Float, or FP8, which saturates. By default that of ``out``, or else of ``input``.
        use_fast_accum: Allow running sums to stay in the tensor cores.
        out: A tensor to copy the result to, which is resized if need be.

    Returns:
        ``out``, or else a new contiguous tensor, ``[M, N]``.
    """
    y, dtype = run_as_fp8_mm(
        fp8_mm, input, mat2, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum, out
    )
    if dtype in FP8_TYPES:
        y = _saturate(y if scale_result is None else y * scale_result.reshape(()), dtype)
    return y if out is None else _copy_out(y, out)


def run_as_fp8_mm(
    product: Callable[..., _Result],
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    scale_result: Tensor | None,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
    out: Tensor | None,
) -> tuple[_Result, torch.dtype]:
    """Checks a call, and gives ``product`` the arguments that it means to ``fp8_mm``.

    Returns what that returns, and the dtype that the result has yet to get.
    """
    input, mat2, scale_a, scale_b = map(stored_of, (input, mat2, scale_a, scale_b))
    _check_tensors(input, mat2, scale_a, scale_b, bias, scale_result, out)
    m, k = _matrix_shape("input", input)
    mat2_k, n = _matrix_shape("mat2", mat2)
    if mat2_k != k:
        fail(f"mat2 must have shape [{k}, N] for input of shape {[m, k]}, got {[mat2_k, n]}")
    x_block = _infer_block("scale_a", scale_a, m, k, transposed=False)
    w_block = _infer_block("scale_b", scale_b, n, k, transposed=True)
    _check_epilogue(bias, scale_result, n)
    dtype = _result_dtype(input, out_dtype, out)

    y = product(
        input,
        mat2.t(),
        scale_a,
        scale_b.t() if scale_b.dim() == 2 else scale_b,
        None if bias is None else bias.flatten(),
        x_block=x_block,
        w_block=w_block,
        out_dtype=torch.float32 if dtype in FP8_TYPES else dtype,
        accum="fast" if use_fast_accum else "precise",
    )
    return y, dtype


def _check_tensors(input: Tensor, *others: Tensor | None) -> None:
    if not isinstance(input, Tensor):
        fail(f"input must be a tensor, got {type(input).__name__}")
    device = input.device
    names = "mat2", "scale_a", "scale_b", "bias", "scale_result", "out"
    for name, tensor in zip(names, others, strict=True):
        if isinstance(tensor, Tensor):
            if tensor.device != device:
                fail(f"{name} must be on the device of input, {device}, got {tensor.device}")
        elif tensor is not None or name in ("mat2", "scale_a", "scale_b"):
            fail(f"{name} must be a tensor, got {type(tensor).__name__}")


def _matrix_shape(name: str, matrix: Tensor) -> tuple[int, int]:
    checks.check_dtype(name, matrix.dtype, FP8_TYPES)
    if matrix.dim() != 2:
        fail(f"{name} must be 2-D, got shape {list(matrix.shape)}")
    rows, columns = matrix.shape
    # While tracing, this would add a guard on a dynamic size. fp8_mm still checks the limit.
    if not torch.compiler.is_compiling() and checks.exceeds_size_limit(rows, columns):
        fail(f"{name} must have fewer than 2^31 rows and columns, got shape {[rows, columns]}")
    return rows, columns


def _infer_block(name: str, scale: Tensor, rows: int, k: int, *, transposed: bool) -> Block | None:
    """The block argument of ``fp8_mm`` for the scale of a ``[rows, k]`` matrix, or its transpose.

    Where a shape fits several forms they all scale alike, so the first, and cheapest, is taken.
    """
    _check_float32(name, scale)
    if scale.dim() == 2:
        scale_rows, scale_columns = scale.shape
        if transposed:
            scale_rows, scale_columns = scale_columns, scale_rows
        # Unlike `or`, | needs only one side to be known where the row count depends on data.
        if scale_columns == 1 and (scale_rows == rows) | (scale_rows == 1):
            return None
        if scale_columns == _count_blocks(k):
            if scale_rows == rows:
                return 1, _BLOCK_SIZE
            if scale_rows == _count_blocks(rows):
                return _BLOCK_SIZE, _BLOCK_SIZE
    if scale.numel() != 1:
        fail(f"{name} must have {_describe_forms(rows, k, transposed)}, got {list(scale.shape)}")
    return None


def _describe_forms(rows: int, k: int, transposed: bool) -> str:
    k_blocks = _count_blocks(k)
    whole, by_line, by_group, by_block = (
        shape[::-1] if transposed else shape
        for shape in ([rows, k], [rows, 1], [rows, k_blocks], [_count_blocks(rows), k_blocks])
    )
    matrix, line, group = ("mat2", "column", "128x1") if transposed else ("input", "row", "1x128")
    return (
        f"one element, or shape {by_line} (by {line}), {by_group} ({group} blocks) "
        f"or {by_block} (128x128 blocks) for {matrix} of shape {whole}"
    )


def _count_blocks(size: int) -> int:
    return (size + _BLOCK_SIZE - 1) // _BLOCK_SIZE


def _check_float32(name: str, scale: Tensor) -> None:
    # fp8_mm takes more dtypes, but to PyTorch an 8-bit scale means another, swizzled layout.
    if scale.dtype != torch.float32:
        fail(f"{name} must be float32, got {scale.dtype}")


def _check_epilogue(bias: Tensor | None, scale_result: Tensor | None, n: int) -> None:
    if bias is not None:
        checks.check_dtype("bias", bias.dtype, FLOAT_TYPES)
        if bias.numel() != n:
            fail(
                f"bias must have {n} elements, one for each column of mat2, "
                f"got shape {list(bias.shape)}"
            )
    if scale_result is not None:
        _check_float32("scale_result", scale_result)
        if scale_result.numel() != 1:
            fail(f"scale_result must have one element, got shape {list(scale_result.shape)}")


def _result_dtype(input: Tensor, out_dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    if out is None:
        name, dtype = "out_dtype", input.dtype if out_dtype is None else out_dtype
    else:
        name, dtype = "out", out.dtype
        if out_dtype is not None and out_dtype != dtype:
            fail(f"out_dtype must be None or the dtype of out, {dtype}, got {out_dtype}")
    checks.check_dtype(name, dtype, FP8_TYPES + FLOAT_TYPES)
    return dtype


def _saturate(y: Tensor, dtype: torch.dtype) -> Tensor:
    # Hopper's conversion saturates infinities too, which quantize alone would turn into NaN.
    # Unlike a cast, quantize also compiles for GPUs that have no FP8 instructions.
    limit = torch.finfo(dtype).max
    return quantize(y.clamp(-limit, limit), scale=y.new_ones(()), dtype=dtype)[0]


def _copy_out(y: Tensor, out: Tensor) -> Tensor:
    if out.shape != y.shape:
        if out.numel() != 0:
            warnings.warn(
                f"mirgemm: out was resized from {list(out.shape)} to {list(y.shape)}; "
                "pass one of the result's shape, or an empty one",
                stacklevel=3,
            )
        out.resize_(y.shape)
    return out.copy_(y)
