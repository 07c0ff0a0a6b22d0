"""What the suites of whole models share: a bf16 model for each shape, and its converted copies."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import nn

import mirgemm
from benchmarks.operands import Weights

Convert: TypeAlias = Callable[[nn.Module], object]

CONVERSIONS: dict[str, Convert] = {
    "row": partial(mirgemm.quantize_model, recipe="row"),
    "block": partial(mirgemm.quantize_model, recipe="block"),
}

_HEAD_WIDTH = 128
_HEADS_PER_KV_HEAD = 4


class Models:
    """Keeps them for as long as the cases of their shape run. A shape is the MLP's first layer."""

    def __init__(self, build: Callable[[int, int], nn.Module]) -> None:
        self._build = build
        self._kept: WeakKeyDictionary[Weights, dict[Convert | None, nn.Module]]
        self._kept = WeakKeyDictionary()

    def get(self, weights: Weights, convert: Convert | None = None) -> nn.Module:
        if weights not in self._kept:
            with weights.source.device:
                self._kept[weights] = {None: self._build(*weights.source.shape).eval()}
        kept = self._kept[weights]
        if convert is not None and convert not in kept:
            model = copy.deepcopy(kept[None])
            convert(model)
            kept[convert] = model
        return kept[convert]


def llama_config(intermediate: int, hidden: int, **options: Any) -> Any:
    """The other sizes follow as in Llama-3.1-8B."""
    # Most suites do without transformers.
    from transformers import LlamaConfig

    kv_heads = max(hidden // (_HEAD_WIDTH * _HEADS_PER_KV_HEAD), 1)
    return LlamaConfig(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_attention_heads=kv_heads * _HEADS_PER_KV_HEAD,
        num_key_value_heads=kv_heads,
        head_dim=_HEAD_WIDTH,
        initializer_range=1.28 * hidden**-0.5,  # 0.02 at full size, and the same errors at any
        **options,
    )


@contextmanager
def inference() -> Iterator[None]:
    # Each contender and case compiles the same forward anew.
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=64):
        yield
