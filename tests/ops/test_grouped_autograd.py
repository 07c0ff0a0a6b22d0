"""The gradients of fp8_grouped_mm."""

from dataclasses import replace

import pytest
import torch
from torch import func
from torch.utils.flop_counter import FlopCounterMode

import mirgemm
from mirgemm._autograd import grouped_grad_x
from support import reference
from support.cases import BLOCKS
from support.checks import assert_near, assert_same_bits, check_each
from support.data import BF16, E4M3, E5M2, F16, F32, FLOATS, LAYOUTS, SCALE_DTYPES, normal
from support.grouped import routed
from support.grouped_suites import wild_offsets
from support.models import Experts
from support.training import Products

SMALL = routed((5, 0, 20, 3), 200, 300, unrouted=2, x=BF16, out=BF16, bias=BF16)
FORMS = [None, "tensor", "expert", "row", (128, 128), (1, 32), (32, 256), (7, 5), (1000, 1000)]


def in_floats(arguments):
    """The product as a function of x and the bias, in plain PyTorch."""
    w = reference.expert_weights(**arguments)
    rows = reference.expert_rows(arguments["offsets"], len(arguments["x"]))

    def product(x, bias):
        parts = [x[own] @ w[e].T.to(x.dtype) + bias[e] for e, own in enumerate(rows)]
        return torch.cat([*parts, x.new_zeros(len(x) - rows[-1].stop, w.shape[1])])

    return product


def gradients(arguments, grad):
    inputs = {name: arguments[name].detach().requires_grad_() for name in ("x", "bias")}
    y = mirgemm.fp8_grouped_mm(**arguments | inputs)
    return torch.autograd.grad(y, list(inputs.values()), grad)


def check_gradients(case, device, **options):
    arguments = case.arguments(device) | options
    grad = normal((case.m, case.n), case.out, device)
    grad = grad.abs() if case.positive else grad
    inputs = [arguments[name].double().requires_grad_() for name in ("x", "bias")]
    exact = torch.autograd.grad(in_floats(arguments)(*inputs), inputs, grad.double())
    for_x, for_bias = gradients(arguments, grad)
    assert (for_x.dtype, for_bias.dtype) == (case.x, case.bias)
    # On a GPU these sums are those of a forward pass, with its bound.
    assert_near(for_x, exact[0], 3e-4 if (device, case.x) == ("cuda", F32) else None)
    assert_near(for_bias, exact[1])


class TestValues:
    def test_every_scale_form(self, device):
        cases = [
            replace(SMALL, w=w, w_scale=form, divides=divides)
            for form in FORMS
            for w, divides in ((E4M3, False), (E5M2, True))
        ]
        cases += [
            replace(SMALL, w_scale=form, scale_dtype=dtype)
            for form in ("expert", "row", (128, 128))
            for dtype in SCALE_DTYPES
        ]
        check_each(cases, lambda case: check_gradients(case, device))

    def test_every_dtype_and_layout(self, device):
        cases = [replace(SMALL, x=x, out=out, bias=F32) for x in FLOATS for out in FLOATS]
        cases += [replace(case, **BLOCKS) for case in cases]
        cases += [
            replace(SMALL, w_scale=form, w_layout=how, scale_layout=how, offsets_layout=how)
            for how in LAYOUTS
            for form in ("row", (128, 128))
        ]
        check_each(cases, lambda case: check_gradients(case, device))

    @pytest.mark.parametrize("mode", ["token", "group", "tensor", "static"])
    def test_act_quant_passes_straight_through(self, device, mode):
        clipping = {"x_scale": torch.full((4,), 1e-3, device=device)}
        options = clipping if mode == "static" else {"act_amax_limit": 0.5}
        check_gradients(SMALL, device, act_quant=mode, **options)

    def test_sizes_of_zero_and_one(self, device):
        cases = [
            replace(SMALL, m=m, ends=ends, n=n, k=k, w_scale=form, positive=True)
            for m, ends in ((0, (0, 0)), (3, (0, 0)), (3, (3,)), (3, (1, 2)))
            for n, k in ((0, 16), (8, 0), (1, 16), (8, 1))
            for form in ("row", (4, 4))
        ]
        check_each(cases, lambda case: check_gradients(case, device))

    def test_without_experts_the_gradient_is_zero(self, device):
        arguments = replace(SMALL, ends=()).arguments(device)
        for_x, for_bias = gradients(arguments, normal((SMALL.m, SMALL.n), BF16, device))
        assert_same_bits(for_x, torch.zeros_like(arguments["x"]))
        assert for_bias.shape == (0, SMALL.n)

    def test_a_weight_beyond_the_range_of_float16(self, device):
        arguments = replace(SMALL, x=F16, out=F16, w_gain=1e-6).arguments(device)
        grad = normal((SMALL.m, SMALL.n), F16, device, 5000)
        exact = grad[:5].double() @ reference.expert_weights(**arguments)[0]
        assert_near(gradients(arguments, grad)[0][:5], exact)

    def test_float16_with_row_scales_gets_hoppers_kernels(self):
        arguments = replace(SMALL, x=F16, out=F16, w_scale="row").arguments("cpu")
        weight = [arguments[name] for name in ("w", "offsets", "w_scale")]
        grad = normal((SMALL.m, SMALL.n), F16, "cpu")
        with Products() as products:
            grouped_grad_x._grouped_grad_x(grad, *weight, None, False, F16)
        assert [plan.kernel[:5] for plan in products.hopper_plans()] == ["sm90_"]

    def test_slabs_may_end_anywhere(self, device, monkeypatch):
        monkeypatch.setattr(grouped_grad_x, "_SLAB_BYTES", 1)
        cases = [replace(SMALL, w_scale=form, divides=True) for form in FORMS]
        check_each(cases, lambda case: check_gradients(case, device))

    @pytest.mark.parametrize("form", ["row", (128, 128)], ids=str)
    @pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
    def test_nan_in_the_gradient_stays_with_its_expert(self, device, form, dtype):
        arguments = replace(SMALL, x=dtype, out=dtype, w_scale=form).arguments(device)
        grad = normal((SMALL.m, SMALL.n), dtype, device)
        expected_x, expected_bias = gradients(arguments, grad)
        assert not expected_x[-2:].any()
        grad[:5] = grad[-2:] = expected_x[:5] = expected_bias[0] = torch.nan
        for_x, for_bias = gradients(arguments, grad)
        assert_same_bits(for_x, expected_x)
        assert_same_bits(for_bias, expected_bias)

    @pytest.mark.cuda
    def test_offsets_are_mended_as_in_the_forward_pass(self):
        cases = [replace(case, x=BF16, out=BF16) for case in wild_offsets()]
        check_each(cases, lambda case: check_gradients(case, "cuda"))


@pytest.mark.cuda
@pytest.mark.parametrize("form", ["row", (128, 128)], ids=str)
def test_the_backward_pass_never_waits_for_the_gpu(form):
    arguments = replace(SMALL, w_scale=form).arguments("cuda")
    grad = normal((SMALL.m, SMALL.n), BF16, "cuda")
    expected = gradients(arguments, grad)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradients(arguments, grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for actual, before in zip(found, expected, strict=True):
        assert_same_bits(actual, before)


def test_the_weights_are_transposed_a_slab_at_a_time(monkeypatch):
    slabs = []

    def watched(grad, slab, *args, **kwargs):
        slabs.append((slab.shape[1], slab.untyped_storage().nbytes()))
        return mirgemm.fp8_grouped_mm(grad, slab, *args, **kwargs)

    monkeypatch.setattr(grouped_grad_x, "fp8_grouped_mm", watched)
    monkeypatch.setattr(grouped_grad_x, "_SLAB_BYTES", 2**17)
    check_gradients(replace(SMALL, n=128, k=600), "cpu")
    assert slabs == [(256, 2**17), (256, 2**17), (88, 2**17)]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.jacrev(f, (0, 1)),
        lambda f: func.jacfwd(f, (0, 1)),
        lambda f: func.jacrev(func.grad(lambda *args: f(*args).sin().sum(), 1), (0, 1)),
        lambda f: func.jacfwd(func.grad(lambda *args: f(*args).sin().sum(), 1), (0, 1)),
        lambda f: func.jacrev(func.grad(lambda *args: f(*args).sin().sum()), (0, 1)),
    ],
    ids=["reverse", "forward", "twice for bias", "mixed for bias", "twice for x"],
)
def test_other_modes_agree_with_plain_pytorch(device, transform):
    arguments = routed((2, 0, 1), 3, 4, unrouted=1, x=F32, bias=F32).arguments(device)
    inputs = arguments["x"].clone(), arguments["bias"].clone()
    ours = transform(lambda x, bias: mirgemm.fp8_grouped_mm(**arguments | {"x": x, "bias": bias}))
    for actual, expected in zip(
        ours(*inputs), transform(in_floats(arguments))(*inputs), strict=True
    ):
        assert_near(actual, expected, 1e-3)


def test_flops_count_every_row_once_in_each_direction():
    experts, x = Experts("cpu"), normal((7, Experts.WIDTH), BF16, "cpu")
    with FlopCounterMode(display=False) as counter:
        experts(x, torch.tensor([2, 2, 7])).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 7 * Experts.WIDTH**2
