"""A whole block of experts, as transformers holds it, with random weights and random routing.

A case's N×K is one expert's gate, and its M is the number of tokens. The weights are many times the
L2. Where one call reads only a few experts, calls rotate through routings that share none.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mirgemm
from benchmarks.contender import Contender, Work
from benchmarks.draws import Layer
from benchmarks.models import CONVERSIONS, Models, inference
from benchmarks.operands import BF16, Operands, relative_error
from mirgemm.nn._routing import Routing
from mirgemm.nn._scheme import Recipe
from mirgemm.nn._stack import Stack


class Model(NamedTuple):
    intermediate: int
    hidden: int
    experts: int
    top_k: int

    def layer(self, tokens: int) -> Layer:
        return Layer(tokens, self.intermediate, self.hidden)


QWEN3_30B = Model(768, 2048, experts=128, top_k=8)
DEEPSEEK_V3 = Model(2048, 7168, experts=32, top_k=8)  # one rank of eight, with all choices its own
MIXTRAL_8X7B = Model(14336, 4096, experts=8, top_k=2)

_MODELS = {model[:2]: model for model in (QWEN3_30B, DEEPSEEK_V3, MIXTRAL_8X7B)}

# Against float32. Rounding the operands of two products to FP8 costs about 0.07.
_BF16_BOUND = 0.01
_FP8_BOUND = 0.12


class _Routing(NamedTuple):
    top_k_index: Tensor
    top_k_weights: Tensor


class _Case:
    """The inputs that all contenders get, and the results that they should give."""

    def __init__(self, operands: Operands) -> None:
        self.block, self.x = (
            _blocks.get(operands.weights).get_submodule("0"),
            operands.x(BF16).values,
        )
        tokens = len(self.x)
        _, _, experts, top_k = model_of(*operands.weights.source.shape)
        with operands.device:
            if count := experts // (tokens * top_k):
                choices = torch.randperm(experts)[: count * tokens * top_k]
            else:
                choices = torch.rand(tokens, experts).topk(top_k).indices
            self.routings = [
                _Routing(index.clone(), torch.randn(index.shape).softmax(-1).bfloat16())
                for index in choices.view(-1, tokens, top_k)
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


def model_of(intermediate: int, hidden: int) -> Model:
    """Any other shape is routed as Qwen3's."""
    return _MODELS.get((intermediate, hidden), QWEN3_30B)


def float_block(intermediate: int, hidden: int) -> nn.Module:
    """In a container, so that it can be converted in place."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=intermediate,
        num_experts=model_of(intermediate, hidden).experts,
    )
    config._experts_implementation = "grouped_mm"
    device = torch.get_default_device()
    with torch.device("meta"):
        block = Qwen3MoeExperts(config).bfloat16().requires_grad_(False)
    for stack in block.to_empty(device=device).parameters():
        stack.normal_(std=stack.shape[-1] ** -0.5)
    return nn.Sequential(block)


_blocks = Models(float_block)
_cases: WeakKeyDictionary[Operands, _Case] = WeakKeyDictionary()


def _case_and_block(operands: Operands, recipe: Recipe | None) -> tuple[_Case, Any]:
    if operands not in _cases:
        _cases[operands] = _Case(operands)
    convert = CONVERSIONS[recipe] if recipe else None
    return _cases[operands], _blocks.get(operands.weights, convert).get_submodule("0")


def _contender(recipe: Recipe | None, *, compiled: bool = False) -> Contender:
    def prepare(operands: Operands) -> Work:
        case, block = _case_and_block(operands, recipe)
        if compiled:
            block = torch.compile(block, fullgraph=True, dynamic=False)
        calls = [partial(block, case.x, *routing) for routing in case.routings]
        return Work(calls, case.error_of, _FP8_BOUND if recipe else _BF16_BOUND, context=inference)

    name = recipe or "bf16"
    return Contender(f"{name}_compiled" if compiled else name, prepare, is_peer=recipe is None)


class _BareProducts:
    """The two grouped products alone, for one routing, on rows that are sorted and FP8 already."""

    def __init__(self, block: mirgemm.Fp8Experts, x: Tensor, routing: _Routing) -> None:
        self._weights = routing.top_k_weights
        self._sorting = Routing.of(routing.top_k_index, block.num_experts)
        self._first = self._product(block._stack("gate_up_proj"), self._sorting.spread(x))
        self._gate_up = self._first()
        gate, up = self._gate_up.chunk(2, -1)
        self._second = self._product(block._stack("down_proj"), F.silu(gate) * up)

    def __call__(self) -> tuple[Tensor, Tensor]:
        return self._first(), self._second()

    def finish(self, gate_up: Tensor, rows: Tensor) -> Tensor | None:
        """The block's result, if these came from this routing."""
        if not torch.equal(gate_up, self._gate_up):
            return None
        return torch.bmm(self._weights[:, None], self._sorting.collect(rows)).squeeze(1)

    def _product(self, stack: Stack, rows: Tensor) -> Callable[[], Tensor]:
        w_block = stack.scheme.w_block
        x_block = w_block and (1, w_block[1])
        q, scale = mirgemm.quantize(rows, x_block)
        tensors = q, stack.weight, self._sorting.offsets, scale, stack.scale
        return partial(mirgemm.fp8_grouped_mm, *tensors, x_block=x_block, w_block=w_block)


def _bare_contender(recipe: Recipe) -> Contender:
    def prepare(operands: Operands) -> Work:
        case, block = _case_and_block(operands, recipe)
        calls = [_BareProducts(block, case.x, routing) for routing in case.routings]

        def error_of(results: tuple[Tensor, Tensor]) -> float:
            found = (y for call in calls if (y := call.finish(*results)) is not None)
            return min(map(case.error_of, found), default=math.inf)

        return Work(calls, error_of, _FP8_BOUND)

    return Contender(f"{recipe}_products", prepare)


FLOAT = _contender(None)
RECIPES = (_contender("row"), _contender("block"))
PRODUCTS = (_bare_contender("row"), _bare_contender("block"))
COMPILED = tuple(_contender(recipe, compiled=True) for recipe in ("row", "block", None))
