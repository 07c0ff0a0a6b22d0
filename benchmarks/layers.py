"""Whole transformer layers, compiled: transformers' Llama with random weights and no KV cache.

A case's N×K is the MLP's up projection, from which the other sizes follow as in Llama-3.1-8B. Its M
is the length of one sequence. The weights are many times the L2, so one copy of them is enough.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

import mirgemm
from benchmarks.contender import Contender, Work
from benchmarks.operands import BF16, ROW, Operands, Weights, relative_error

_LAYERS = 4
_HEAD_WIDTH = 128
_HEADS_PER_KV_HEAD = 4

# Against the eager bf16 model. Each product's quantization errors pass through all later layers.
_BF16_BOUND = 0.04
_FP8_BOUND = 0.3

_llamas: WeakKeyDictionary[Weights, nn.Module] = WeakKeyDictionary()


def _llama(weights: Weights) -> nn.Module:
    """The bf16 model that all cases of a shape start from."""
    # Most suites do without transformers.
    from transformers import AutoModel, LlamaConfig

    if weights not in _llamas:
        intermediate, hidden = weights.source.shape
        kv_heads = max(hidden // (_HEAD_WIDTH * _HEADS_PER_KV_HEAD), 1)
        config = LlamaConfig(
            hidden_size=hidden,
            intermediate_size=intermediate,
            num_hidden_layers=_LAYERS,
            num_attention_heads=kv_heads * _HEADS_PER_KV_HEAD,
            num_key_value_heads=kv_heads,
            head_dim=_HEAD_WIDTH,
            vocab_size=8,  # the model is given embeddings
            use_cache=False,
        )
        with weights.source.device:
            _llamas[weights] = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    return _llamas[weights]


@contextmanager
def inference() -> Iterator[None]:
    # Each contender and case compiles the same forward anew.
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=64):
        yield


def _run(model: Callable[..., dict[str, Tensor]], x: Tensor) -> Tensor:
    return model(inputs_embeds=x)["last_hidden_state"]


def _contender(
    name: str, convert: Callable[[nn.Module], object] | None, *, is_peer: bool
) -> Contender:
    def prepare(operands: Operands) -> Work:
        model = original = _llama(operands.weights)
        if convert is not None:
            model = copy.deepcopy(original)
            convert(model)
        x = operands.x(BF16).values[None]

        @torch.no_grad()
        def error_of(y: Tensor) -> float:
            return relative_error(y, _run(original, x).double())

        call = partial(_run, torch.compile(model, fullgraph=True, dynamic=False), x)
        return Work([call], error_of, _FP8_BOUND if convert else _BF16_BOUND, context=inference)

    return Contender(name, prepare, is_peer)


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


FLOAT = _contender("bf16", None, is_peer=True)
RECIPES = (
    _contender("row", partial(mirgemm.quantize_model, recipe="row"), is_peer=False),
    _contender("block", partial(mirgemm.quantize_model, recipe="block"), is_peer=False),
)
STOCK = _contender("stock", _to_stock, is_peer=True)
