"""Each act_quant mode is quantize followed by a product of FP8 operands."""

import itertools
from dataclasses import replace

import pytest
import torch

from mirgemm import _kernels
from support import reference
from support.cases import Case, multiply
from support.checks import assert_accurate, assert_same_bits, check_each
from support.data import BF16, E4M3, F16, F32, FLOATS, LAYOUTS, normal
from support.kernels import check_with, each_kernel, launches_of

# For each recipe: the form of w's scale, fp8_mm's options, and quantize's.
RECIPES = {
    "token": ("row", {"act_quant": "token"}, {}),
    "token with block weights": ((128, 128), {"act_quant": "token"}, {}),
    "token, pow2": ("row", {"act_quant": "token", "act_pow2": True}, {"pow2": True}),
    "token, limited": ("row", {"act_quant": "token", "act_amax_limit": 1.5}, {"amax_limit": 1.5}),
    "group of 128 by default": ("row", {"act_quant": "group"}, {"block": (1, 128)}),
    "group as wide as w's": ((32, 64), {"act_quant": "group"}, {"block": (1, 64)}),
    "group with block weights": ((128, 128), {"act_quant": "group"}, {"block": (1, 128)}),
    "group given": ((128, 128), {"act_quant": "group", "x_block": (1, 7)}, {"block": (1, 7)}),
    "group, pow2 and limited": (
        (128, 128),
        {"act_quant": "group", "act_pow2": True, "act_amax_limit": 1.5},
        {"block": (1, 128), "pow2": True, "amax_limit": 1.5},
    ),
    "tensor": ("tensor", {"act_quant": "tensor"}, {"per_tensor": True}),
    "tensor, pow2": (
        "tensor",
        {"act_quant": "tensor", "act_pow2": True},
        {"per_tensor": True, "pow2": True},
    ),
    "static": ("tensor", {"act_quant": "static"}, {}),
}


def both_spellings(recipe, device, **case):
    """The arguments of one product: with a float x, and with x quantized by the reference."""
    w_scale, options, quantize_options = RECIPES[recipe]
    plain = Case(**{"x": BF16, "w_scale": w_scale, **case}).arguments(device)
    static = torch.tensor([0.005], device=device) if recipe == "static" else None  # saturates
    x, block = plain["x"], quantize_options.get("block")
    q, scale = reference.quantize(x, scale=static, **quantize_options)
    return (
        plain | options | {"x_scale": static},
        plain | {"x": q, "x_scale": scale, "x_block": block},
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_equals_quantizing_first(device, recipe):
    def check(case):
        fused, separate = both_spellings(recipe, device, **case)
        assert_accurate(multiply(**fused), reference.fp8_mm(**separate))
        # The planner may weigh the two calls differently, so both get the same kernel.
        with _kernels.forced(_kernels.plan(**separate).kernel):
            assert_same_bits(multiply(**fused), multiply(**separate))

    sizes = itertools.cycle([(1, 1100, 384), (19, 75, 203), (150, 140, 1040), (3, 9, 1)])
    cases = [
        {"m": m, "n": n, "k": k, "x": x, "x_layout": layout, "bias": x}
        for (x, layout), (m, n, k) in zip(itertools.product(FLOATS, LAYOUTS), sizes, strict=False)
    ]
    batched = {"m": 5, "n": 75, "k": 300, "batch": (2, 3), "x_layout": "transposed"}
    check_each([*cases, batched], check)


@each_kernel(lambda kernel: kernel.x in ("e4m3", None) and kernel.w in ("e4m3", None))
def test_feeds_every_kernel(kernel):
    # The scales come in the operator's own layout here, which no call with an FP8 x need share.
    recipes = {
        Case(131, 140, 1100): "token",
        Case(131, 140, 1100, x_scale=(1, 128), w_scale=(128, 128)): "group with block weights",
        Case(131, 140, 1100, x_scale="tensor", w_scale="tensor"): "tensor",
    }

    accum = "fast" if kernel.is_fast else "precise"
    recipes = {replace(case, accum=accum): recipe for case, recipe in recipes.items()}

    def check(case, device):
        sizes = {"m": case.m, "n": case.n, "k": case.k}
        fused, separate = both_spellings(recipes[case], device, **sizes, accum=accum)
        assert_same_bits(multiply(**fused), multiply(**separate))

    check_with(kernel, recipes, check)


def inputs_of(kernel):
    return [BF16, F16] if kernel.resident_k else FLOATS


def modes_of(kernel):
    if not kernel.resident_k:
        return ["token", "group", "tensor", "static"]
    return ["group"] if kernel.scaling == "k_loop" else ["token", "static"]


@each_kernel(quantizing=True)
def test_quantizing_inside_the_kernel_changes_no_bit(kernel):
    def check(case):
        recipe, (m, n, k), x = case
        inside, first = both_spellings(recipe, "cuda", m=m, n=n, k=k, x=x, bias=F32)
        with _kernels.forced(launch.name):
            y = multiply(**inside)
        with _kernels.forced(twin):
            assert_same_bits(y, multiply(**first))
        assert_accurate(y, reference.fp8_mm(**first))

    recipes = [name for name in RECIPES if "group" not in name and "block" not in name]
    if kernel.scaling == "k_loop":
        recipes = [name for name in RECIPES if name not in ("group as wide as w's", "group given")]
    recipes = [name for name in recipes if RECIPES[name][1]["act_quant"] in modes_of(kernel)]
    # Fewer K steps than warps or stages, several rounds of the stages, several tiles for a block.
    sizes = [(2, 64, 144), (5, 20001, 400), (13, 9, 640)]
    if longest := kernel.resident_k:
        # In the last two, a block keeps its rows for several tiles, and then has to change them.
        sizes += [(65, 128, longest), (131, 70, longest - 112), (300, 9000, 1168), (9000, 260, 272)]
    else:
        sizes += [(3, 200, 2064), (16, 130, 9232)]
    if not kernel.resident_k or kernel.scaling != "k_loop":  # a lone group is a token
        sizes.append((1, 70, 16))
    for launch in launches_of(kernel):
        twin = launch.name.replace("_float_", "_e4m3_")
        if kernel.resident_k:
            twin = f"sm90_swap_ab_16x64_e4m3_e4m3_{kernel.scaling}_c1"
        cases = list(itertools.product(recipes, sizes, inputs_of(kernel)))
        check_each(cases, check, title=launch.name)


@each_kernel(quantizing=True)
def test_a_quantizing_kernel_follows_the_rule_at_its_edges(kernel):
    def check(case):
        x, act_quant = case
        values = normal((8, k), x, "cuda")
        values[0] = 0
        values[1] *= torch.finfo(x).smallest_normal / 2
        values[2, 5], values[3, -1], values[4, 0] = torch.nan, torch.inf, -torch.inf
        values[5, 77] = -min(torch.finfo(x).max, 1e30)
        values[6, -3] = 1000
        block = (1, 128) if act_quant == "group" else None
        q, scale = reference.quantize(values, block, per_tensor=act_quant == "tensor")
        with _kernels.forced(kernel.name):
            y = multiply(values, identity, act_quant=act_quant, out_dtype=F32)
        expected = reference.dequantize(q, scale, block, dtype=F32)
        expected[2:5] = torch.nan
        assert_same_bits(y + 0.0, expected + 0.0)  # -0 is 0

    k = kernel.resident_k or (256 if kernel.scaling == "k_loop" else 128)
    identity = torch.eye(k, device="cuda").to(E4M3)
    modes = [mode for mode in modes_of(kernel) if mode != "static"]
    check_each(list(itertools.product(inputs_of(kernel), modes)), check)


@each_kernel(lambda kernel: "static" in modes_of(kernel), quantizing=True)
def test_a_static_scale_of_zero_leaves_a_partial_step_finite(kernel):
    x = torch.ones(2, 144, dtype=inputs_of(kernel)[0], device="cuda")
    w = normal((8, 144), E4M3, "cuda")
    with _kernels.forced(kernel.name):
        y = multiply(x, w, torch.zeros((), device="cuda"), act_quant="static")
    assert y.eq(0).all()


@pytest.mark.parametrize("recipe", ["token", "group with block weights", "tensor", "static"])
class TestEachMode:
    def test_nan_and_infinity_stay_in_their_row(self, device, recipe):
        arguments, _ = both_spellings(recipe, device, m=9, n=40, k=300)
        x = arguments["x"]
        places = torch.tensor([[1, 4, 8], [0, 299, 150]], device=device).unbind()
        x[places] = 0
        expected = multiply(**arguments)
        x[places] = torch.tensor([torch.nan, torch.inf, -torch.inf], device=device).to(x.dtype)
        expected[places[0]] = torch.nan
        assert_same_bits(multiply(**arguments), expected)

    @pytest.mark.parametrize("size", [(0, 8, 16), (4, 0, 16), (4, 8, 0)], ids=str)
    def test_empty_operands_give_the_bias(self, device, recipe, size):
        m, n, k = size
        arguments, _ = both_spellings(recipe, device, m=m, n=n, k=k, bias=F32)
        assert_same_bits(multiply(**arguments), arguments["bias"].expand(m, n))


@pytest.mark.parametrize("act_quant", ["token", "group", "tensor"])
def test_zero_and_tiny_rows_give_finite_results(device, act_quant):
    x = torch.zeros(2, 256, device=device)
    x[1] = 1e-38
    y = multiply(x, normal((8, 256), E4M3, device), act_quant=act_quant)
    assert y.isfinite().all()
    assert not y[0].any()
