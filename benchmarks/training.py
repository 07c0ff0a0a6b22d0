"""A compiled forward and backward pass, with random bf16 weights and no optimizer.

A case's N×K is the MLP's up projection, or one expert's gate, and its M is the number of tokens.
"""

import importlib.util
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mirgemm
from benchmarks import experts
from benchmarks.contender import Contender, Work
from benchmarks.models import CONVERSIONS, Convert, Models
from benchmarks.operands import BF16, Operands, relative_error

_LAYERS = 2
_SEQUENCE = 2048  # tokens, at most
_HEAD_WIDTH = 128
_HEADS_PER_KV_HEAD = 4

# For the worst of the output and all gradients, against the eager bf16 model. A first layer's
# gradients carry the quantization errors of all other products.
_BF16_BOUND = 0.04
_FP8_BOUND = 0.3


class _Layer(nn.Module):
    """Llama's, without the rotary embedding."""

    def __init__(self, intermediate: int, hidden: int) -> None:
        super().__init__()
        kv_width = max(hidden // (_HEAD_WIDTH * _HEADS_PER_KV_HEAD), 1) * _HEAD_WIDTH
        width, linear = kv_width * _HEADS_PER_KV_HEAD, partial(nn.Linear, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5)
        self.q_proj, self.o_proj = linear(hidden, width), linear(width, hidden)
        self.k_proj, self.v_proj = linear(hidden, kv_width), linear(hidden, kv_width)
        self.gate_proj, self.up_proj = linear(hidden, intermediate), linear(hidden, intermediate)
        self.down_proj = linear(intermediate, hidden)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x.add(self.o_proj(attended.transpose(1, 2).flatten(2)))
        normed = self.mlp_norm(x)
        return x.add(self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed)))


def _llama(intermediate: int, hidden: int) -> nn.Module:
    return nn.Sequential(*(_Layer(intermediate, hidden) for _ in range(_LAYERS))).bfloat16()


def _sequences(operands: Operands) -> list[Tensor]:
    x = operands.x(BF16).values
    return [x.view(math.gcd(len(x), math.ceil(len(x) / _SEQUENCE)), -1, x.shape[1])]


def _routed_tokens(operands: Operands) -> list[Tensor]:
    x, model = operands.x(BF16).values, experts.model_of(*operands.weights.source.shape)
    logits, index = torch.randn(len(x), model.experts, device=x.device).topk(model.top_k)
    return [x, index, logits.softmax(-1).bfloat16()]


class _Subject(NamedTuple):
    models: Models
    draw_inputs: Callable[[Operands], list[Tensor]]  # the first has the shape of the output
    submodule: str = ""  # that is called


_LLAMA = _Subject(Models(_llama), _sequences)
_FROZEN = _Subject(Models(lambda *shape: _llama(*shape).requires_grad_(False)), _sequences)
_EXPERTS = _Subject(
    Models(lambda *shape: experts.float_block(*shape).requires_grad_()), _routed_tokens, "0"
)


class _Case:
    """The inputs that all contenders get, and the results that they should give."""

    def __init__(self, subject: _Subject, operands: Operands) -> None:
        self._float_model = subject.models.get(operands.weights).get_submodule(subject.submodule)
        self._inputs = subject.draw_inputs(operands)
        self._grad = torch.randn_like(self._inputs[0])

    def step(self, model: nn.Module) -> list[Tensor]:
        """The output, and then the gradients of the inputs and of the parameters."""
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in self._inputs]
        y = model(*inputs)
        leaves = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
        return [y.detach(), *torch.autograd.grad(y, leaves, self._grad)]

    def error_of(self, results: list[Tensor]) -> float:
        errors = [
            relative_error(a, b.float()) for a, b in zip(results, self._expected, strict=True)
        ]
        return math.nan if any(map(math.isnan, errors)) else max(errors)

    @cached_property
    def _expected(self) -> list[Tensor]:
        return self.step(self._float_model)


_cases: WeakKeyDictionary[Operands, _Case] = WeakKeyDictionary()


@contextmanager
def _compiling() -> Iterator[None]:
    # Each contender and case compiles the same forward anew.
    with torch._dynamo.config.patch(recompile_limit=64):
        yield


def _contender(
    subject: _Subject, name: str, convert: Convert | None = None, *, is_peer: bool = False
) -> Contender:
    def prepare(operands: Operands) -> Work:
        if operands not in _cases:
            _cases[operands] = _Case(subject, operands)
        case = _cases[operands]
        block = subject.models.get(operands.weights, convert).get_submodule(subject.submodule)
        model: Any = torch.compile(block, fullgraph=True, dynamic=False)
        gradients: list[Tensor] = []

        def step() -> Tensor:
            """What is returned has to be contiguous, so the last call's gradients wait here."""
            y, *gradients[:] = case.step(model)
            return y

        def error_of(y: Tensor) -> float:
            return case.error_of([y, *gradients])

        return Work([step], error_of, _FP8_BOUND if convert else _BF16_BOUND, context=_compiling)

    return Contender(name, prepare, is_peer=is_peer or convert is None)


def _in_fp8(model: nn.Module, recipe: Any) -> None:
    """Looks the function up late, as ``compare`` imports this beside builds that lack it."""
    mirgemm.enable_fp8_training(model, recipe)


def _training(subject: _Subject, *recipes: Any) -> tuple[Contender, ...]:
    return tuple(_contender(subject, recipe, partial(_in_fp8, recipe=recipe)) for recipe in recipes)


def _to_torchao(model: nn.Module, recipe: str) -> None:
    float8 = importlib.import_module("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(model, config=config)


def _with_fp8_gradient(model: nn.Module, recipe: Any) -> None:
    mirgemm.quantize_model(model, recipe)
    mirgemm.enable_fp8_training(model, recipe)


FLOAT = _contender(_LLAMA, "bf16")
RECIPES = _training(_LLAMA, "tensor", "row", "block")
TORCHAO = tuple(
    _contender(_LLAMA, f"torchao_{name}", partial(_to_torchao, recipe=f"{name}wise"), is_peer=True)
    for name in ("tensor", "row")
    if importlib.util.find_spec("torchao")
)

EXPERTS_FLOAT = _contender(_EXPERTS, "bf16")
EXPERTS_RECIPES = _training(_EXPERTS, "row", "block")

FROZEN_FLOAT = _contender(_FROZEN, "bf16")
FROZEN_RECIPES = (
    *(_contender(_FROZEN, *each) for each in CONVERSIONS.items()),
    *(
        _contender(_FROZEN, f"{recipe}_fp8_grad", partial(_with_fp8_gradient, recipe=recipe))
        for recipe in CONVERSIONS
    ),
)
