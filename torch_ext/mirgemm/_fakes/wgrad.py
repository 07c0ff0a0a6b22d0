"""The fake kernel of fp8_wgrad."""

import torch
from torch import Tensor

from mirgemm._fakes import checks
from mirgemm._fakes.checks import FLOAT_TYPES, fail, require
from mirgemm._fakes.dual_quantize import GROUP


def fake_fp8_wgrad(
    grad_t: Tensor,
    x_t: Tensor,
    grad_scale: Tensor,
    x_scale: Tensor,
    offsets: Tensor | None = None,
    *,
    block: list[int] | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    tensors = {"grad_t": grad_t, "x_t": x_t, "grad_scale": grad_scale, "x_scale": x_scale}
    for name, tensor in tensors.items():
        checks.check_given(name, tensor)
        checks.check_same_device(name, tensor, "grad_t", grad_t)
    checks.check_same_device("offsets", offsets, "grad_t", grad_t)
    _check_codes("grad_t", grad_t)
    _check_codes("x_t", x_t)
    require(
        x_t.shape[1] == grad_t.shape[1],
        lambda: (
            f"x_t must have shape [K, {grad_t.shape[1]}], with the columns of grad_t, "
            f"got {list(x_t.shape)}"
        ),
    )
    if offsets is not None:
        checks.check_offsets(offsets)
    if block is not None and block != GROUP:
        fail(f"block must be None or [1, 128], got {block}")
    experts = [] if offsets is None else [offsets.shape[0]]
    _check_scales("grad_scale", grad_scale, grad_t, experts, block)
    _check_scales("x_scale", x_scale, x_t, experts, block)
    dtype = out_dtype or torch.bfloat16
    checks.check_dtype("out_dtype", dtype, FLOAT_TYPES)
    return grad_t.new_empty([*experts, grad_t.shape[0], x_t.shape[0]], dtype=dtype)


def _check_codes(name: str, codes: Tensor) -> None:
    if codes.dtype != torch.float8_e4m3fn or codes.dim() != 2:
        fail(
            f"{name} must be 2-D and float8_e4m3fn, got {codes.dtype} of shape {list(codes.shape)}"
        )
    checks.check_rows_and_columns(name, codes)


def _check_scales(
    name: str, scales: Tensor, codes: Tensor, experts: list[int], block: list[int] | None
) -> None:
    if scales.dtype != torch.float32:
        fail(f"{name} must be float32, got {scales.dtype}")
    if block is None and scales.dim() == 0:
        return
    shape = checks.grid_shape(codes.shape, block) if block else [*experts, codes.shape[0], 1]
    require(
        checks.same_shape(scales.shape, shape),
        lambda: (
            f"{name} must have shape {'' if block else '[] or '}{shape}, got {list(scales.shape)}"
        ),
    )
