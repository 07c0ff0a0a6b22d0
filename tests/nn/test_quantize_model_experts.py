"""Which modules of experts `quantize_model` swaps, and which it leaves."""

import pytest
import torch
from torch import nn

import mirgemm
from support import language_models
from support.data import E4M3
from support.experts import E, H, float_experts


def test_quantize_model_swaps_and_reports(device):
    model = language_models.qwen3_moe().to(device)
    expected = language_models.logits(model)
    report = mirgemm.quantize_model(model, "block", skip=["*attn*", "lm_head", "*.0.mlp.experts"])
    experts = model.model.layers[1].mlp.experts
    assert report.converted == {
        "model.layers.1.mlp.experts": "weight_scale=128x128, act_quant=group"
    }
    assert "in skip" in report.left["model.layers.0.mlp.experts"]
    assert (report.bytes_before, report.bytes_after) == (12 * 4 * 128**2, 12 * (128**2 + 4))
    assert (experts.state_dict()["down_proj"].dtype, experts.training) == (E4M3, False)
    assert 0 < language_models.distance(language_models.logits(model), expected) < 0.03
    assert mirgemm.quantize_model(model).left["model.layers.1.mlp.experts"] == "it is FP8 already"


class OwnExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.ones(2, 8, 4))
        self.down_proj = nn.Parameter(torch.ones(2, 4, 4))


def changed(**attributes):
    experts = float_experts()
    for name, value in attributes.items():
        setattr(experts, name, value)
    return nn.ModuleDict({"experts": experts})


def tied():
    model = changed()
    model.other = nn.ParameterList([model.experts.down_proj])
    return model


LEFT = {
    "has a gating function": lambda: changed(is_concatenated=False),  # which takes halves
    "its weights are not": lambda: changed(has_gate=False),
    "gating function of its own": lambda: changed(_apply_gate=lambda rows: rows),
    "normalizes": lambda: changed(has_post_expert_norm=True),
    "are not [E, 2I, H]": lambda: changed(gate_up_proj=nn.Parameter(torch.ones(E, 7, H))),
    "also holds act_fn.weight": lambda: changed(act_fn=nn.PReLU()),
    "OwnExperts has a forward of its own": lambda: nn.ModuleDict({"experts": OwnExperts()}),
    "down_proj is tied": tied,
    "torch.float64": lambda: changed().double(),
}


@pytest.mark.parametrize("reason", LEFT)
def test_other_kinds_of_experts_are_left(reason):
    model = LEFT[reason]()
    experts = model.experts
    assert reason in mirgemm.quantize_model(model).left["experts"]
    assert model.experts is experts
