"""Fake kernels, which stand in for the operators on the meta device and while tracing.

Each module mirrors its namesake in ``csrc/ops``: the same checks in the same order, with the same
messages. Sizes may be symbolic here, so conditions on them go to ``require``, not to ``if``.
"""

import torch

from mirgemm._fakes.experts import fake_fp8_experts
from mirgemm._fakes.fp8_mm import fake_fp8_grouped_mm, fake_fp8_mm
from mirgemm._fakes.fused_mm import fake_fp8_fused_mm, fake_fp8_fused_mm_quantize, fake_fp8_multi_mm
from mirgemm._fakes.fused_quantize import fake_gated_quantize, fake_norm_quantize
from mirgemm._fakes.quantize import fake_dequantize, fake_quantize
from mirgemm._fakes.tiled_mm import fake_tiled_mm
from mirgemm._library import ops


def register() -> None:
    torch.library.register_fake(ops.fp8_mm.default, fake_fp8_mm)
    torch.library.register_fake(ops.fp8_grouped_mm.default, fake_fp8_grouped_mm)
    torch.library.register_fake(ops.fp8_experts.default, fake_fp8_experts)
    torch.library.register_fake(ops.quantize.default, fake_quantize)
    torch.library.register_fake(ops.dequantize.default, fake_dequantize)
    torch.library.register_fake(ops.tiled_mm.default, fake_tiled_mm)
    torch.library.register_fake(ops.fp8_fused_mm.default, fake_fp8_fused_mm)
    torch.library.register_fake(ops.fp8_fused_mm_quantize.default, fake_fp8_fused_mm_quantize)
    torch.library.register_fake(ops.fp8_multi_mm.default, fake_fp8_multi_mm)
    torch.library.register_fake(ops.gated_quantize.default, fake_gated_quantize)
    torch.library.register_fake(ops.norm_quantize.default, fake_norm_quantize)
