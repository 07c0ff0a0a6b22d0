"""fp8_multi_mm, fp8_fused_mm and fp8_fused_mm_quantize, against float64."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import mirgemm
from support import fused
from support.cases import BLOCKS, Case
from support.checks import assert_near, assert_same_bits, assert_within, check_each
from support.data import BF16, E4M3, E5M2, F16, F32, FLOATS, LAYOUTS, arrange, normal
from support.poison import poisoned
from support.samples import as_tuple, gated_call, multi_call

RECIPES = {
    "rows": ({}, {}),
    "blocks": (BLOCKS, {}),
    "mx": ({"x_scale": (1, 32), "w_scale": (1, 32)}, {}),
    "weight-only": ({"x": F16, "w": E5M2, "divides": True, "out": F16}, {}),
    "token": ({"x": BF16, "out": BF16, "x_layout": "transposed"}, {"act_quant": "token"}),
    "group": ({"x": BF16, "out": BF16, **BLOCKS}, {"act_quant": "group"}),
}
every_recipe = pytest.mark.parametrize(("case", "options"), RECIPES.values(), ids=RECIPES)
SIZES = (1, 256, 512), (37, 200, 264), (300, 67, 131), (0, 8, 16), (3, 0, 16), (3, 8, 0)


def check(name, call):
    with poisoned():
        results = getattr(mirgemm, name)(**call)
    fused.CHECKS[name](as_tuple(results), call)


@every_recipe
def test_weights_that_share_x(device, case, options):
    def check_case(sizes):
        m, n, k = sizes
        cases = (
            Case(m, n, k, bias=F32, **case),
            Case(m, 0, k, **case),
            Case(m, 130, k, w_layout="transposed", **case),
            Case(m, 64, k, bias=BF16, **case),
        )
        check("fp8_multi_mm", multi_call(cases, device) | options)

    check_each(SIZES, check_case)


def test_each_weight_has_its_own_form_of_scale(device):
    forms = "row", None, "tensor"
    call = multi_call([Case(5, 24, 64, (2,), w_scale=form) for form in forms], device)
    check("fp8_multi_mm", call)
    check("fp8_multi_mm", call | {"w_scale": (), "bias": ()})


@pytest.mark.parametrize("act_quant", ["none", "token", "tensor"])
def test_one_weight_gives_the_bits_of_fp8_mm(device, act_quant):
    call = Case(5, 24, 200, x=BF16, bias=F32).arguments(device) | {"act_quant": act_quant}
    listed = call | {name: [call[name]] for name in ("w", "w_scale", "bias")}
    assert_same_bits(*mirgemm.fp8_multi_mm(**listed), mirgemm.fp8_mm(**call))
    assert_same_bits(mirgemm.fp8_fused_mm(**call), mirgemm.fp8_mm(**call))


@every_recipe
@pytest.mark.parametrize("name", ["fp8_fused_mm", "fp8_fused_mm_quantize"])
def test_every_kind_of_gate(device, name, case, options):
    activations = itertools.cycle(fused.ACTIVATIONS)

    def check_case(each):
        sizes, up = each
        for residual in (None, BF16):
            call = gated_call(Case(*sizes, bias=F32, **case), device, up, residual)
            check(name, call | options | {"activation": next(activations)})
        next(activations)

    check_each(list(itertools.product(SIZES, (None, "apart", "merged"))), check_case)


@pytest.mark.parametrize("name", ["fp8_fused_mm", "fp8_fused_mm_quantize"])
def test_a_residual_of_any_type_and_layout(device, name):
    call = gated_call(Case(5, 40, 64, (2,), out=BF16), device, None, F32)

    def check_case(case):
        dtype, layout = case
        check(name, call | {"residual": arrange(call["residual"].to(dtype), layout)})

    check_each(list(itertools.product(FLOATS, LAYOUTS)), check_case)


@pytest.mark.parametrize("sizes", [(3, 5000, 64), (1100, 1000, 64), (3, 21, 64)], ids=str)
def test_the_options_of_the_fp8_result(device, sizes):
    call = gated_call(Case(*sizes, out=BF16), device, "merged", F32) | {"activation": "silu"}
    stored = torch.tensor([0.01], device=device)
    options = (
        {},
        {"out_block": (1, 128), "out_pow2": True},
        {"out_amax_limit": 0.5},
        {"out_scale": stored},
    )
    check_each(options, lambda each: check("fp8_fused_mm_quantize", call | each))


def activate(x, activation):
    """Through a product that is exact: zero, plus a bias."""
    ones = torch.ones(len(x), 16, device=x.device)
    rows = torch.zeros(16, device=x.device).to(E4M3)
    return mirgemm.fp8_fused_mm(rows, ones.to(E4M3), bias=x, activation=activation, out_dtype=F32)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_an_activation_is_accurate_everywhere(device, activation):
    magnitudes = torch.cat([torch.linspace(0, 20, 4001), torch.logspace(-30, 38, 1000)]).to(device)
    x = torch.cat([magnitudes, -magnitudes])
    y, exact = activate(x, activation), fused.ACTIVATIONS[activation](x.double())
    assert_within(y, exact, 2**-21 * x.abs())
    tail = (x < 0) & (x > -6)
    assert_within(y[tail], exact[tail], 2**-11 * exact[tail].abs())

    special = activate(torch.tensor([torch.inf, -torch.inf, torch.nan], device=device), activation)
    assert special[0] == torch.inf
    assert special[1:].isnan().all()


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_fusing_loses_no_accuracy(device, dtype):
    call = gated_call(Case(64, 256, 256, x=dtype, out=dtype), device, "apart", dtype)
    call["activation"] = "silu"
    gate = mirgemm.fp8_mm(call["x"], call["w"], None, call["w_scale"])
    up = mirgemm.fp8_mm(call["x"], call["up"], None, call["up_scale"])
    apart = torch.nn.functional.silu(gate) * up + call["residual"]
    exact = fused.fused_product(call).exact
    assert (mirgemm.fp8_fused_mm(**call) - exact).norm() <= (apart - exact).norm()


@pytest.mark.parametrize("name", ["fp8_fused_mm", "fp8_fused_mm_quantize"])
def test_a_nan_reaches_no_other_token(device, name):
    call = gated_call(Case(4, 64, 128, x=BF16, out=BF16), device, "apart", BF16)
    call |= {"activation": "gelu", "act_quant": "token"}
    clean = as_tuple(getattr(mirgemm, name)(**call))
    call["x"][1, 5] = call["residual"][3, 7] = torch.nan
    spoiled = as_tuple(getattr(mirgemm, name)(**call))
    for actual, expected in zip(spoiled, clean, strict=True):
        assert_same_bits(actual[::2], expected[::2])
    assert spoiled[0].float().isnan().sum(-1).tolist() == [0, 64, 0, 1]


@pytest.mark.parametrize("transform", ["backward", "jvp", "compiled"])
@pytest.mark.usefixtures("fresh_compiler")
def test_several_weights_have_the_derivatives_of_separate_products(transform):
    call = multi_call([Case(5, n, 64, x=F32, bias=F32) for n in (24, 8, 16)], "cpu")
    w, w_scale = call["w"], call["w_scale"]

    # One result has no bias, and one goes unused.
    def together(x, bias):
        return tuple(mirgemm.fp8_multi_mm(x, w, None, w_scale, [None, bias, None])[:2])

    def apart(x, bias):
        return tuple(
            mirgemm.fp8_mm(x, w[i], None, w_scale[i], b) for i, b in enumerate([None, bias])
        )

    inputs = call["x"].requires_grad_(), call["bias"][1].requires_grad_()

    def derivatives(function):
        if transform == "jvp":
            only_bias = torch.func.jvp(lambda b: function(inputs[0], b), inputs[1:], inputs[1:])[1]
            return *torch.func.jvp(function, inputs, inputs)[1], *only_bias
        if transform == "compiled":
            function = torch.compile(function, backend="aot_eager", fullgraph=True)
        return torch.autograd.grad(sum(y.square().sum() for y in function(*inputs)), inputs)

    for actual, expected in zip(derivatives(together), derivatives(apart), strict=True):
        assert_near(actual, expected)


def test_flops_count_every_weight():
    x, w = normal((2, 3, 32), BF16, "cpu"), normal((8, 32), E4M3, "cpu")
    calls = {
        8 + 4: lambda: mirgemm.fp8_multi_mm(x, [w, w[:4]]),
        8: lambda: mirgemm.fp8_fused_mm(x, w, merged=True),
        8 + 8: lambda: mirgemm.fp8_fused_mm_quantize(x, w, up=w),
    }
    for rows, call in calls.items():
        with FlopCounterMode(display=False) as counter:
            call()
        assert counter.get_total_flops() == 2 * 6 * rows * 32
