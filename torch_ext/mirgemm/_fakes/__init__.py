"""Fake kernels, which stand in for the operators on the meta device and while tracing.

Each module mirrors its namesake in ``csrc/ops``: the same checks in the same order, with the same
messages. Sizes may be symbolic here, so conditions on them go to ``require``, not to ``if``.
"""

import torch

from mirgemm._fakes.fp8_mm import fake_fp8_grouped_mm, fake_fp8_mm
from mirgemm._fakes.quantize import fake_dequantize, fake_quantize, fake_quantize_gated
from mirgemm._fakes.tiled_mm import fake_tiled_mm
from mirgemm._library import ops


def register() -> None:
    torch.library.register_fake(ops.fp8_mm.default, fake_fp8_mm)
    torch.library.register_fake(ops.fp8_grouped_mm.default, fake_fp8_grouped_mm)
    torch.library.register_fake(ops.quantize.default, fake_quantize)
    torch.library.register_fake(ops._quantize_gated.default, fake_quantize_gated)
    torch.library.register_fake(ops.dequantize.default, fake_dequantize)
    torch.library.register_fake(ops.tiled_mm.default, fake_tiled_mm)
