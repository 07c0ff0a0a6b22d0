"""Good calls of every operator. test_operators.py puts each through PyTorch's tools."""

from dataclasses import replace

import pytest
import torch

import mirgemm
from mirgemm._library import flatten, parameter_of, tensor_operators, unflatten
from support.cases import BLOCKS, Case
from support.data import BF16, E5M2, E8M0, F16, F32, FLOATS, arrange, normal
from support.grouped import routed
from support.mixture import BLOCK, Block
from support.tiled import TiledCase

# From the dispatcher, so that a new operator is tested, or fails for lack of samples.
OPERATORS = tensor_operators()
PUBLIC = [name for name in OPERATORS if not name.startswith("_")]
# _refuse always raises. test_autograd.py tests it.
# _guard has no values. test_training.py tests it.
_APART = "_refuse", "_guard"
RUNNABLE = [name for name in OPERATORS if name not in _APART]
# The arguments that have gradients, if they are float.
DIFFERENTIABLE = {
    "fp8_mm": {"x", "bias"},
    "fp8_multi_mm": {"x", "bias"},
    "_fp8_mm_grad_x": {"grad"},
    "fp8_grouped_mm": {"x", "bias"},
    "_fp8_grouped_mm_grad_x": {"grad"},
    "_sum_by_expert": {"rows"},
    "tiled_mm": {"a", "b"},
}


def _product(options=None, **case):
    return lambda device: Case(5, 24, 200, **case).arguments(device) | (options or {})


def _static_product(device):
    x_scale = torch.full((), 0.01, device=device)
    return _product({"act_quant": "static", "x_scale": x_scale}, x=F16)(device)


def _grouped(options=None, **case):
    sample = routed((2, 0, 3), 24, 200, unrouted=1, **case)
    return lambda device: sample.arguments(device) | (options or {})


def _static_grouped(device):
    x_scale = torch.tensor([0.01, 0.02, 0.03], device=device)
    return _grouped({"act_quant": "static", "x_scale": x_scale}, x=F16, w_scale="expert")(device)


def _clamped_experts(device):
    block = Block(5, hidden=24, width=16, act_quant="static", gate="interleaved", bias=BF16)
    return block.call(device, expert_map=torch.randperm(5, device=device), limit=2.0, alpha=1.7)


def multi_call(cases, device):
    """Arguments for fp8_multi_mm: the first case's x and options, and each case's weight."""
    calls = [case.arguments(device) for case in cases]
    return calls[0] | {name: [call[name] for call in calls] for name in ("w", "w_scale", "bias")}


def gated_call(case, device, up=None, residual=None):
    """Arguments for fp8_fused_mm. `up` is None, "apart" or "merged", and `residual` a dtype."""
    if up == "merged":
        call = replace(case, n=2 * case.n).arguments(device) | {"merged": True}
    else:
        call = case.arguments(device)
    if up == "apart":
        other = case.arguments(device)
        call |= {"up": other["w"], "up_scale": other["w_scale"], "up_bias": other["bias"]}
    shape = *case.batch, case.m, case.n
    return call | {"residual": residual and normal(shape, residual, device)}


def _multi(device):
    cases = Case(5, 24, 200, x=BF16), Case(5, 8, 200, x=BF16, bias=BF16)
    return multi_call(cases, device) | {"act_quant": "token"}


def _gated(up, residual, **options):
    # A last bit that changed with the batch could flip an FP8 result's rounding.
    case = Case(5, 24, 200, bias=F32, accum="invariant")
    return lambda device: gated_call(case, device, up, residual) | options


def _norm(device):
    weight, bias = normal((2, 200), F32, device)
    return {"x": _floats(device), "weight": weight, "bias": bias, "residual": _floats(device)}


def _adaptive_norm(device):
    weight, scale = normal((2, 1, 200), BF16, device), torch.full((), 0.01, device=device)
    return {"x": _floats(device), "weight": weight, "scale": scale, "norm": "layer"}


def _floats(device):
    return arrange(normal((2, 5, 200), BF16, device), "transposed")


def _by_scale(device):
    x = _floats(device)
    return {"x": x, "block": (2, 128), "scale": mirgemm.quantize(x, (2, 128))[1]}


def _quantized(block, **options):
    def sample(device):
        q, scale = mirgemm.quantize(_floats(device), block)
        return {"q": q, "scale": scale, "block": block, **options}

    return sample


def _grad_x(device):
    product = _product(divides=True, **BLOCKS)(device)
    weight = {name: product[name] for name in ("w", "w_scale", "w_block", "w_scale_divides")}
    return {"grad": normal((2, 5, 24), BF16, device), **weight, "dtype": BF16}


def _grouped_grad_x(device):
    product = _grouped(divides=True)(device)
    names = ("w", "offsets", "w_scale", "w_block", "w_scale_divides")
    weight = {name: product[name] for name in names}
    return {"grad": normal((6, 24), BF16, device), **weight, "dtype": BF16}


def _sum_by_expert(device):
    offsets = torch.tensor([2, 2, 5], device=device)
    return {"rows": normal((6, 24), BF16, device), "offsets": offsets, "dtype": F32}


def _combine(device):
    places = torch.randint(-1, 7, (4, 3), device=device, dtype=torch.int32)
    return {"rows": normal((6, 24), BF16, device), "places": places}


def _dual(device, width=200, **options):
    offsets, index = torch.tensor([2, 2, 6], device=device), torch.randint(5, (7,), device=device)
    return {"x": normal((5, width), BF16, device), "offsets": offsets, "index": index, **options}


def _swiglu(device, *names):
    return {name: _floats(device)[0] for name in names}


def _routed_swiglu(device):
    call = _swiglu(device, "grad", "gate", "up")
    rows = len(call["gate"])
    offsets = torch.tensor([1, 1, rows], device=device)
    return call | {"offsets": offsets, "row_weights": normal(rows, F32, device), "recomputes": True}


def _wgrad(device, block=None):
    call = {"offsets": _dual(device)["offsets"], "block": block}
    for name, width in ("grad", 24), ("x", 200):
        results = mirgemm.quantize_dual(**_dual(device, width, block=block))
        call[f"{name}_t"], call[f"{name}_scale"] = results[2:]
    return call


SAMPLES = {
    "fp8_mm": {
        "rows": _product(bias=F32, x_layout="transposed"),
        "blocks": _product(batch=(2,), scale_dtype=E8M0, **BLOCKS),
        "weight-only": _product(x=F32, w=E5M2, divides=True, bias=F16),
        "token": _product({"act_quant": "token"}, x=BF16, bias=BF16, out=BF16),
        "static": _static_product,
    },
    "fp8_grouped_mm": {
        "blocks": _grouped(offsets=torch.int64, **BLOCKS),
        "token": _grouped({"act_quant": "token"}, x=BF16, bias=BF16, out=BF16),
        "static": _static_grouped,
    },
    "fp8_experts": {
        "blocks": lambda device: Block(5, hidden=200, width=128, **BLOCK).call(device),
        "clamped": _clamped_experts,
    },
    "fp8_multi_mm": {"token": _multi},
    "fp8_fused_mm": {"apart": _gated("apart", BF16, activation="silu")},
    "fp8_fused_mm_quantize": {"merged": _gated("merged", None, out_block=(1, 8))},
    "norm_quantize": {
        "sum": _norm,
        "bare": lambda device: {"x": _floats(device), "block": (1, 128)},
        "adaptive": _adaptive_norm,
    },
    "gated_quantize": {"rows": lambda device: {"gate": _floats(device), "up": _floats(device)}},
    "quantize": {
        "blocks": lambda device: {"x": _floats(device), "block": (2, 128)},
        "tensor": lambda device: {"x": _floats(device), "per_tensor": True, "dtype": E5M2},
        "given": _by_scale,
    },
    "quantize_dual": {
        "stack": lambda device: {"x": _floats(device), "block": (128, 128)},
        "routed": _dual,
    },
    "swiglu_quantize_dual": {"rows": lambda device: _swiglu(device, "gate", "up")},
    "swiglu_grad_quantize_dual": {
        "blocks": lambda device: _swiglu(device, "grad", "gate", "up") | {"block": (1, 128)}
    },
    "merged_swiglu_grad_quantize_dual": {"routed": _routed_swiglu},
    "fp8_wgrad": {"rows": _wgrad, "blocks": lambda device: _wgrad(device, (1, 128))},
    "dequantize": {"rows": _quantized(None, dtype=F32), "blocks": _quantized((2, 128))},
    "tiled_mm": {
        "float32": TiledCase(5, 24, 200, b_layout="columns").arguments,
        "batch": TiledCase(5, 24, 37, (2, 3), BF16, out=BF16, a_layout="transposed").arguments,
        "shared b": TiledCase(5, 24, 200, (2,), F16, b_spacing="shared").arguments,
        "tf32": TiledCase(5, 24, 200, precision="tf32", out=BF16).arguments,
    },
    "_fp8_mm_grad_x": {"blocks": _grad_x},
    "_fp8_grouped_mm_grad_x": {"rows": _grouped_grad_x},
    "_combine": {"bf16": _combine},
    "_sum_by_expert": {"bf16": _sum_by_expert},
}

every_sample = pytest.mark.parametrize(
    ("name", "label"), [(name, label) for name in SAMPLES for label in SAMPLES[name]]
)


def tensors_of(name, arguments):
    """By their flat names, such as "x" and "w[1]"."""
    flat = flatten(OPERATORS[name], arguments)
    return {argument: value for argument, value in flat.items() if torch.is_tensor(value)}


def changed(name, arguments, tensors):
    """The arguments with other tensors, which are given by their flat names."""
    return unflatten(OPERATORS[name], flatten(OPERATORS[name], arguments) | tensors)


def may_require_grad(name, arguments):
    return {key: t for key, t in tensors_of(name, arguments).items() if t.is_floating_point()}


def has_gradient(name, argument, tensor):
    return parameter_of(argument)[0] in DIFFERENTIABLE.get(name, ()) and tensor.dtype in FLOATS


def as_tuple(results):
    return (results,) if torch.is_tensor(results) else tuple(results)


def reached_by(argument, results):
    """An element of a list belongs to one result."""
    index = parameter_of(argument)[1]
    return as_tuple(results) if index is None else [results[index]]
