"""Good calls of every operator. test_operators.py puts each through PyTorch's tools."""

import pytest
import torch

import mirgemm
from mirgemm._library import tensor_operators
from support.cases import BLOCKS, Case
from support.data import BF16, E5M2, E8M0, F16, F32, FLOATS, arrange, normal
from support.grouped import routed
from support.tiled import TiledCase

# From the dispatcher, so that a new operator is tested, or fails for lack of samples.
OPERATORS = tensor_operators()
PUBLIC = [name for name in OPERATORS if not name.startswith("_")]
# _refuse always raises. test_autograd.py tests it. Nothing calls _quantize_gated.
# _guard has no values. test_training.py tests it.
_APART = "_refuse", "_quantize_gated", "_guard"
RUNNABLE = [name for name in OPERATORS if name not in _APART]
# The arguments that have gradients, if they are float.
DIFFERENTIABLE = {
    "fp8_mm": {"x", "bias"},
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
    "quantize": {
        "blocks": lambda device: {"x": _floats(device), "block": (2, 128)},
        "tensor": lambda device: {"x": _floats(device), "per_tensor": True, "dtype": E5M2},
        "given": _by_scale,
    },
    "dequantize": {"rows": _quantized(None, dtype=F32), "blocks": _quantized((2, 128))},
    "tiled_mm": {
        "float32": TiledCase(5, 24, 200, b_layout="columns").arguments,
        "batch": TiledCase(5, 24, 37, (2, 3), BF16, out=BF16, a_layout="transposed").arguments,
        "shared b": TiledCase(5, 24, 200, (2,), F16, b_spacing="shared").arguments,
        "tf32": TiledCase(5, 24, 200, precision="tf32", out=BF16).arguments,
    },
    "_fp8_mm_grad_x": {"blocks": _grad_x},
    "_fp8_grouped_mm_grad_x": {"rows": _grouped_grad_x},
    "_sum_by_expert": {"bf16": _sum_by_expert},
}

every_sample = pytest.mark.parametrize(
    ("name", "label"), [(name, label) for name in SAMPLES for label in SAMPLES[name]]
)


def tensor_names(arguments):
    return [name for name, value in arguments.items() if torch.is_tensor(value)]


def may_require_grad(arguments):
    return [name for name in tensor_names(arguments) if arguments[name].is_floating_point()]


def has_gradient(name, argument, arguments):
    return argument in DIFFERENTIABLE.get(name, ()) and arguments[argument].dtype in FLOATS


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
