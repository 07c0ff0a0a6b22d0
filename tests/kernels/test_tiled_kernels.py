"""Every kernel that takes tiled_mm, forced in turn, against the float64 reference."""

from functools import partial

import pytest
import torch

from support.checks import assert_same_bits
from support.data import F16, F32
from support.kernels import check_with, device_of, each_tiled_kernel, runnable, tiled_kernels
from support.tiled import TiledCase, check_case, multiply
from support.tiled_suites import HARD_SUMS, ORDERS, SUITES, in_its_modes, many_tiles, modes_of


def checker(kernel):
    # The planner leaves portable_fma only the shortest sums.
    return partial(check_case, plain_sums=kernel.family == "portable_fma")


@each_tiled_kernel()
@pytest.mark.parametrize("suite", SUITES)
def test_accuracy(kernel, suite):
    cases = in_its_modes(kernel, *SUITES[suite])
    check_with(kernel, cases, checker(kernel), at_least=10, deal=suite != "depths")


@each_tiled_kernel()
def test_many_tiles(kernel):
    cases = in_its_modes(kernel, *many_tiles(device_of(kernel)))
    check_with(kernel, cases, checker(kernel), at_least=4, deal=True)


@each_tiled_kernel(lambda kernel: "fp32" in modes_of(kernel) and kernel.family != "portable_fma")
def test_float32_keeps_its_bound_on_hard_sums(kernel):
    check_with(kernel, HARD_SUMS, check_case, at_least=len(HARD_SUMS), deal=True)


@pytest.mark.parametrize("suite", [*SUITES, "many_tiles"])
def test_every_suite_exercises_every_gpu_kernel(suite):
    cases, at_least = (SUITES[suite], 10) if suite in SUITES else (many_tiles("cuda"), 4)
    for kernel in tiled_kernels():
        if device_of(kernel) == "cuda":
            assert runnable(kernel, in_its_modes(kernel, *cases), at_least=at_least, device="meta")


@each_tiled_kernel()
def test_small_integers_are_exact(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        a, b = (arguments[name].mul_(20).round_() for name in "ab")
        assert_same_bits(multiply(**arguments) + 0.0, (a.double() @ b.double().mT).float() + 0.0)

    check_with(kernel, in_its_modes(kernel, TiledCase(70, 139, 1100)), check)


@each_tiled_kernel(lambda kernel: modes_of(kernel) != ["tf32"])
def test_the_identity_returns_every_bit(kernel):
    def check(case, device):
        for given, other in "ab", "ba":
            arguments = case.arguments(device)
            values, limits = arguments[given], torch.finfo(case.dtype)
            if case.dtype != F16:
                values.mul_(2.0 ** torch.randint(-70, 120, values.shape, device=device))
            values[3, 5], values[-1, -1] = limits.max, -limits.max
            arguments[other].copy_(torch.eye(case.k, device=device))
            c = multiply(**arguments)
            assert_same_bits((c if given == "a" else c.mT) + 0.0, values.float() + 0.0)  # -0 is 0

    cases = (TiledCase(136, 136, 136, **order) for order in (ORDERS[0], ORDERS[-1]))
    check_with(kernel, in_its_modes(kernel, *cases), check)


@each_tiled_kernel()
def test_nan_and_infinity_stay_in_their_row_or_column(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        clean = multiply(**arguments)
        # The ends of rows and matrices are what a careless edge tile reads from the next one.
        places = [(0, 1, 0), (0, 4, -1), (1, 0, 0), (1, 15, 130), (1, 64, -1), (0, -1, -1)]
        specials = [torch.nan, torch.inf, -torch.inf] * 2
        for name in "ab":
            for place, special in zip(places, specials, strict=True):
                arguments[name][place] = special
        in_a, in_b = (~arguments[name].isfinite().all(-1) for name in "ab")
        spoilt = in_a[:, :, None] | in_b[:, None, :]
        c = multiply(**arguments)
        assert_same_bits(c.masked_fill(spoilt, 0), clean.masked_fill(spoilt, 0))
        assert torch.equal(c.isfinite(), ~spoilt)

    case = TiledCase(70, 139, 200, (2,), a_layout="contiguous", b_layout="contiguous")
    check_with(kernel, in_its_modes(kernel, case), check)


@each_tiled_kernel(lambda kernel: modes_of(kernel) != ["tf32"])
def test_a_nan_may_have_any_payload(kernel):
    """One whose upper half alone would be an infinity, and one that rounding would carry to 0."""

    def check(case, device):
        arguments = case.arguments(device)
        integer = torch.int32 if case.dtype == F32 else torch.int16
        infinity = torch.tensor(torch.inf, dtype=case.dtype).view(integer).item()
        for name in "ab":
            arguments[name].view(integer)[:2, 7] = torch.tensor([infinity + 1, -1], dtype=integer)
        c = multiply(**arguments)
        assert c[:2].isnan().all() & c[:, :2].isnan().all() & c[2:, 2:].isfinite().all()

    check_with(kernel, in_its_modes(kernel, TiledCase(9, 9, 40)), check)


@each_tiled_kernel()
def test_repeats_its_bits(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        results = torch.stack([multiply(**arguments) for _ in range(5 if device == "cuda" else 2)])
        assert_same_bits(results, results[0].expand_as(results))

    m, n = (1100, 2100) if device_of(kernel) == "cuda" else (40, 300)
    cases = (TiledCase(m, n, 1500, **order) for order in (ORDERS[0], ORDERS[-1]))
    check_with(kernel, in_its_modes(kernel, *cases), check)
