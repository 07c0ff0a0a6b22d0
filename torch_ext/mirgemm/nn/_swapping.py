"""Puts an FP8 layer in the place of a float one, and a float one back."""

import torch
from torch import nn

from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._float_experts import stacks_experts
from mirgemm.nn._float_layers import bias_of, weight_of
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._report import Swapped
from mirgemm.nn._scheme import Recipe


def swap_layer(model: nn.Module, name: str, recipe: Recipe) -> Swapped:
    old = model.get_submodule(name)
    new: Fp8Module
    if stacks_experts(old):
        new = Fp8Experts.from_experts(old, recipe)
    else:
        # The bias stays the same object, as an optimizer or another layer may hold it.
        new = Fp8Linear._from_floats(weight_of(old), bias_of(old), recipe)
    model.set_submodule(name, new.train(old.training))
    return Swapped.of(new, getattr(old, new._WEIGHTS[0]).dtype)


def swap_back(model: nn.Module, name: str, old: Fp8Linear, dtype: torch.dtype) -> None:
    """The ``nn.Linear`` has no values yet."""
    new = nn.Linear(old.in_features, old.out_features, False, "meta", dtype)
    new.to_empty(device=old.weight.device).bias = old.bias  # type: ignore[assignment]
    model.set_submodule(name, new.train(old.training))
