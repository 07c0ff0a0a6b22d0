"""The fake kernels of quantize_dual and of its fused forms."""

import torch
from torch import Tensor

from mirgemm._fakes import checks
from mirgemm._fakes.checks import FLOAT_TYPES, fail

HALF_TYPES = (torch.bfloat16, torch.float16)
STEP_ROWS = 128
GROUP, _SQUARE = [1, STEP_ROWS], [STEP_ROWS, STEP_ROWS]
_ROW_BYTES = 16


def fake_quantize_dual(
    x: Tensor,
    block: list[int] | None = None,
    scale: Tensor | None = None,
    offsets: Tensor | None = None,
    index: Tensor | None = None,
    *,
    per_tensor: bool = False,
    as_is: bool = True,
    transposed: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    checks.check_given("x", x)
    for name, tensor in ("scale", scale), ("offsets", offsets), ("index", index):
        checks.check_same_device(name, tensor, "x", x)
    checks.check_dtype("x", x.dtype, FLOAT_TYPES)
    if x.dim() not in (2, 3):
        fail(f"x must be 2-D or 3-D, got shape {list(x.shape)}")
    checks.check_rows_and_columns("x", x)
    _check_scale_options(block, scale, per_tensor)
    _check_rows(x, block, offsets, index)
    if not as_is and not transposed:
        fail("as_is or transposed must be True, got neither")

    *stack, rows, cols = x.shape
    rows = rows if index is None else index.shape[0]
    shape, shape_t = [*stack, rows, _padded(cols)], [*stack, cols, _padded(rows)]
    cells, cells_t = [*stack, rows, 1], [*stack, cols, 1]
    if offsets is not None:
        experts = offsets.shape[0]
        shape_t[-1] = (rows + experts * (STEP_ROWS - 1)) // STEP_ROWS * STEP_ROWS
        cells_t = [experts, cols, 1]
    if per_tensor or scale is not None:
        cells = cells_t = []
    if block is not None:
        cells, cells_t = checks.grid_shape(shape, block), checks.grid_shape(shape_t, block)
    if not as_is:
        shape = cells = [0]
    if not transposed:
        shape_t = cells_t = [0]

    scale_t = x.new_empty(cells_t, dtype=torch.float32)
    if block is not None and transposed:
        height, width = (torch.sym_max(size, 1) for size in cells_t[-2:])
        column_major = [height * width, 1, height][-x.dim() :]
        scale_t = x.new_empty_strided(cells_t, column_major, dtype=torch.float32)
    q, q_t = (x.new_empty(each, dtype=torch.float8_e4m3fn) for each in (shape, shape_t))
    return q, x.new_empty(cells, dtype=torch.float32), q_t, scale_t


def fake_swiglu_quantize_dual(
    gate: Tensor,
    up: Tensor,
    block: list[int] | None = None,
    offsets: Tensor | None = None,
    row_weights: Tensor | None = None,
    **options: bool,
) -> tuple[Tensor, ...]:
    _check_gate(gate)
    _check_operands(gate, offsets, row_weights, up=up)
    return fake_quantize_dual(gate, block, None, offsets, None, **options)


def fake_swiglu_grad_quantize_dual(
    grad: Tensor, gate: Tensor, up: Tensor, block: list[int] | None = None, **options: bool
) -> tuple[Tensor, ...]:
    _check_gate(gate)
    _check_operands(gate, None, None, up=up, grad=grad)
    of_gate, of_up = (fake_quantize_dual(x, block, None, None, None, **options) for x in (gate, up))
    return *of_gate, *of_up


def fake_merged_swiglu_grad_quantize_dual(
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    block: list[int] | None = None,
    offsets: Tensor | None = None,
    row_weights: Tensor | None = None,
    *,
    recomputes: bool = False,
    **options: bool,
) -> tuple[Tensor, ...]:
    _check_gate(gate)
    rows, cols = gate.shape
    checks.require(
        cols <= 2**30 - STEP_ROWS,
        lambda: f"gate must have at most 2^30 - 128 columns, got shape {list(gate.shape)}",
    )
    _check_operands(gate, offsets, row_weights, up=up, grad=grad)
    both = gate.new_empty(rows, 2 * _padded(cols, STEP_ROWS))
    dual = fake_quantize_dual(both, block, None, offsets, None, **options)
    options["transposed"] = recomputes
    value = fake_quantize_dual(gate, block, None, offsets, None, **options)
    return *dual, gate.new_empty(rows, dtype=torch.float32), *value[2:]


def _check_gate(gate: Tensor) -> None:
    checks.check_given("gate", gate)
    checks.check_dtype("gate", gate.dtype, HALF_TYPES)
    if gate.dim() != 2:
        fail(f"gate must be 2-D, got shape {list(gate.shape)}")
    checks.check_rows_and_columns("gate", gate)


def _check_operands(
    gate: Tensor, offsets: Tensor | None, row_weights: Tensor | None, **others: Tensor
) -> None:
    for name, tensor in others.items():
        checks.check_given(name, tensor)
        checks.check_elementwise(name, tensor, gate.shape, "gate", gate)
        if tensor.dtype != gate.dtype:
            fail(f"{name} must have the dtype of gate, {gate.dtype}, got {tensor.dtype}")
    checks.check_elementwise("row_weights", row_weights, gate.shape[:1], "gate", gate)
    checks.check_same_device("offsets", offsets, "gate", gate)


def _padded(size: int, multiple: int = _ROW_BYTES) -> int:
    return (size + multiple - 1) // multiple * multiple


def _check_scale_options(block: list[int] | None, scale: Tensor | None, per_tensor: bool) -> None:
    if block is not None and block not in (GROUP, _SQUARE):
        fail(f"block must be [1, 128] or [128, 128], got {block}")
    if block is not None and (per_tensor or scale is not None):
        fail(f"block must be None with per_tensor=True or a given scale, got {block}")
    if scale is None:
        return
    if per_tensor:
        fail("per_tensor must be False with a given scale, got True")
    if scale.dtype != torch.float32 or scale.dim() != 0:
        fail(f"scale must be 0-D and float32, got {scale.dtype} of shape {list(scale.shape)}")


def _check_rows(
    x: Tensor, block: list[int] | None, offsets: Tensor | None, index: Tensor | None
) -> None:
    if x.dim() == 3 and (offsets is not None or index is not None):
        fail(f"x must be 2-D with offsets or index, got shape {list(x.shape)}")
    if offsets is not None:
        checks.check_offsets(offsets)
        if block == _SQUARE:
            fail("block must be None or [1, 128] with offsets, got [128, 128]")
    if index is None:
        return
    if index.dtype != torch.int64 or index.dim() != 1:
        fail(f"index must be 1-D and int64, got {index.dtype} of shape {list(index.shape)}")
    checks.check_rows_and_columns("index", index)
