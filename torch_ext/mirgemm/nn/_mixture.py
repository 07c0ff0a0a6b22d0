"""An expert block's forward pass, on tensors that are passed in.

With few rows, launches are what costs, so each product quantizes its own input. With many it is
bytes: a token is quantized once, before it is copied for each of its experts, and a top-k weight
joins the scale of the down product's input, which spares a pass over the result.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mirgemm._facades import Facade
from mirgemm._fakes.checks import FLOAT_TYPES, check_dtype, check_same_device, fail
from mirgemm._fusing.quantization import Quantization
from mirgemm._ops import fp8_grouped_mm, quantize
from mirgemm._torch_private import assert_async, is_transforming
from mirgemm.nn._functional import is_fusing, needs_grad
from mirgemm.nn._routing import Routing
from mirgemm.nn._stack import Stack


def fp8_experts(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Stack,
    activation: Callable[[Tensor], Tensor],
    down: Stack,
) -> Tensor:
    routing = Routing.of(top_k_index, down.weight.shape[0])
    hidden = _gated(_expand(x, gate_up, routing), activation)
    return _reduce(hidden, top_k_weights, down, routing).to(x.dtype)


def mixture_of(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Callable[[Tensor, Tensor], Tensor],
    activation: Callable[[Tensor], Tensor],
    down: Callable[[Tensor, Tensor], Tensor],
    num_experts: int,
) -> Tensor:
    """As ``fp8_experts``, for any two products that take sorted float rows and their offsets."""
    routing = Routing.of(top_k_index, num_experts)
    hidden = _gated(gate_up(routing.spread(x), routing.offsets), activation)
    return _weighted_sum(routing.collect(down(hidden, routing.offsets)), top_k_weights)


def _gated(rows: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    gate, up = rows.chunk(2, dim=-1)
    if getattr(activation, "inplace", False) and needs_grad(gate):
        gate = gate.clone()  # autograd lets nothing write to one of two views
    # Autocast runs some activations, and every sum, in float32.
    return (activation(gate) * up).to(rows.dtype)


def _weighted_sum(rows: Tensor, top_k_weights: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # this fuses with the gather, which bmm would not
        return (rows.float() * top_k_weights[..., None]).sum(1)
    return torch.bmm(top_k_weights.to(rows.dtype)[:, None], rows).squeeze(1)


def _expand(x: Tensor, stack: Stack, routing: Routing) -> Tensor:
    """From tokens to the sorted rows of their products."""
    if not _quantizes_apart(stack, routing, x):
        return stack.times(routing.spread(x), routing.offsets)
    q, scale = _quantized(x, stack)
    tokens = routing.tokens()
    # As bytes, since not every device and compiler can index FP8.
    q = q.view(torch.uint8).index_select(0, tokens).view(q.dtype)
    return _fp8_product(q, scale.index_select(0, tokens), stack, routing, x.dtype)


def _reduce(hidden: Tensor, top_k_weights: Tensor, stack: Stack, routing: Routing) -> Tensor:
    """From sorted rows to each token's weighted sum of their products."""
    if not _quantizes_apart(stack, routing, hidden, top_k_weights):
        return _weighted_sum(routing.collect(stack.times(hidden, routing.offsets)), top_k_weights)
    q, scale = _quantized(hidden, stack)
    scale = scale * top_k_weights.flatten().index_select(0, routing.order)[:, None]
    rows = routing.collect(_fp8_product(q, scale, stack, routing, hidden.dtype))
    return rows.sum(1, dtype=rows.dtype)


def _quantizes_apart(stack: Stack, routing: Routing, *inputs: Tensor) -> bool:
    """Other modes' scales depend on the routing, and FP8 values and scales carry no gradient."""
    if not torch.compiler.is_compiling() and is_transforming():
        return False  # in PyTorch 2.11, vmap cannot view FP8 as bytes
    has_row_scales = stack.scheme.act_quant in ("token", "group")
    return has_row_scales and not routing.has_few_rows and not needs_grad(*inputs)


def _quantized(x: Tensor, stack: Stack) -> tuple[Tensor, Tensor]:
    how = _quantization(stack)
    if is_fusing():
        return how.in_aten(x)
    return quantize(x, **how.by_rows())


def _fp8_product(
    q: Tensor, scale: Tensor, stack: Stack, routing: Routing, out_dtype: torch.dtype
) -> Tensor:
    return fp8_grouped_mm(
        q,
        stack.weight,
        routing.offsets,
        scale,
        stack.scale,
        x_block=_quantization(stack).block,
        w_block=stack.scheme.w_block,
        out_dtype=out_dtype,
    )


def _quantization(stack: Stack) -> Quantization:
    return Quantization.of(stack.scheme.keywords())


def float_experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    activation: Callable[[Tensor], Tensor],
    down: Tensor,
) -> Tensor:
    """As ``fp8_experts``, for float stacks that may need gradients. It waits for the GPU."""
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
        is_valid = ((values >= 0) & (values <= num_experts)).all()
        message = f"mirgemm: top_k_index must hold values from 0 to {num_experts}"
        assert_async(is_valid, message)
