"""An expert block's forward pass, on tensors that are passed in.

With few rows, launches are what costs, so each product quantizes its own input. With many it is
bytes: a token is quantized once, before it is copied for each of its experts, and a top-k weight
joins the scale of the down product's input, which spares a pass over the result.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mirgemm._facades import Facade
from mirgemm._fusing.quantization import Quantization
from mirgemm._ops import fp8_grouped_mm, quantize
from mirgemm._torch_private import is_transforming
from mirgemm.nn._functional import is_fusing
from mirgemm.nn._routing import Routing, needs_grad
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
    gate, up = _expand(x, gate_up, routing).chunk(2, dim=-1)
    if getattr(activation, "inplace", False) and needs_grad(gate):
        gate = gate.clone()  # autograd lets nothing write to one of two views
    # Autocast runs some activations, and every sum, in float32.
    hidden = (activation(gate) * up).to(x.dtype)
    return _reduce(hidden, top_k_weights, down, routing).to(x.dtype)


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
        rows = routing.collect(stack.times(hidden, routing.offsets))
        if torch.compiler.is_compiling():  # this fuses with the gather, which bmm would not
            return (rows.float() * top_k_weights[..., None]).sum(1)
        return torch.bmm(top_k_weights.to(rows.dtype)[:, None], rows).squeeze(1)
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
        return how(x, None)
    return quantize(x, how.block, pow2=how.pow2, amax_limit=how.amax_limit)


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
