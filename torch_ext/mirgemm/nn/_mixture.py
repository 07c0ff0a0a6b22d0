"""An expert block's forward pass, on tensors that are passed in.

``fp8_experts`` does it all in one call, but has no gradients and knows only some activations. Other
calls are composed of PyTorch's operators and two grouped products.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mirgemm._experts_op import fp8_experts
from mirgemm._facades import Facade
from mirgemm._fakes.checks import FLOAT_TYPES, check_dtype, check_same_device, fail
from mirgemm._torch_private import assert_async, is_transforming, mark_constant
from mirgemm.nn._functional import needs_grad
from mirgemm.nn._gate import Gate, name_of
from mirgemm.nn._routing import Routing
from mirgemm.nn._stack import Stack


class Mixture(NamedTuple):
    """How a block computes, whatever its weights."""

    activation: Callable[[Tensor], Tensor]
    gate: Gate = Gate()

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
        hidden = self.gate.apply(gate_up(routing.spread(x), routing.offsets), self.activation)
        return _weighted_sum(routing.collect(down(hidden, routing.offsets)), weights)

    def of_floats(
        self,
        x: Tensor,
        index: Tensor,
        weights: Tensor,
        stacks: Sequence[Tensor],
        biases: Sequence[Tensor | None],
    ) -> Tensor:
        """For two float stacks that may need gradients. It waits for the GPU."""
        # An FP8 weight is dequantized whole for each read, so it is read once.
        matrices = [stack.to(x.dtype, copy=isinstance(stack, Facade)).unbind() for stack in stacks]

        def times(rows: Tensor, stack: int, expert: int) -> Tensor:
            product, bias = rows @ matrices[stack][expert].T, biases[stack]
            return product if bias is None else product + bias[expert].to(x.dtype)

        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in range(len(stacks[0])):
            tokens, choices = torch.where(index == expert)
            rows = times(self.gate.apply(times(x[tokens], 0, expert), self.activation), 1, expert)
            y.index_add_(0, tokens, rows.float() * weights[tokens, choices, None])
        return y.to(x.dtype)


def _may_differentiate(*inputs: Tensor | None) -> bool:
    """Under ``vmap``, a tensor does not show that an outer transform wants its gradient."""
    is_hidden = _is_tracing_forward_mode() if torch.compiler.is_compiling() else is_transforming()
    return is_hidden or needs_grad(*inputs)


@mark_constant
def _is_tracing_forward_mode() -> bool:
    """Dynamo may enter it with no mark but this: it cannot be entered twice."""
    try:
        with forward_ad.dual_level():
            return False
    except RuntimeError:
        return True


def _weighted_sum(rows: Tensor, top_k_weights: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # this fuses with the gather, which bmm would not
        return (rows.float() * top_k_weights[..., None]).sum(1)
    return torch.bmm(top_k_weights.to(rows.dtype)[:, None], rows).squeeze(1)


def routing_of_runs(x: Tensor, num_experts: int, *, skips_zeros: bool) -> tuple[Tensor, Tensor]:
    """A top-1 routing for rows that come in one equal run for each expert, as Llama 4's do.

    That model gives every token to every expert, times a weight that is 0 unless it was chosen.
    Leaving out rows of zeros spares their work, and the weights of experts that have no others.
    """
    if x.dim() != 2 or x.shape[0] % num_experts != 0:
        fail(
            f"hidden_states must have shape [{num_experts} * T, H] without top_k_index, "
            f"got {list(x.shape)}"
        )
    experts = torch.arange(num_experts, device=x.device)[:, None]
    index = experts.expand(-1, x.shape[0] // num_experts).reshape(-1, 1)
    if skips_zeros:
        index = index.where(x.any(1, keepdim=True), -1)
    return index, x.new_ones(index.shape)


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
