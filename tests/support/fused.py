"""The fused operators in float64, with a bound on each element's error. Nothing calls mirgemm."""

import math
from typing import NamedTuple

import torch

from support import reference
from support.checks import assert_same_bits, assert_within, element_bounds
from support.data import BF16, E4M3, F32, FLOATS

_FLOAT32_STEPS = 2**-21  # a few roundings, or one approximate instruction

# In forms that do not cancel.
ACTIVATIONS = {
    "none": lambda x: x,
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (-x / math.sqrt(2)).erfc() / 2,
    "gelu_tanh": lambda x: x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid(),
}
_STEEPEST_SLOPE = 1.13


class Estimate(NamedTuple):
    exact: torch.Tensor
    error: torch.Tensor | float = 0.0


def _known(tensor):
    return None if tensor is None else Estimate(tensor.double())


def gated(gate, up, residual, activation):
    exact = ACTIVATIONS[activation](gate.exact)
    error = _STEEPEST_SLOPE * gate.error + _FLOAT32_STEPS * gate.exact.abs()
    if up is not None:
        exact, error = (
            exact * up.exact,
            error * (up.exact.abs() + up.error) + exact.abs() * up.error,
        )
    if residual is not None:
        exact, error = exact + residual.double(), error + _FLOAT32_STEPS * residual.double().abs()
    return Estimate(exact, error)


def _output_dtype(call):
    return call.get("out_dtype") or (call["x"].dtype if call["x"].dtype in FLOATS else BF16)


def _product(call, w, w_scale, bias):
    arguments = call | {"w": w, "w_scale": w_scale, "bias": bias}
    product = reference.fp8_mm(**reference.quantized_beforehand(arguments))
    bounds_of = BF16 if call.get("accum") == "fast" else None  # which promises none of its own
    return Estimate(
        product.exact, element_bounds(product, _output_dtype(call), bounds_of=bounds_of)
    )


def fused_product(call):
    gate, up = _product(call, call["w"], call.get("w_scale"), call.get("bias")), None
    if call.get("merged"):
        gate, up = map(Estimate, *(part.tensor_split(2, -1) for part in gate))
    elif call.get("up") is not None:
        up = _product(call, call["up"], call.get("up_scale"), call.get("up_bias"))
    return gated(gate, up, call.get("residual"), call.get("activation", "none"))


def _normalized(x, call):
    x, offset, eps = x.double(), call.get("weight_offset", 0), call.get("eps", 1e-6)
    is_centred = call.get("norm") == "layer"
    centred = x - x.mean(-1, keepdim=True) if is_centred else x
    factor = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    if call.get("weight") is not None:
        factor = factor * (call["weight"].float() + offset)
    bias = 0 if call.get("bias") is None else call["bias"].double()
    magnitude = centred.abs() + is_centred * x.abs().mean(-1, keepdim=True)
    return Estimate(
        centred * factor + bias, 2 * _FLOAT32_STEPS * (magnitude * factor.abs() + abs(bias))
    )


def _assert_rounded(y, estimate, dtype):
    assert (y.shape, y.dtype, y.is_contiguous()) == (estimate.exact.shape, dtype, True)
    limits = torch.finfo(dtype)
    largest = (estimate.exact.abs() + estimate.error).clamp(min=limits.smallest_normal)
    assert_within(y, estimate.exact, estimate.error + largest * limits.eps / 2)


def _assert_between(actual, low, high):
    assert (actual.shape, actual.is_contiguous()) == (low.shape, True)
    actual, low, high = (tensor.double() for tensor in (actual, low, high))
    assert_within(actual, (low + high) / 2, (high - low) / 2)


def _assert_quantized(q, scale, estimate, call, prefix=""):
    """Quantizing keeps order, so the ends of each element's range bound its code and its scale."""
    assert (q.dtype, scale.dtype) == (E4M3, F32)
    (exact, error), block = estimate, call.get(prefix + "block")
    if (given := call.get(prefix + "scale")) is not None:
        assert_same_bits(scale, given.float())
    else:
        rule = {name: call.get(prefix + name) for name in ("pow2", "amax_limit")}
        magnitudes = (exact.abs() - error).clamp(min=0), exact.abs() + error
        _assert_between(scale, *(reference.quantize(end, block, **rule)[1] for end in magnitudes))
    ends = exact - error, exact + error
    _assert_between(q.float(), *(reference.quantize(end, block, scale)[0].float() for end in ends))


def _check_multi_mm(results, call):
    nothing = [None] * len(call["w"])
    weights = call["w"], call.get("w_scale") or nothing, call.get("bias") or nothing
    for y, *weight in zip(results, *weights, strict=True):
        _assert_rounded(y, _product(call, *weight), _output_dtype(call))


def _check_fused_mm(results, call):
    _assert_rounded(*results, fused_product(call), _output_dtype(call))


def _check_fused_mm_quantize(results, call):
    _assert_quantized(*results, fused_product(call), call, "out_")


def _check_norm_quantize(results, call):
    (q, scale, total), x = results, call["x"]
    if call.get("residual") is None:
        assert (total.shape, total.dtype) == ((0,), x.dtype)
    else:
        x = (x.float() + call["residual"].float()).to(x.dtype)
        assert_same_bits(total, x)
    _assert_quantized(q, scale, _normalized(x, call), call)


def _check_gated_quantize(results, call):
    gate, up = _known(call["gate"]), _known(call.get("up"))
    _assert_quantized(*results, gated(gate, up, None, call.get("activation", "silu")), call)


# Each takes a call's results, in a sequence, and its arguments by name.
CHECKS = {
    "fp8_multi_mm": _check_multi_mm,
    "fp8_fused_mm": _check_fused_mm,
    "fp8_fused_mm_quantize": _check_fused_mm_quantize,
    "norm_quantize": _check_norm_quantize,
    "gated_quantize": _check_gated_quantize,
}
