"""Checked by mypy and never run: what users' type checkers see of layers and models."""

# mypy: disallow-any-expr

from collections.abc import Callable, Mapping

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
as_linear: nn.Linear = layer
assert_type(layer.to("cuda"), mirgemm.Fp8Linear)
assert_type(layer.in_features, int)
assert_type(layer.out_features, int)
assert_type(layer.weight, Tensor)
assert_type(layer.weight_scale, Tensor | None)
assert_type(layer.input_scale, Tensor | None)
assert_type(layer.bias, Tensor | None)

experts = mirgemm.Fp8Experts(4, 256, 64, "cpu", activation=nn.GELU(), recipe="block")
top_k_index, top_k_weights = torch.zeros(4, 2, dtype=torch.int64), torch.ones(4, 2)
assert_type(mirgemm.Fp8Experts(4, 256, 64)(x, top_k_index, top_k_weights), Tensor)
assert_type(mirgemm.Fp8Experts.from_experts(nn.Module(), "tensor"), mirgemm.Fp8Experts)
assert_type(experts.requantize_(x, x), mirgemm.Fp8Experts)
assert_type(experts.num_experts, int)
assert_type(experts.hidden_dim, int)
assert_type(experts.intermediate_dim, int)
assert_type(experts.act_fn, Callable[[Tensor], Tensor])
assert_type(experts.has_bias, bool)
assert_type(experts.gate_up_proj, Tensor)
assert_type(experts.gate_up_proj_scale, Tensor | None)
assert_type(experts.gate_up_proj_input_scale, Tensor | None)
assert_type(experts.up_proj, Tensor)
assert_type(experts.up_proj_scale, Tensor | None)
assert_type(experts.down_proj, Tensor)
assert_type(experts.down_proj_scale, Tensor | None)
assert_type(experts.down_proj_input_scale, Tensor | None)

model = nn.Sequential(nn.Linear(256, 8))
assert_type(mirgemm.quantize_model(model, "tensor", skip=["0"]), mirgemm.ConversionReport)

assert_type(mirgemm.enable_fp8_training(model, "block", skip="0"), mirgemm.ConversionReport)

report = mirgemm.quantize_model(model, skip="*.mlp.*", include="lm_head")
assert_type(report.converted, Mapping[str, str])
assert_type(report.left, Mapping[str, str])
assert_type(report.bytes_before, int)
assert_type(report.bytes_after, int)

plan: dict[str, ParallelStyle] = {
    "up": Fp8ColwiseParallel(output_layouts=Replicate()),
    "down": Fp8RowwiseParallel(use_local_output=False),
}
