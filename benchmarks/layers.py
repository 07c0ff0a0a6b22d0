"""Whole transformer layers: transformers' Llama with random weights and no KV cache.

A case's N×K is the MLP's up projection, and its M the length of one sequence. Attention would hide
the rest, so a sum stands in for it. The weights are many times the L2, so one copy is enough.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.contender import Contender, Work
from benchmarks.models import CONVERSIONS, Convert, Models, inference, llama_config
from benchmarks.operands import BF16, ROW, Operands, relative_error

_LAYERS = 4

# Against the eager bf16 model. Each product's quantization errors pass through all later layers.
_BF16_BOUND = 0.04
_FP8_BOUND = 0.3


def _stand_in(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """Reads and writes what attention does. Each is ``[batch, heads, tokens, width]``."""
    y = q + (k + v).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    return y.transpose(1, 2), None


def _llama(intermediate: int, hidden: int) -> nn.Module:
    from transformers import AttentionInterface, AutoModel

    AttentionInterface.register("stand_in", _stand_in)
    # The model is given embeddings, so it needs no vocabulary.
    config = llama_config(
        intermediate, hidden, num_hidden_layers=_LAYERS, vocab_size=8, use_cache=False
    )
    model: nn.Module = AutoModel.from_config(
        config, dtype=torch.bfloat16, attn_implementation="stand_in"
    )
    return model


_llamas = Models(_llama)


def _run(model: Callable[..., dict[str, Tensor]], x: Tensor) -> Tensor:
    return model(inputs_embeds=x)["last_hidden_state"]


def _contender(name: str, convert: Convert | None = None, *, compiled: bool = True) -> Contender:
    def prepare(operands: Operands) -> Work:
        model: Callable[..., Any] = _llamas.get(operands.weights, convert)
        if compiled:
            model = torch.compile(model, fullgraph=True, dynamic=False)
        x = operands.x(BF16).values[None]

        @torch.no_grad()
        def error_of(y: Tensor) -> float:
            return relative_error(y, _run(_llamas.get(operands.weights), x).double())

        bound = _FP8_BOUND if convert else _BF16_BOUND
        return Work([partial(_run, model, x)], error_of, bound, context=inference)

    return Contender(name, prepare, is_peer=name not in CONVERSIONS)


class _StockLinear(nn.Module):
    """The "row" recipe in PyTorch alone."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        stored = ROW.store(weight.detach())
        assert stored.scale is not None
        self.weight, self.scale = nn.Buffer(stored.values), nn.Buffer(stored.scale)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).float()
        scale = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        q = (rows / scale).to(torch.float8_e4m3fn)
        y = torch._scaled_mm(q, self.weight.T, scale, self.scale.T, out_dtype=x.dtype)
        return y.view(*x.shape[:-1], -1)


def _to_stock(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, _StockLinear(module.weight))


FLOAT = _contender("bf16")
RECIPES = tuple(_contender(*each) for each in CONVERSIONS.items())
STOCK = _contender("stock", _to_stock)

EAGER_FLOAT = _contender("bf16", compiled=False)
EAGER_RECIPES = tuple(_contender(*each, compiled=False) for each in CONVERSIONS.items())
