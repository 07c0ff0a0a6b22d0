"""Checked by mypy and never run: what users' type checkers see of checkpoints."""

# mypy: disallow-any-expr

from pathlib import Path
from typing import Literal, TypedDict

import torch
from transformers import PreTrainedModel
from typing_extensions import assert_type

import mirgemm

model = torch.nn.Sequential(torch.nn.Linear(4, 4))

assert_type(mirgemm.load_checkpoint(model, "folder"), mirgemm.ConversionReport)
assert_type(mirgemm.load_checkpoint(model, Path("folder"), device=0), mirgemm.ConversionReport)
assert_type(mirgemm.save_checkpoint(model, Path("model.safetensors")), None)

assert_type(mirgemm.from_pretrained("some/model", revision="main"), PreTrainedModel)
assert_type(mirgemm.from_pretrained("some/model", recipe="row", include=["*"]), PreTrainedModel)
assert_type(
    mirgemm.from_pretrained(
        Path("folder"), device="cuda", recipe="block", skip=["lm_head"], dtype=torch.bfloat16
    ),
    PreTrainedModel,
)
assert_type(mirgemm.from_pretrained("some/model", device_map="auto", dtype="auto"), PreTrainedModel)
assert_type(
    mirgemm.from_pretrained("some/model", device_map={"a": 0, "b": "disk"}), PreTrainedModel
)

config = mirgemm.MirgemmConfig("block", skip="*.mlp.*", include=["lm_head"])
assert_type(config.recipe, Literal["row", "block", "tensor", "weight_only"])
assert_type(config.skip, list[str])
assert_type(config.include, list[str])
assert_type(config.quant_method, str)
assert_type(config.to_dict(), dict[str, object])


class Keywords(TypedDict):
    w_block: tuple[int, int] | None
    act_quant: Literal["none", "token", "group", "tensor", "static"]
    x_block: tuple[int, int] | None
    act_pow2: bool
    act_amax_limit: float | None


assert_type(mirgemm.read_weight_formats("some/model"), dict[str, mirgemm.WeightFormat | None])
assert_type(mirgemm.WeightFormat.from_recipe("block"), mirgemm.WeightFormat)
format = mirgemm.WeightFormat.from_recipe()
assert_type(format.dtype, torch.dtype)
assert_type(format.recipe, Literal["row", "block", "tensor", "weight_only"] | None)
assert_type(format.scale_form, Literal["none", "tensor", "row", "block"])
assert_type(format.block, tuple[int, int] | None)
assert_type(format.weight_name, str)
assert_type(format.scale_name, str | None)
assert_type(format.input_scale_name, str | None)
assert_type(format.unused_names, tuple[str, ...])
assert_type(format.quantize(torch.ones(4, 4)), tuple[torch.Tensor, torch.Tensor])
assert_type(format.expand_scale(None, (4, 4), shard_k=2), torch.Tensor)
w_scale, keywords = format.compact_scale(torch.ones(4, 1))
assert_type(format.compact_scale(torch.ones(4, 1)), tuple[torch.Tensor | None, Keywords])
assert_type(mirgemm.fp8_mm(torch.ones(4), torch.ones(4), None, w_scale, **keywords), torch.Tensor)
