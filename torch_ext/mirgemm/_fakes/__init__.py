"""Fake kernels, which stand in for the operators on the meta device and while tracing.

Each module mirrors its namesake in ``csrc/ops``: the same checks in the same order, with the same
messages. Sizes may be symbolic here, so conditions on them go to ``require``, not to ``if``.
"""

import functools
from collections.abc import Callable

import torch

from mirgemm._fakes.checks import fail
from mirgemm._fakes.dual_quantize import (
    fake_merged_swiglu_grad_quantize_dual,
    fake_quantize_dual,
    fake_swiglu_grad_quantize_dual,
    fake_swiglu_quantize_dual,
)
from mirgemm._fakes.experts import fake_combine, fake_fp8_experts
from mirgemm._fakes.fp8_mm import fake_fp8_grouped_mm, fake_fp8_mm
from mirgemm._fakes.fused_mm import fake_fp8_fused_mm, fake_fp8_fused_mm_quantize, fake_fp8_multi_mm
from mirgemm._fakes.fused_quantize import fake_gated_quantize, fake_norm_quantize
from mirgemm._fakes.quantize import fake_dequantize, fake_quantize
from mirgemm._fakes.tiled_mm import fake_tiled_mm
from mirgemm._fakes.wgrad import fake_fp8_wgrad
from mirgemm._library import ops
from mirgemm._torch_private import garbles_dtypes

_FAKES: dict[str, Callable[..., object]] = {
    "fp8_mm": fake_fp8_mm,
    "fp8_grouped_mm": fake_fp8_grouped_mm,
    "fp8_experts": fake_fp8_experts,
    "quantize": fake_quantize,
    "dequantize": fake_dequantize,
    "tiled_mm": fake_tiled_mm,
    "fp8_fused_mm": fake_fp8_fused_mm,
    "fp8_fused_mm_quantize": fake_fp8_fused_mm_quantize,
    "fp8_multi_mm": fake_fp8_multi_mm,
    "gated_quantize": fake_gated_quantize,
    "norm_quantize": fake_norm_quantize,
    "quantize_dual": fake_quantize_dual,
    "swiglu_quantize_dual": fake_swiglu_quantize_dual,
    "swiglu_grad_quantize_dual": fake_swiglu_grad_quantize_dual,
    "merged_swiglu_grad_quantize_dual": fake_merged_swiglu_grad_quantize_dual,
    "fp8_wgrad": fake_fp8_wgrad,
    "_combine": fake_combine,
}


def register() -> None:
    for name, fake in _FAKES.items():
        torch.library.register_fake(getattr(ops, name).default, _refusing_garbled_dtypes(fake))


def _refusing_garbled_dtypes(fake: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(fake)
    def checked(*args: object, **options: object) -> object:
        for name, value in options.items():
            if isinstance(value, torch.dtype) and garbles_dtypes():
                fail(
                    f"AOTInductor in PyTorch 2.11 would pass another {name} than {value}; "
                    f"leave {name} out, or use PyTorch 2.12 or later"
                )
        return fake(*args, **options)

    return checked
