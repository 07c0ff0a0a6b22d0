"""tiled_mm with the kernels that the planner chooses: its accuracy, and the calls that it takes."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import mirgemm
from support.checks import assert_same_bits, check_each
from support.data import BF16, F16, F32, FLOATS, normal, short_name
from support.process import cpu_threads
from support.tiled import DATA, MODES, Expected, TiledCase, check_case, multiply
from support.tiled_suites import ORDERS, SUITES

DENSE = {"a_layout": "contiguous", "b_layout": "contiguous"}
each_mode = pytest.mark.parametrize("mode", MODES)


def check_all(cases, device, mode="fp32"):
    check_each([replace(case, **MODES[mode]) for case in cases], lambda c: check_case(c, device))


class TestFloat32:
    """`Expected` holds each result to twice the error of torch.mm."""

    @pytest.mark.parametrize("data", DATA)
    def test_any_depth(self, device, data):
        depths = (1, 2, 3, 7, 16, 64, 129, 512, 2000, 4096)
        check_all([TiledCase(96, 80, k, data=data, **DENSE) for k in depths], device)

    @pytest.mark.parametrize("data", ["normal", "positive", "constant"])
    def test_long_sums_with_few_outputs_or_one_row(self, device, data):
        sizes = [(16, 16, 2**17), (1, 256, 2**14), (256, 1, 2**14)]
        if device == "cuda":
            sizes += [(16, 16, 2**21), (1, 1024, 2**16), (1024, 1024, 2**16)]
        check_all([TiledCase(*size, data=data, **DENSE) for size in sizes], device)

    @pytest.mark.parametrize("data", ["normal", "positive", "wide"])
    def test_cubes_in_every_order(self, device, data):
        sizes = (512, 1024, 2048, 4096) if device == "cuda" else (300,)
        check_all([TiledCase(s, s, s, data=data, **o) for s, o in product(sizes, ORDERS)], device)

    def test_a_rows_size_does_not_change_its_digits(self, device):
        a, b = normal((100, 700), F32, device), normal((90, 700), F32, device)
        a_gain, b_gain = (
            torch.tensor([[2.0 ** (row % 61 - 30)] for row in range(len(t))], device=device)
            for t in (a, b)
        )
        assert_same_bits(multiply(a * a_gain, b * b_gain), multiply(a, b) * a_gain * b_gain.mT)

    def test_is_not_finite_just_where_torch_is_not(self, device):
        a, b = normal((70, 300), F32, device), normal((90, 300), F32, device).clamp(-1, 1) / 2
        a[0, 3], a[1, 299], a[2, 0], b[0, 100] = torch.inf, -torch.inf, torch.nan, torch.inf
        b[1, 3] = 0  # meets an infinity
        a[3, 7] = torch.finfo(F32).max  # fits, except with this:
        b[2, 7] = 1.5
        a[4], b[3] = 1e20, 1e17  # each term fits, and their sum does not
        c = multiply(a, b)
        assert torch.equal(c.isfinite(), (a @ b.mT).isfinite())
        assert c[3:, 1:].isfinite().sum() == 67 * 89 - 3  # and a[3] with b[3]

    def test_ignores_the_global_matmul_precision(self, device):
        a, b = normal((70, 300), F32, device), normal((90, 300), F32, device)
        expected = multiply(a, b)
        torch.set_float32_matmul_precision("medium")
        try:
            assert_same_bits(multiply(a, b), expected)
        finally:
            torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("mode", ["tf32", "bf16", "f16"])
def test_other_modes_sum_in_float32(device, mode):
    cases = [
        TiledCase(96, 80, k, out=out, data=data, **DENSE)
        for k, out, data in product((1, 64, 4096), FLOATS, ("normal", "positive"))
    ]
    check_all(cases, device, mode)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=short_name)
def test_16_bit_operands_ignore_precision(device, dtype):
    arguments = TiledCase(70, 90, 300, dtype=dtype, **ORDERS[-1]).arguments(device)
    assert_same_bits(multiply(**arguments | {"precision": "tf32"}), multiply(**arguments))


def test_float16_sums_may_leave_its_range(device):
    a = torch.full((4, 64), 100.0, dtype=F16, device=device)
    assert (multiply(a, a, out_dtype=F32) == 640_000).all()
    assert (multiply(a, -a) == -torch.inf).all()


@each_mode
@pytest.mark.parametrize("suite", SUITES)
def test_every_suite(device, suite, mode):
    check_all(SUITES[suite], device, mode)


@each_mode
def test_rows_too_short_to_pad(device, mode):
    cases = [
        TiledCase(70, 90, k, batch, a_layout=layout, b_layout=layout, b_spacing=spacing)
        for k, layout in product((1, 2, 3, 4), ("contiguous", "transposed"))
        for batch, spacing in (((), "dense"), ((2, 3), "dense"), ((2, 3), "shared"))
    ]
    check_all(cases, device, mode)


@each_mode
def test_an_expanded_b_may_need_a_copy(device, mode):
    layouts = ("offset", "transposed", "strided")
    cases = [TiledCase(9, 70, 51, (2, 3), b_layout=how, b_spacing="expanded") for how in layouts]
    check_all(cases, device, mode)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_is_matmul_with_a_transposed_b(device, dtype):
    a, b = normal((2, 33, 50), dtype, device), normal((50, 21), dtype, device)
    Expected(a, b.mT).check(mirgemm.tiled_mm(a, b.mT))
    Expected(a, a).check(mirgemm.tiled_mm(a, a))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((0, 8), (5, 8)),
        ((3, 8), (0, 8)),
        ((3, 0), (5, 0)),
        ((0, 3, 8), (5, 8)),
        ((2, 0, 3, 8), (2, 0, 5, 8)),
        ((2, 3, 0), (5, 0)),
        ((2, 3, 0), (2, 5, 0)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=short_name)
def test_empty_operands_give_nothing_or_zeros(device, a, b, dtype):
    a, b = normal(a, dtype, device), normal(b, dtype, device)
    assert_same_bits(multiply(a, b), a.new_zeros(*a.shape[:-1], b.shape[-2]))


def test_a_negated_view_is_read_as_its_values(device):
    a, b = normal((9, 40), F32, device), normal((7, 40), F32, device)
    assert_same_bits(multiply(torch._neg_view(a), b), multiply(-a, b))


@pytest.mark.parametrize("case", [TiledCase(300, 200, 600), TiledCase(5, 70, 600, (7,))], ids=str)
def test_the_number_of_cpu_threads_changes_no_bit(case):
    arguments = case.arguments("cpu")
    with cpu_threads(1):
        expected = multiply(**arguments)
    with cpu_threads(5):
        assert_same_bits(multiply(**arguments), expected)
