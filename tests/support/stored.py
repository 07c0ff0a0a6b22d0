"""The small models in `tests/data`, and how a release's results for them are recorded."""

import hashlib
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

DATA = Path(__file__).parents[1] / "data"
EXPECTED = "expected.pt"

HIDDEN = 16
WIDE = 136  # one whole block, and part of another
EXPERTS = 2


def mlp():
    layers = {"norm": nn.LayerNorm(HIDDEN), "up": nn.Linear(HIDDEN, WIDE), "act": nn.GELU()}
    return nn.Sequential(OrderedDict(**layers, down=nn.Linear(WIDE, HIDDEN, bias=False)))


class Routed(nn.Module):
    """A model whose router and output head are plain linear layers."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.experts = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(EXPERTS))
        self.lm_head = nn.Linear(HIDDEN, 24)

    def forward(self, x):
        results = torch.stack([expert(x) for expert in self.experts], -1)
        return self.lm_head((results * self.router(x).softmax(-1)[:, None]).sum(-1))


def digests(state):
    """Stands for a state dict's names, dtypes, shapes and bits, in far fewer bytes."""

    def digest(tensor):
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
        return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()[:16]}"

    return {name: digest(tensor) for name, tensor in state.items()}


@torch.no_grad()
def output_of(model, inputs):
    """A row for each sample."""
    output = model(*inputs)
    return getattr(output, "logits", output).flatten(1)
