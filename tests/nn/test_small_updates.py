"""Writes that move a weight by less than the distance between two FP8 values."""

import copy

import pytest
import torch
from torch import nn

from mirgemm import Fp8Experts, Fp8Linear
from support.data import BF16, F32
from support.language_models import distance
from support.layers import FORMS, assert_same_state, float_weight, make_layer, share_kept, snapshot

WRITES = {
    "add": lambda weight, update: weight.add_(update),
    "copy": lambda weight, update: weight.data.copy_(weight + update),
    "assign": lambda weight, update: setattr(weight, "data", weight + update),
}


def small_update(values, size=0.005):
    return torch.randn_like(values) * values.std() * size


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("form", FORMS)
def test_a_small_update_is_kept_and_can_be_taken_back(form, write, device):
    layer = make_layer(form, 640, 300, device)
    before = float_weight(layer)
    update = small_update(before)
    WRITES[write](layer.weight, update)
    assert share_kept(float_weight(layer) - before, update) == pytest.approx(1, abs=0.05)
    noise = distance(float_weight(layer), before + update)
    assert noise < 0.04
    WRITES[write](layer.weight, -update)
    assert distance(float_weight(layer), before) < 0.7 * noise


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("size", [0.01, 0.03, 0.1, 1])
def test_an_update_of_any_size_is_kept(size, dtype, device):
    layer = Fp8Linear.from_linear(nn.Linear(640, 300, device=device, dtype=dtype))
    before = float_weight(layer)
    update = small_update(before, size)
    layer.weight.add_(update.to(dtype))
    assert share_kept(float_weight(layer) - before, update) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("recipe", ["row", "block", "tensor"])
def test_experts_keep_a_small_update(recipe, device):
    experts = Fp8Experts(3, 256, 192, device, recipe=recipe)
    for stack in experts.gate_up_proj, experts.down_proj:
        before = stack.clone()
        stack += (update := small_update(before))
        assert share_kept(stack - before, update) == pytest.approx(1, abs=0.05)


def test_a_scale_grows_for_a_weight_that_outgrows_it():
    layer = Fp8Linear(640, 300)
    values = float_weight(layer) + small_update(float_weight(layer))
    values[5, 7] = 1.5 * values.max()
    layer.weight.copy_(values)
    assert layer.weight[5, 7].item() == pytest.approx(values[5, 7].item())


def test_rounding_takes_no_random_numbers():
    layer = Fp8Linear(64, 64)
    twin, update, state = (
        copy.deepcopy(layer),
        small_update(float_weight(layer)),
        torch.get_rng_state(),
    )
    for each in layer, twin:
        each.weight.add_(update)
    assert_same_state(layer.state_dict(), twin.state_dict())
    assert torch.equal(torch.get_rng_state(), state)


def test_the_floats_that_a_weight_was_made_from_change_nothing():
    layer = Fp8Linear.from_linear(linear := nn.Linear(64, 64))
    before = snapshot(layer)
    layer.weight.copy_(linear.weight.detach())
    assert_same_state(layer.state_dict(), before)
