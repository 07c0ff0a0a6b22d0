"""Checked by mypy and never run: what users' type checkers see of layers and models."""

# mypy: disallow-any-expr

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ParallelStyle
from typing_extensions import assert_type

import mirgemm
from mirgemm.parallel import Fp8ColwiseParallel, Fp8RowwiseParallel

x = torch.randn(4, 256)

assert_type(mirgemm.Fp8Linear(256, 8)(x), Tensor)
assert_type(mirgemm.Fp8Linear.from_linear(nn.Linear(256, 8), "weight_only"), mirgemm.Fp8Linear)

layer = mirgemm.Fp8Linear(256, 8, False, "cpu", torch.bfloat16, recipe="block")
assert_type(layer.requantize_(torch.randn(8, 256)), mirgemm.Fp8Linear)
assert_type(layer.to("cuda"), mirgemm.Fp8Linear)
assert_type(layer.in_features, int)
assert_type(layer.out_features, int)
assert_type(layer.weight, Tensor)
assert_type(layer.weight_scale, Tensor | None)
assert_type(layer.input_scale, Tensor | None)
assert_type(layer.bias, Tensor | None)

model = nn.Sequential(nn.Linear(256, 8))
assert_type(mirgemm.quantize_model(model, "tensor", skip=["0"]), mirgemm.ConversionReport)

report = mirgemm.quantize_model(model, skip="lm_head")
assert_type(report.converted, Mapping[str, str])
assert_type(report.left, Mapping[str, str])
assert_type(report.bytes_before, int)
assert_type(report.bytes_after, int)

plan: dict[str, ParallelStyle] = {
    "up": Fp8ColwiseParallel(output_layouts=Replicate()),
    "down": Fp8RowwiseParallel(use_local_output=False),
}
