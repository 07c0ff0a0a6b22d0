"""Fp8Linear in each form that a recipe or a checkpoint can give it."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import mirgemm
from mirgemm.nn._scheme import RECIPES, Scheme
from support import reference
from support.checks import assert_same_bits
from support.data import BF16, E4M3, E5M2, E8M0, F16, F32, normal, scales

# Beside the recipes: the weight's dtype, the form and dtype of its scale, and the scheme.
STORED = {
    "static": (E4M3, "tensor", F32, Scheme(act_quant="static")),
    "capped": (E4M3, "row", BF16, Scheme(act_quant="token", act_amax_limit=1.7)),
    "mx": (E4M3, (1, 32), E8M0, Scheme(w_block=(1, 32), act_quant="group", act_pow2=True)),
    "half_grid": (E4M3, (128, 128), F16, Scheme(w_block=(128, 128))),
    "unscaled": (E5M2, None, None, Scheme()),
}
FORMS = [*RECIPES, *STORED]


def make_layer(form, k, n, device="cpu", dtype=F32):
    if form in RECIPES:
        return mirgemm.Fp8Linear(k, n, device=device, dtype=dtype, recipe=form)
    weight_dtype, scale_form, scale_dtype, scheme = STORED[form]
    return mirgemm.Fp8Linear._from_tensors(
        normal((n, k), weight_dtype, device),
        scales((n, k), scale_form, device, scale_dtype, around=k**-0.5),
        normal(n, dtype, device),
        torch.tensor(0.005, device=device) if scheme.act_quant == "static" else None,
        scheme=scheme,
        dtype=dtype,
    )


def stored(layer):
    """A layer's FP8 codes and their scale."""
    state = layer.state_dict()
    return state["weight"], state.get("weight_scale")


def float_weight(layer):
    return reference.dequantize(*stored(layer), layer._scheme.w_block, dtype=F32)


def quantized_input(layer, x):
    """What the layer is to make of x, as `(values, scale, block)`, without mirgemm."""
    scheme = layer._scheme
    if scheme.act_quant == "none":
        return x, None, None
    block = (1, scheme.w_block[1]) if scheme.act_quant == "group" else None
    options = {"pow2": scheme.act_pow2, "amax_limit": scheme.act_amax_limit}
    per_tensor = scheme.act_quant == "tensor"
    return *reference.quantize(x, block, layer.input_scale, per_tensor=per_tensor, **options), block


def exact_product(layer, x):
    q, scale, block = quantized_input(layer, x.detach())
    bias = None if layer.bias is None else layer.bias.detach()
    blocks = {"x_block": block, "w_block": layer._scheme.w_block}
    weight, weight_scale = stored(layer)
    return reference.fp8_mm(q, weight, scale, weight_scale, bias, **blocks)


def share_kept(change, update):
    """How far a change goes in the direction of an update, as a part of that."""
    return ((change * update).sum() / update.square().sum()).item()


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert_same_bits(actual[name].cpu(), tensor.cpu())


def forward_graph(function, *args):
    """Returns a function's results, and its one forward graph as a compiler gets it."""
    graphs = []

    def record(module, _):
        graphs.append(module.graph)
        return make_boxed_func(module)

    backend = aot_autograd(fw_compiler=record)
    results = torch.compile(function, backend=backend, fullgraph=True)(*args)
    (graph,) = graphs
    return results, graph


def products_in(graph):
    return graph.find_nodes(op="call_function", target=torch.ops.mirgemm.fp8_mm.default)
