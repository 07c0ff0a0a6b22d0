"""Checked by mypy and never run: what users' type checkers see of checkpoints."""

# mypy: disallow-any-expr

from pathlib import Path
from typing import Literal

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
