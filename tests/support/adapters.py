"""PEFT's adapters with random values. A test file that imports this is skipped without PEFT."""

import pytest
import torch

from support.language_models import tokens

peft = pytest.importorskip("peft")


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)


@torch.no_grad()
def randomized(model):
    """A new adapter changes nothing."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            noise = torch.randn(parameter.shape) * (0.05 if parameter.dim() > 1 else 0.3)
            parameter += noise.to(parameter)
    return model


def adapted(model, config):
    """The same shapes get the same adapter."""
    torch.manual_seed(1)
    return randomized(peft.get_peft_model(model, config))


def loss_of(model):
    ids = tokens(next(model.parameters()).device)
    return model(ids, labels=ids, use_cache=False).loss


def gradients(model):
    model.zero_grad()
    loss_of(model).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
