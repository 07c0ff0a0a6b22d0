"""fp8_mm as users call it, with the planner free to choose."""

import itertools
from dataclasses import replace

import pytest
import torch

import mirgemm
from support import reference
from support.cases import BLOCKS, ROWS, Case, check_case, multiply
from support.checks import assert_accurate, assert_same_bits, check_each
from support.data import BF16, E4M3, E5M2, F16, F32, FLOATS, FP8S, normal, scales, short_name
from support.suites import SUITES


def check_cases(cases, device):
    check_each(cases, lambda case: check_case(case, device))


def check_call(*args, **kwargs):
    y = multiply(*args, **kwargs, out_dtype=F32)
    assert_accurate(y, reference.fp8_mm(*args, **kwargs))


@pytest.mark.parametrize(("x", "w"), list(itertools.product(FP8S + FLOATS, FP8S)), ids=short_name)
@pytest.mark.parametrize("suite", ["scale_forms", "outputs", "operand_layouts"])
def test_takes_every_pair_of_operand_types(device, suite, x, w):
    cases = SUITES[suite] if x in FP8S else [replace(c, x_scale=None) for c in SUITES[suite]]
    distinct = {(c.x_scale, c.w_scale, c.x_layout, c.w_layout, c.out, c.bias): c for c in cases}
    check_cases([replace(case, x=x, w=w) for case in distinct.values()], device)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case(512, 96, 1368, w_layout="contiguous"), id="rows aligned to 8 bytes"),
        pytest.param(Case(16, 96, 3420, w_layout="contiguous"), id="rows aligned to 4 bytes"),
        pytest.param(Case(4, 576, 7168, **BLOCKS), id="partial last block of rows"),
        pytest.param(Case(256, 256, 192, **BLOCKS), id="partial last block of columns"),
        pytest.param(Case(40, 46, 64, x_layout="offset", w_layout="offset"), id="storage offset 1"),
        pytest.param(Case(512, 512, 512, x_layout="padded"), id="windows on larger tensors"),
        pytest.param(
            Case(140, 300, 128, scale_layout="transposed", **BLOCKS), id="one column of scales"
        ),
        pytest.param(Case(1, 64, 128, x=BF16, w_scale="tensor"), id="tensor scale"),
        pytest.param(Case(1, 64, 128, x=BF16, w_scale=(32, 32)), id="32x32 blocks"),
        pytest.param(Case(1, 65, 132, x=BF16, w_scale=(32, 128)), id="ragged 32x128 blocks"),
    ],
)
def test_needs_no_padding_or_repacking(device, case):
    check_case(case, device)


@pytest.mark.parametrize("x", [E4M3, BF16], ids=short_name)
def test_a_window_ignores_the_values_around_it(device, x):
    x, w = (normal((1024, 1024), dtype, device)[256:768, 512:] for dtype in (x, E4M3))
    assert_same_bits(multiply(x, w), multiply(x.contiguous(), w.contiguous()))


@pytest.mark.parametrize("n", [128, 1])
def test_one_dimensional_scales_go_by_rows(device, n):
    x, w = normal((128, 128), E4M3, device), normal((n, 128), E4M3, device)
    check_call(x, w, *(scales(q.shape, "row", device).flatten() for q in (x, w)))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1, 1)], ids=str)
def test_a_tensor_scale_may_have_any_rank(device, shape):
    x, w = normal((9, 64), E4M3, device), normal((20, 64), E4M3, device)
    check_call(x, w, torch.full(shape, 0.3, device=device), torch.full(shape, 7.0, device=device))


@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("form", ["tensor", "row", (1, 32)], ids=str)
def test_x_may_have_any_rank(device, batch, form):
    x, w = normal((*batch, 80), E4M3, device), normal((20, 80), E4M3, device)
    x_scale = scales(x.shape, form, device)
    if form == "row":
        check_call(x, w, x_scale.squeeze(-1))
    check_call(x, w, x_scale, x_block=form if form == (1, 32) else None)


@pytest.mark.parametrize("x", [E4M3, BF16], ids=short_name)
def test_rows_may_overlap(device, x):
    x, w = (normal(400, dtype, device).unfold(0, 128, 16) for dtype in (x, E4M3))
    check_call(x, w)


@pytest.mark.parametrize("x", [E4M3, BF16], ids=short_name)
def test_columns_may_repeat(device, x):
    x, w = (normal((24, 1), dtype, device).expand(24, 32) for dtype in (x, E4M3))
    check_call(x, w)


@pytest.mark.parametrize(
    ("x", "expected"), [(E4M3, BF16), (E5M2, BF16), (BF16, BF16), (F16, F16), (F32, F32)], ids=str
)
def test_default_out_dtype(device, x, expected):
    y = mirgemm.fp8_mm(normal((2, 16), x, device), normal((3, 16), E4M3, device))
    assert y.dtype == expected


def test_bias_is_added_before_rounding(device):
    # 256 + 1 is no bfloat16, so rounding first would lose the 1 that is left after the bias.
    x = torch.tensor([[256.0, 1.0]], device=device).to(E4M3)
    w = torch.ones(1, 2, device=device).to(E4M3)
    assert multiply(x, w, bias=torch.tensor([-256.0], device=device)).item() == 1


@pytest.mark.parametrize("scaling", [ROWS, BLOCKS], ids=["rows", "blocks"])
@pytest.mark.parametrize("x", [E4M3, BF16], ids=short_name)
@pytest.mark.parametrize("size", [(0, 8, 16), (4, 0, 16), (0, 0, 0), (4, 8, 0), (300, 257, 0)])
def test_empty_operands_give_the_bias(device, size, x, scaling):
    for bias in (None, F32):
        arguments = Case(*size, x=x, bias=bias, **scaling).arguments(device)
        expected = arguments["bias"] if bias else torch.zeros((), device=device)
        assert_same_bits(multiply(**arguments), expected.expand(size[:2]))


def test_leaves_its_arguments_alone(device):
    arguments = Case(9, 40, 300, bias=F32, **BLOCKS).arguments(device)
    before = {name: v.clone() for name, v in arguments.items() if isinstance(v, torch.Tensor)}
    multiply(**arguments)
    for name, copy in before.items():
        assert_same_bits(arguments[name], copy)


def test_ignores_autocast(device):
    x, w = normal((5, 64), F32, device), normal((9, 64), E4M3, device)
    with torch.autocast(device, dtype=BF16):
        y = multiply(x, w)
    assert_same_bits(y, multiply(x, w))


def test_calls_of_one_size_do_not_inherit_each_others_plans(device):
    # The planner remembers its answers by size, and must tell such calls apart.
    changes = [
        {},
        {"w_layout": "offset"},
        {"w_layout": "transposed"},
        {"w_scale": (128, 128)},
        {"w_scale": (16, 32)},
        {"x": BF16, "w_scale": (128, 128), "out": BF16},
        {"x": BF16, "w_scale": (128, 128), "out": F32},
        {"x": F16},
        {"w": E5M2},
    ]
    cases = [Case(600, 512, 512, **change) for change in changes]
    check_each([*cases, *reversed(cases)], lambda case: check_case(case, device))
