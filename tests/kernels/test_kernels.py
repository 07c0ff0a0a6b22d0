"""Every catalogued kernel, forced in turn, against the float64 reference."""

import itertools
from dataclasses import replace

import pytest
import torch

from support import reference
from support.cases import BLOCKS, ROWS, Case, check_case, multiply
from support.checks import assert_accurate, assert_same_bits
from support.data import BF16, E4M3, E8M0, F16, F32, FLOATS, FP8S, bits, every_byte
from support.kernels import check_with, device_of, each_kernel, in_all_types, is_hopper, typed_for
from support.suites import SUITES, many_tiles


@each_kernel()
@pytest.mark.parametrize("suite", SUITES)
def test_accuracy(kernel, suite):
    if kernel.is_fast and suite == "long_sums":
        pytest.skip("fast kernels take no long K")
    check_with(kernel, typed_for(kernel, SUITES[suite]), check_case, at_least=3, deal=True)


@each_kernel()
def test_many_tiles(kernel):
    cases = typed_for(kernel, many_tiles(device_of(kernel)))
    check_with(kernel, cases, check_case, at_least=3, deal=True)


@each_kernel()
def test_decodes_every_byte_exactly(kernel):
    def check(case, device):
        for coded, other in ("wx", "xw") if case.x in FP8S else ("wx",):
            codes = every_byte(getattr(case, coded), device)
            # One code in each row, each in a column of its own, against ones.
            diagonal = torch.diag(bits(codes)).view(codes.dtype)
            ones = torch.ones(256, 256, device=device).to(getattr(case, other))
            operands = {coded: diagonal, other: ones}
            if kernel.w_is_transposed:
                operands["w"] = operands["w"].mT  # which is symmetric
            y = multiply(**operands, out_dtype=case.out, accum=case.accum)
            expected = codes.float().to(case.out).expand(256, 256)
            assert_same_bits(y + 0.0, (expected if coded == "w" else expected.T) + 0.0)  # -0 is 0

    check_with(kernel, in_all_types(kernel, Case(256, 256, 256, x_scale=None, w_scale=None)), check)


@each_kernel(lambda kernel: kernel.x in ("bf16", "f16") and not kernel.w_is_transposed)
def test_large_weights_cost_their_neighbours_no_bits(kernel):
    """FP8 tensor cores keep few bits below a sum's largest term, and may convert the weights."""

    def check(case, device):
        codes = every_byte(case.w, device).float().nan_to_num(0, 0, 0)
        w = torch.full((256, 256), torch.finfo(case.w).max, device=device)
        w = w.diagonal_scatter(codes).to(case.w)
        y = multiply(x=torch.eye(256, dtype=case.x, device=device), w=w, out_dtype=case.out)
        assert_same_bits(y + 0.0, w.to(case.out) + 0.0)  # -0 is 0

    check_with(kernel, in_all_types(kernel, Case(256, 256, 256, x_scale=None, w_scale=None)), check)


@each_kernel()
def test_ones_reveal_the_scales_of_each_output(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        for name in "xw":
            arguments[name].copy_(torch.ones((), device=device))
        exact = reference.fp8_mm(**arguments).exact
        # Sums of ones are exact, so a scale from the nearest wrong cell is far outside this bound.
        rtol = 1e-4 if case.out == F32 else 2**-7
        torch.testing.assert_close(multiply(**arguments).double(), exact, rtol=rtol, atol=0)

    cases = Case(256, 128, 128), Case(256, 384, 384, **BLOCKS)
    check_with(kernel, in_all_types(kernel, *cases), check)


@each_kernel(lambda kernel: kernel.x in (None, "e4m3", "e5m2"))
def test_tiny_scales_are_not_multiplied_together(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        for name in "xw":
            arguments[name].copy_(torch.full((), 448.0, device=device))
            arguments[f"{name}_scale"].fill_(1.3 * 2.0**-74)  # the square is nearly 0 in float32
        exact = reference.fp8_mm(**arguments).exact
        torch.testing.assert_close(multiply(**arguments).double(), exact, rtol=1e-3, atol=0)

    # Hopper does multiply block scales together, a limit that docs/numerics.md states.
    scalings = (ROWS,) if is_hopper(kernel) else (ROWS, BLOCKS)
    cases = [Case(20, 70, 256, **scaling) for scaling in scalings]
    fp8_cases = [case for case in in_all_types(kernel, *cases) if case.x in FP8S]
    check_with(kernel, fp8_cases, check)


@each_kernel(lambda kernel: kernel.scaling == "operand" and kernel.is_fine)
def test_mxfp8_is_exact_in_bfloat16(kernel):
    mx = {"x_scale": (1, 32), "w_scale": (1, 32), "scale_dtype": E8M0}
    cases = [
        Case(m, 139, k, x=x, out=out, x_layout=layout, **mx)
        for m, k, layout in ((1, 32, "contiguous"), (300, 1032, "padded"), (70, 512, "transposed"))
        for x in (*FP8S, BF16)
        for out in (F32, BF16)
    ]
    check_with(kernel, cases, check_case, at_least=len(cases))


@each_kernel(lambda kernel: kernel.w_is_transposed)
@pytest.mark.parametrize("suite", ["ragged_edges", "depths", "scale_storage", "many_tiles"])
def test_a_transposed_weight_may_have_a_scale_for_each_column(kernel, suite):
    forms = itertools.cycle([(2**40, 1), (128, 1), (256, 7)])
    cases = [replace(case, w_scale=next(forms)) for case in SUITES.get(suite) or many_tiles("cuda")]
    check_with(kernel, typed_for(kernel, cases), check_case, at_least=len(cases) // 2, deal=True)


@each_kernel(lambda kernel: kernel.w_is_transposed)
def test_a_transposed_weight_is_exact_with_powers_of_two(kernel):
    exact = {"x": BF16, "w_scale": (128, 1), "scale_dtype": E8M0, "w_layout": "padded_columns"}
    cases = [Case(300, n, 1000, out=out, bias=F32, **exact) for n in (264, 261) for out in FLOATS]
    check_with(kernel, cases, check_case, at_least=len(cases))


def spoil(tensor, places):
    """Writes NaN, inf and -inf in turn, and returns a mask of the rows that now hold one."""
    specials = [float("nan")] if tensor.dtype == E4M3 else [float("nan"), torch.inf, -torch.inf]
    codes = bits(torch.tensor(specials).to(tensor.dtype)).tolist()
    spoilt = torch.zeros(len(tensor), dtype=torch.bool, device=tensor.device)
    for turn, (row, col) in enumerate(places):
        bits(tensor)[row, col] = codes[turn % len(codes)]
        spoilt[row] = True
    return spoilt


@each_kernel()
def test_nan_and_infinity_stay_in_their_row_or_column(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        clean = multiply(**arguments)
        # The ends of rows are what a careless partial K step reads from the next or last row.
        places = [(1, 0), (4, -1), (8, 0), (15, 130), (64, -1), (-1, -1)]
        spoilt = spoil(arguments["x"], places)[:, None] | spoil(arguments["w"], places)
        y = multiply(**arguments)
        assert_same_bits(y.masked_fill(spoilt, 0), clean.masked_fill(spoilt, 0))
        assert not y[spoilt].isfinite().any()

    cases = [
        Case(70, 139, k, w_layout="contiguous", **scaling)
        for k in (208, 203)
        for scaling in (ROWS, BLOCKS)
    ]
    check_with(kernel, in_all_types(kernel, *cases), check)


@each_kernel(lambda kernel: kernel.scaling != "operand")  # those write only bfloat16
def test_float16_overflow_gives_infinity(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        product = reference.fp8_mm(**arguments)
        y = multiply(**arguments)
        beyond, within = product.exact.abs() > 66000, product.exact.abs() < 65000
        assert beyond.any()
        assert_same_bits(y[beyond], product.exact[beyond].to(F16))
        assert_accurate(y[within], reference.Product(*(part[within] for part in product)))

    cases = [Case(40, 72, 256, out=F16, w_gain=2.0**15, **scaling) for scaling in (ROWS, BLOCKS)]
    check_with(kernel, typed_for(kernel, cases), check)


@each_kernel()
def test_repeats_its_bits(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        first = multiply(**arguments)
        for _ in range(5 if device == "cuda" else 2):
            assert_same_bits(multiply(**arguments), first)

    m, n = (1100, 2100) if device_of(kernel) == "cuda" else (40, 300)
    cases = [
        Case(m, n, 1500, accum=accum, **scaling)
        for accum in ("precise", "fast")
        for scaling in (ROWS, BLOCKS)
    ]
    check_with(kernel, typed_for(kernel, cases), check)
