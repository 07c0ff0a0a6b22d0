"""The typed wrapper of fp8_experts. Like those in ``_ops.py``, it checks nothing."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from torch import Tensor

from mirgemm._fused_ops import Activation
from mirgemm._library import ops
from mirgemm._ops import Accum, ActQuant, Block, product_options

GateLayout: TypeAlias = Literal["halves", "interleaved", "none"]

_fp8_experts: Callable[..., Tensor] = ops.fp8_experts.default


def fp8_experts(
    x: Tensor,
    top_k_ids: Tensor,
    top_k_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_input_scale: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    expert_map: Tensor | None = None,
    *,
    gate_up_block: Block | None = None,
    down_block: Block | None = None,
    x_block: Block | None = None,
    act_quant: ActQuant = "none",
    act_pow2: bool = False,
    act_amax_limit: float | None = None,
    accum: Accum = "precise",
    activation: Activation = "silu",
    gate: GateLayout = "halves",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    weights_on_input: bool = False,
) -> Tensor:
    """Computes a whole block of experts: each token's weighted sum over its chosen experts.

    Expert ``e`` makes ``down[e] @ (activation(gate[e] @ x) * (up[e] @ x))`` of a token ``x``. Each
    stack's scale, bias, input scale and block are ``fp8_grouped_mm``'s ``w_scale``, ``bias``,
    ``x_scale`` and ``w_block``. The keywords from ``x_block`` to ``accum`` apply to both products.

    Hidden values may be rounded to ``x``'s dtype before they are quantized. Stacks may have any
    strides, but Hopper's kernels need their last dimension dense. On a GPU, a call never waits for
    the host, and takes at most five launches with ``"token"`` or ``"group"``, 16-bit tokens and
    aligned sizes.

    Args:
        x: Float tokens, ``[T, H]``.
        top_k_ids: int32 or int64, ``[T, top_k]``. An id that is no expert's adds nothing.
        top_k_weights: Float, ``[T, top_k]``.
        gate_up: FP8, ``[E, 2 * I, H]``, or ``[E, I, H]`` without a gate.
        down: FP8, ``[E, H, I]``.
        expert_map: int32 or int64, with the expert in these stacks for each id, or -1.
        activation: ``"none"``, ``"silu"``, ``"gelu"`` or ``"gelu_tanh"``.
        gate: ``"halves"``: gate's rows come before up's. ``"interleaved"``: gate has the even
            rows. ``"none"``: there is no second factor.
        limit: Gate is clamped to at most this, and up to within this of 0.
        alpha: The first factor is ``activation(alpha * gate) / alpha``.
        up_offset: Is added to up, after any clamp.
        weights_on_input: The top-k weights multiply each expert's input instead of its result.

    Returns:
        A new contiguous tensor, ``[T, H]``, of ``x``'s dtype.
    """
    options = product_options(
        x_block, None, False, act_quant, act_pow2, act_amax_limit, None, accum
    )
    if gate_up_block is not None:
        options["gate_up_block"] = gate_up_block
    if down_block is not None:
        options["down_block"] = down_block
    if activation != "silu":
        options["activation"] = activation
    if gate != "halves":
        options["gate"] = gate
    if limit is not None or alpha != 1 or up_offset != 0:
        options.update(limit=limit, alpha=alpha, up_offset=up_offset)
    if weights_on_input:
        options["weights_on_input"] = weights_on_input
    return _fp8_experts(
        x,
        top_k_ids,
        top_k_weights,
        gate_up,
        down,
        gate_up_scale,
        down_scale,
        gate_up_bias,
        down_bias,
        gate_up_input_scale,
        down_input_scale,
        expert_map,
        **options,
    )
