"""An expert block's forward pass, on tensors that are passed in.

``fp8_experts`` does it all in one call, but has no gradients and knows only some activations. Other
calls are composed of PyTorch's operators and two grouped products.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mirgemm._experts_op import fp8_experts
from mirgemm._facades import Facade
from mirgemm._fakes.checks import FLOAT_TYPES, check_dtype, check_same_device, fail
from mirgemm._torch_private import assert_async, is_transforming
from mirgemm.nn._functional import needs_grad
from mirgemm.nn._gate import Gate, name_of
from mirgemm.nn._routing import Routing
from mirgemm.nn._stack import Stack


class Mixture(NamedTuple):
    """How a block computes, whatever its weights."""

    activation: Callable[[Tensor], Tensor]
    gate: Gate = Gate()
    weights_on_input: bool = False

    def of_fp8(
        self, x: Tensor, index: Tensor, weights: Tensor, gate_up: Stack, down: Stack
    ) -> Tensor:
        name, gate, scheme = name_of(self.activation), self.gate, down.scheme
        if name is None or _may_differentiate(x, weights, gate_up.bias, down.bias):
            count = down.weight.shape[0]
            return self.composed(x, index, weights, gate_up.times, down.times, count).to(x.dtype)
        return fp8_experts(
            x,
            index,
            weights,
            gate_up.weight,
            down.weight,
            gate_up.scale,
            down.scale,
            gate_up.bias,
            down.bias,
            gate_up.input_scale,
            down.input_scale,
            gate_up_block=gate_up.scheme.w_block,
            down_block=scheme.w_block,
            x_block=scheme.x_block,
            act_quant=scheme.act_quant,
            act_pow2=scheme.act_pow2,
            act_amax_limit=scheme.act_amax_limit,
            activation=name,
            gate=gate.layout,
            limit=gate.limit,
            alpha=gate.alpha,
            up_offset=gate.up_offset,
            weights_on_input=self.weights_on_input,
        )

    def composed(
        self,
        x: Tensor,
        index: Tensor,
        weights: Tensor,
        gate_up: Callable[[Tensor, Tensor], Tensor],
        down: Callable[[Tensor, Tensor], Tensor],
        num_experts: int,
    ) -> Tensor:
        """For any two products that take sorted float rows and their offsets."""
        routing = Routing.of(index, num_experts)
        rows = routing.spread(x)
        if self.weights_on_input:
            rows = (rows * routing.sort(weights)[:, None]).to(x.dtype)
        hidden = self.gate.apply(gate_up(rows, routing.offsets), self.activation)
        rows = routing.collect(down(hidden, routing.offsets))
        return rows.sum(1) if self.weights_on_input else _weighted_sum(rows, weights)


def _may_differentiate(*inputs: Tensor | None) -> bool:
    """Under ``vmap``, a tensor does not show that an outer transform wants its gradient."""
    return needs_grad(*inputs) or (not torch.compiler.is_compiling() and is_transforming())


def _weighted_sum(rows: Tensor, top_k_weights: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # this fuses with the gather, which bmm would not
        return (rows.float() * top_k_weights[..., None]).sum(1)
    return torch.bmm(top_k_weights.to(rows.dtype)[:, None], rows).squeeze(1)


def float_experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    activation: Callable[[Tensor], Tensor],
    down: Tensor,
) -> Tensor:
    """A plain block, for float stacks that may need gradients. It waits for the GPU."""
    # An FP8 weight is dequantized whole for each read, so it is read once.
    gate_up, down = (stack.to(x.dtype, copy=isinstance(stack, Facade)) for stack in (gate_up, down))
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, choices = torch.where(index == expert)
        gate, up = (x[tokens] @ first.T).chunk(2, -1)
        rows = (activation(gate) * up) @ second.T
        y.index_add_(0, tokens, rows.float() * weights[tokens, choices, None])
    return y.to(x.dtype)


def check_call(x: Tensor, index: Tensor, weights: Tensor, down: Tensor) -> None:
    num_experts, hidden_dim, _ = down.shape
    check_dtype("hidden_states", x.dtype, FLOAT_TYPES)
    check_dtype("top_k_index", index.dtype, (torch.int64, torch.int32))
    check_dtype("top_k_weights", weights.dtype, FLOAT_TYPES)
    for name, given in ("hidden_states", x), ("top_k_index", index), ("top_k_weights", weights):
        check_same_device(name, given, "the experts", down)
    if x.dim() != 2 or x.shape[1] != hidden_dim:
        fail(f"hidden_states must have shape [T, {hidden_dim}], got {list(x.shape)}")
    if index.dim() != 2 or index.shape[1] == 0 or index.shape[0] != x.shape[0]:
        fail(
            f"top_k_index must have shape [{x.shape[0]}, top_k], with top_k above 0, "
            f"got {list(index.shape)}"
        )
    if weights.shape != index.shape:
        fail(f"top_k_weights must have shape {list(index.shape)}, got {list(weights.shape)}")
    # On a GPU, reading the values would stall the host, and asserting would cost launches.
    if index.is_cpu and not torch.compiler.is_compiling():
        values = torch.func.debug_unwrap(index)  # those of all samples, as vmap cannot assert
        is_valid = ((values >= -1) & (values <= num_experts)).all()
        message = f"mirgemm: top_k_index must hold values from -1 to {num_experts}"
        assert_async(is_valid, message)
