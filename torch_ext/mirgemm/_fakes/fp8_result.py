"""The e4m3 values and scales that a fused operator returns."""

from torch import Tensor

from mirgemm._fakes import checks
from mirgemm._fakes.checks import SCALE_TYPES, fail, require
from mirgemm._fakes.quantize import fake_quantize


def fake_fp8_result(
    first_name: str,
    values: Tensor,
    scale: Tensor | None,
    block: list[int] | None,
    pow2: bool,
    amax_limit: float | None,
    prefix: str = "",
) -> tuple[Tensor, Tensor]:
    """Checks the options, whose names start with ``prefix``, and quantizes ``values``."""
    if block is not None and (len(block) != 2 or block[0] != 1 or block[1] <= 0):
        fail(f"{prefix}block must be [1, k] with k above 0, got {block}")
    checks.check_amax_limit(f"{prefix}amax_limit", amax_limit)
    if scale is not None:
        checks.check_same_device(f"{prefix}scale", scale, first_name, values)
        checks.check_dtype(f"{prefix}scale", scale.dtype, SCALE_TYPES)
        require(
            scale.numel() == 1,
            lambda: f"{prefix}scale must have one element, got shape {list(scale.shape)}",
        )
        if block is not None:
            fail(f"{prefix}block must be None with a given scale, got {block}")
        if pow2:
            fail(f"{prefix}pow2 must be False with a given scale, got True")
        if amax_limit is not None:
            fail(f"{prefix}amax_limit must be None with a given scale, got {amax_limit:g}")
    return fake_quantize(values, block, scale)
