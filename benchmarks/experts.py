"""A whole block of experts: transformers' Qwen3-MoE, with random weights and random routing.

A case's N×K is one expert's gate, and its M is the number of tokens. The weights are many times the
L2. Where one call reads only a few experts, calls rotate through routings that share none.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mirgemm
from benchmarks.contender import Contender, Work
from benchmarks.models import inference
from benchmarks.operands import BF16, Operands, Weights, relative_error
from mirgemm.nn._scheme import Recipe

_EXPERTS = 128
_TOP_K = 8

# Against float32. Rounding the operands of two products to FP8 costs about 0.07.
_BF16_BOUND = 0.01
_FP8_BOUND = 0.12


class _Routing(NamedTuple):
    top_k_index: Tensor
    top_k_weights: Tensor


class _Case:
    """The inputs that all contenders get, and the results that they should give."""

    def __init__(self, operands: Operands) -> None:
        self.block, self.x = _block(operands.weights), operands.x(BF16).values
        tokens = len(self.x)
        with operands.device:
            if count := _EXPERTS // (tokens * _TOP_K):
                choices = torch.randperm(_EXPERTS)[: count * tokens * _TOP_K]
            else:
                choices = torch.rand(tokens, _EXPERTS).topk(_TOP_K).indices
            self.routings = [
                _Routing(index.clone(), torch.randn(index.shape).softmax(-1).bfloat16())
                for index in choices.view(-1, tokens, _TOP_K)
            ]

    def error_of(self, y: Tensor) -> float:
        """It may be the result for any of the routings."""
        return min(relative_error(y, expected) for expected in self._expected)

    @cached_property
    def _expected(self) -> list[Tensor]:
        return [self._one_by_one(routing).double() for routing in self.routings]

    def _one_by_one(self, routing: _Routing) -> Tensor:
        gate_up, down = (self.block.get_parameter(name) for name in ("gate_up_proj", "down_proj"))
        y = torch.zeros_like(self.x, dtype=torch.float32)
        for expert in routing.top_k_index.unique().tolist():
            tokens, choices = torch.where(routing.top_k_index == expert)
            gate, up = F.linear(self.x[tokens].float(), gate_up[expert].float()).chunk(2, -1)
            rows = F.linear(F.silu(gate) * up, down[expert].float())
            y[tokens] += rows * routing.top_k_weights[tokens, choices, None]
        return y


_blocks: WeakKeyDictionary[Weights, nn.Module] = WeakKeyDictionary()
_cases: WeakKeyDictionary[Operands, _Case] = WeakKeyDictionary()


def _block(weights: Weights) -> nn.Module:
    """The bf16 block that all cases of a shape start from."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    if weights not in _blocks:
        intermediate, hidden = weights.source.shape
        config = Qwen3MoeConfig(
            hidden_size=hidden, moe_intermediate_size=intermediate, num_experts=_EXPERTS
        )
        config._experts_implementation = "grouped_mm"
        with torch.device("meta"):
            block = Qwen3MoeExperts(config).bfloat16().requires_grad_(False)
        for stack in block.to_empty(device=weights.source.device).parameters():
            stack.normal_(std=stack.shape[-1] ** -0.5)
        _blocks[weights] = block
    return _blocks[weights]


def _contender(recipe: Recipe | None, *, compiled: bool = False) -> Contender:
    def prepare(operands: Operands) -> Work:
        if operands not in _cases:
            _cases[operands] = _Case(operands)
        case = _cases[operands]
        block: Callable[..., Tensor] = case.block
        if recipe is not None:
            block = mirgemm.Fp8Experts.from_experts(case.block, recipe)
        if compiled:
            block = torch.compile(block, fullgraph=True, dynamic=False)
        calls = [partial(block, case.x, *routing) for routing in case.routings]
        return Work(calls, case.error_of, _FP8_BOUND if recipe else _BF16_BOUND, context=inference)

    name = recipe or "bf16"
    return Contender(f"{name}_compiled" if compiled else name, prepare, is_peer=recipe is None)


FLOAT = _contender(None)
RECIPES = (_contender("row"), _contender("block"))
COMPILED = tuple(_contender(recipe, compiled=True) for recipe in ("row", "block", None))
