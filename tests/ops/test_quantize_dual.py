"""`quantize_dual`, bit for bit, and its forms that are fused with SwiGLU."""

from itertools import accumulate, product

import pytest
import torch

import mirgemm
from support.checks import assert_same_bits, check_each
from support.data import BF16, F16, F32, FLOATS, LAYOUTS, arrange, normal
from support.poison import poisoned
from support.wgrad import GROUP, SQUARE, WANTED, check_quantize_dual, check_swiglu

FORMS = {
    "row": {},
    "group": {"block": GROUP},
    "tensor": {"per_tensor": True},
    "square": {"block": SQUARE},
}
every_form = pytest.mark.parametrize("form", FORMS)
routed_forms = pytest.mark.parametrize("form", ["row", "group", "tensor"])


def check(x, form, **options):
    arguments = {"x": x, **FORMS[form], **options}
    with poisoned():
        results = mirgemm.quantize_dual(**arguments)
    check_quantize_dual(results, arguments)


def uneven(shape, device, dtype=BF16):
    """Each row and each column has a magnitude of its own."""
    *_, rows, cols = shape
    gains = normal((rows, 1), F32, device).exp() * normal(cols, F32, device).exp()
    return (normal(shape, F32, device) * gains).to(dtype)


@every_form
def test_any_size(device, form):
    shapes = [(1, 1), (128, 128), (129, 127), (1001, 200), (16, 1030), (2300, 264), (3, 130, 264)]
    empty = [(0, 5), (5, 0), (0, 3, 5), (2, 0, 5)]
    cases = list(product(shapes + empty, WANTED))
    check_each(cases, lambda case: check(uneven(case[0], device), form, **case[1]))


@every_form
def test_any_dtype_and_layout(device, form):
    def check_case(case):
        shape, dtype, layout = case
        check(arrange(uneven(shape, device, dtype), layout), form)

    check_each(list(product([(140, 261), (2, 140, 136)], FLOATS, LAYOUTS)), check_case)


@every_form
def test_it_gives_the_bits_of_quantize(device, form):
    x, options = uneven((272, 400), device), FORMS[form]
    expected = *mirgemm.quantize(x, **options), *mirgemm.quantize(x.T, **options)
    for ours, theirs in zip(mirgemm.quantize_dual(x, **options), expected, strict=True):
        assert_same_bits(ours, theirs)


@every_form
def test_special_values(device, form):
    x = uneven((260, 260), device, F32)
    x[3, 7], x[140, 9], x[9, 141] = torch.nan, torch.inf, -torch.inf
    x[20], x[:, 21], x[128:256, 128:256], x[30], x[:, 31] = 0, -0.0, 0, torch.nan, 1e-40
    check_each(FLOATS, lambda dtype: check(x.to(dtype), form))


@pytest.mark.parametrize("wanted", WANTED, ids=str)
def test_a_given_scale_saturates(device, wanted):
    scale = torch.full((), 0.01, device=device)
    shapes = [(150, 200), (2, 150, 40), (0, 8)]
    check_each(shapes, lambda shape: check(uneven(shape, device), "row", scale=scale, **wanted))


@routed_forms
def test_any_routing(device, form):
    def check_case(counts):
        *ends, rows = accumulate(counts)  # the last rows are for no expert
        check(uneven((rows, 136), device), form, offsets=torch.tensor(ends, device=device))

    routings = [(0, 0), (0, 0, 9), (1, 0), (128, 128, 0), (0, 1001, 0, 0), (900, 1, 0, 3, 150)]
    # The last two fill all of the transpose.
    check_each([*routings, (*range(70), 0), (129, 1, 257, 0), (1, 1, 1, 129)], check_case)


@routed_forms
def test_rows_are_gathered(device, form):
    x, index = uneven((50, 200), device), torch.randint(-2, 53, (600,), device=device)[::2]
    check(x, form, index=index)
    check(x, form, index=index, offsets=torch.tensor([7, 290], device=device), transposed=False)
    check(x[:0], form, index=index)
    check(x, form, index=index, as_is=False)
    check(x, form, index=index, offsets=torch.tensor([7, 7, 290], device=device).int())


@pytest.mark.cuda
@routed_forms
def test_a_gpu_mends_bad_offsets(form):
    check(uneven((300, 40), "cuda"), form, offsets=torch.tensor([-5, 140, 20, 2**40, 7]).cuda())


def test_a_cpu_refuses_them():
    offsets, index = torch.tensor([2, 5]), torch.zeros(4, dtype=torch.int64)
    with pytest.raises(RuntimeError, match=r"in \[0, 4\], as index has that many rows, got 5"):
        mirgemm.quantize_dual(torch.ones(9, 8), offsets=offsets, index=index)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(40, 1400, 2100), (70_000, 130), (130, 70_000)], ids=str)
def test_a_transpose_of_more_tiles_than_run_at_once(shape):
    check(uneven(shape, "cuda"), "row", as_is=False)


def test_a_transpose_alone_of_any_height(device):
    """A cluster holds up to 16 tiles, two in each block, if their rows are aligned."""

    def check_case(case):
        rows, dtype, layout = case
        x = uneven((2, rows, 136), device, F32)
        x[1, -1, 7], x[0, 0, 9], x[0, rows // 2, 130], x[:, :, 5] = torch.inf, -torch.inf, 6e4, 0
        x[1, :, 6] = torch.nan
        check(arrange(x.to(dtype), layout), "row", as_is=False)

    heights = product([*range(1, 2100, 127), 256, 2048, 2049], [BF16], [None])
    check_each([*heights, *product([700], FLOATS, LAYOUTS)], check_case)
    check(uneven((700, 136), device)[:, :131], "row", as_is=False)


OPERANDS = {
    "swiglu": ("gate", "up"),
    "swiglu_grad": ("grad", "gate", "up"),
    "merged_swiglu_grad": ("grad", "gate", "up"),
}


def run_swiglu(op, arguments):
    with poisoned():
        return getattr(mirgemm, f"{op}_quantize_dual")(**arguments)


@every_form
@pytest.mark.parametrize("op", OPERANDS)
class TestSwiglu:
    def test_any_size_dtype_and_layout(self, device, form, op):
        def check_case(case):
            shape, dtype, layout, transposed = case
            call = {name: arrange(normal(shape, dtype, device, 3), layout) for name in OPERANDS[op]}
            call |= FORMS[form] | {"transposed": transposed}
            if op == "merged_swiglu_grad":
                call["recomputes"] = shape != (128, 128)
            check_swiglu(run_swiglu(op, call), call)

        shapes = [(1, 1), (128, 128), (129, 127), (2300, 264), (16, 1030), (0, 5), (5, 0)]
        sized = product(shapes, [BF16], [None], [True, False])
        check_each([*sized, *product([(140, 261)], [BF16, F16], LAYOUTS, [True])], check_case)

    def test_a_nan_stays_where_it_is(self, device, form, op):
        operands = {name: normal((140, 136), BF16, device) for name in OPERANDS[op]}
        operands["gate"][130, 7], operands[OPERANDS[op][0]][3, 9] = torch.nan, torch.inf
        results, places = run_swiglu(op, operands | FORMS[form]), [[3, 9], [130, 7]]
        if op == "merged_swiglu_grad":
            *results, of_weights, _, _ = results
            assert of_weights.isfinite().logical_not().nonzero().tolist() == [[3], [130]]
            places = [[3, 9], [3, 256 + 9], [130, 7], [130, 256 + 7]]
        for q, q_t in zip(results[::4], results[2::4], strict=True):
            for codes in q, q_t.T:
                assert codes.float().isnan().nonzero().tolist() == places
        assert all(scale.isfinite().all() for scale in results[1::2])


@routed_forms
@pytest.mark.parametrize("op", ["swiglu", "merged_swiglu_grad"])
def test_a_swiglu_of_routed_rows_with_weights(device, form, op):
    def check_case(case):
        (*ends, rows), cols = accumulate(case[0]), case[1]
        # What lies after a row must not reach its weight's gradient.
        wide = {name: normal((rows, 272), BF16, device, 3) for name in OPERANDS[op]}
        for each in wide.values():
            each[:, cols:] = torch.nan
        call = {name: each[:, :cols] for name, each in wide.items()} | FORMS[form]
        call["offsets"] = torch.tensor(ends, device=device)
        call["row_weights"] = normal(2 * rows, BF16, device)[::2]
        if op == "merged_swiglu_grad":
            call["recomputes"] = True
        check_swiglu(run_swiglu(op, call), call)

    routings = [(0, 0), (0, 0, 9), (128, 128, 0), (900, 1, 0, 3, 150), (129, 1, 257, 0)]
    check_each(list(product(routings, [256, 131, 8])), check_case)
