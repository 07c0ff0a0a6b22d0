"""Argument checks that the fake kernels share."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from mirgemm._torch_private import check

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALE_TYPES = (*FLOAT_TYPES, torch.float8_e8m0fnu)
INTEGER_TYPES = (torch.int32, torch.int64)

_SIZE_LIMIT = 2**31


class ScaleNames(NamedTuple):
    values: str
    scale: str
    block: str


def fail(message: str) -> NoReturn:
    raise RuntimeError(f"mirgemm: {message}")


def require(condition: bool, message: Callable[[], str]) -> None:
    """Checks a condition on sizes, at run time if they depend on data."""
    check(condition, lambda: f"mirgemm: {message()}")


def one_of(choices: Sequence[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    # Unlike `and` and all(), & keeps a symbolic condition undecided.
    same = len(a) == len(b)
    if same:
        for size_a, size_b in zip(a, b, strict=True):
            same &= size_a == size_b
    return same


def exceeds_size_limit(*sizes: int) -> bool:
    # A guard would narrow the range of a dynamic size, so the real kernel checks those.
    return any(isinstance(size, int) and size >= _SIZE_LIMIT for size in sizes)


def check_given(name: str, tensor: Tensor | None) -> None:
    if tensor is None:
        fail(f"{name} must be a tensor, got None")


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        names = [str(choice).removeprefix("torch.") for choice in allowed]
        fail(f"{name} must be {one_of(names)}, got {dtype}")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        quoted = [f'"{choice}"' for choice in choices]
        fail(f'{name} must be {one_of(quoted)}, got "{value}"')


def check_rows_and_columns(name: str, tensor: Tensor) -> None:
    if tensor.dim() == 0:
        fail(f"{name} must have at least 1 dimension, got shape []")
    if exceeds_size_limit(math.prod(tensor.shape[:-1]), tensor.shape[-1]):
        fail(f"{name} must have fewer than 2^31 rows and columns, got shape {list(tensor.shape)}")


def check_stack_shape(name: str, stack: Tensor) -> None:
    shape = list(stack.shape)
    if stack.dim() != 3:
        fail(f"{name} must be 3-D, [E, N, K], got shape {shape}")
    if exceeds_size_limit(*shape):
        fail(f"{name} must have fewer than 2^31 experts, rows and columns, got shape {shape}")


def check_offsets(offsets: Tensor) -> None:
    """For those that alone say how many experts there are."""
    check_dtype("offsets", offsets.dtype, INTEGER_TYPES)
    require(
        offsets.dim() == 1 and offsets.shape[0] > 0,
        lambda: (
            "offsets must have shape [E], an end row for each of one or more experts, "
            f"got {list(offsets.shape)}"
        ),
    )
    check_rows_and_columns("offsets", offsets)


def check_same_device(name: str, tensor: Tensor | None, first_name: str, first: Tensor) -> None:
    if tensor is not None and tensor.device != first.device:
        fail(f"{name} must be on the device of {first_name}, {first.device}, got {tensor.device}")


def check_elementwise(
    name: str, tensor: Tensor | None, shape: Sequence[int], first_name: str, first: Tensor
) -> None:
    """An optional float operand has one element for each of a result's."""
    if tensor is None:
        return
    check_same_device(name, tensor, first_name, first)
    check_dtype(name, tensor.dtype, FLOAT_TYPES)
    require(
        same_shape(tensor.shape, shape),
        lambda: f"{name} must have shape {list(shape)}, got {list(tensor.shape)}",
    )


def check_block(name: str, block: list[int] | None, values_name: str, values: Tensor) -> None:
    if block is None:
        return
    if len(block) != 2 or min(block) <= 0:
        fail(f"{name} must be two positive sizes, got {block}")
    if values.dim() == 1 and block[0] != 1:
        fail(f"{name} must be 1 row high for a 1-D {values_name}, got {block}")


def check_amax_limit(name: str, limit: float | None) -> None:
    if limit is not None and not limit > 0:
        fail(f"{name} must be above 0, got {limit:g}")


def grid_shape(shape: Sequence[int], block: list[int]) -> list[int]:
    """The shape of the scale grid of a tensor that is cut into blocks."""
    grid = list(shape)
    for dim in (-1, -2)[: len(shape)]:
        grid[dim] = (shape[dim] + block[dim] - 1) // block[dim]
    return grid


def check_scale(
    names: ScaleNames,
    values: Tensor,
    scale: Tensor | None,
    block: list[int] | None,
    *,
    of_experts: bool = False,
) -> None:
    """The scale and block arguments make one of the four scale forms of ``values``.

    The weights of experts have a fifth: one scale for each expert.
    """
    check_block(names.block, block, names.values, values)
    if scale is None:
        if block is not None:
            fail(f"{names.block} needs {names.scale}, got None")
        return
    check_dtype(names.scale, scale.dtype, SCALE_TYPES)

    if block is not None:
        grid = grid_shape(values.shape, block)
        require(
            same_shape(scale.shape, grid),
            lambda: (
                f"{names.scale} must have shape {grid} for {names.values} of shape "
                f"{list(values.shape)} and {names.block} {block}, got {list(scale.shape)}"
            ),
        )
        return
    rows = list(values.shape[:-1])
    fits = same_shape(scale.shape, rows) | same_shape(scale.shape, [*rows, 1])
    expert_form = ""
    if of_experts:
        flat, stacked = [rows[0]], [rows[0], 1, 1]
        fits |= same_shape(scale.shape, flat) | same_shape(scale.shape, stacked)
        expert_form = f"one for each expert (shape {flat} or {stacked}), "
    require(
        fits | (scale.numel() == 1),
        lambda: (
            f"{names.scale} must have one element, {expert_form}or one for each row of "
            f"{names.values} (shape {rows}, or that with a trailing 1), got {list(scale.shape)}; "
            f"a grid of block scales needs {names.block}"
        ),
    )
