"""Puts an FP8 layer in the place of a float one, and a float one back."""

import copy

import torch
from torch import nn

from mirgemm._torch_private import PARAMETERS
from mirgemm.nn._accelerate import successor
from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._float_experts import bias_names_of, stacks_experts
from mirgemm.nn._float_layers import bias_of, is_transposed, linear_class, weight_of
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._peft import note_transposition
from mirgemm.nn._report import Swapped
from mirgemm.nn._scheme import Recipe


def swap_layer(model: nn.Module, name: str, recipe: Recipe) -> Swapped:
    old = model.get_submodule(name)

    # A bias stays the same object, as an optimizer or another layer may hold it.
    def build() -> Fp8Module:
        if stacks_experts(old):
            new = Fp8Experts.from_experts(old, recipe)
            for bias in bias_names_of(old):
                setattr(new, bias, getattr(old, bias))
            return new
        return Fp8Linear._from_floats(weight_of(old), bias_of(old), recipe)

    new = successor(old, build)
    model.set_submodule(name, new.train(old.training))
    if linear_class(old) and is_transposed(old):
        note_transposition(model, name)
    return Swapped.of(new, getattr(old, new._WEIGHTS[0]).dtype)


def swap_back(model: nn.Module, name: str, old: Fp8Linear, dtype: torch.dtype) -> None:
    """The ``nn.Linear`` has no values yet."""

    def build() -> nn.Linear:
        new = nn.Linear(old.in_features, old.out_features, False, "meta", dtype)
        new.to_empty(device=old.weight.device).bias = old.bias  # type: ignore[assignment]
        return new

    model.set_submodule(name, successor(old, build).train(old.training))


def hollow_copy(
    experts: nn.Module, device: torch.device, dtype: torch.dtype | None = None
) -> nn.Module:
    """A float module of experts whose parameters have no values. It shares all else."""
    hollow = copy.copy(experts)
    vars(hollow)[PARAMETERS] = {
        name: nn.Parameter(torch.empty_like(p, device=device, dtype=dtype), p.requires_grad)
        for name, p in experts.named_parameters(recurse=False)
    }
    return hollow
