"""`fp8_wgrad`, against float64."""

from itertools import accumulate, product

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import mirgemm
from mirgemm import _kernels
from support import wgrad
from support.checks import assert_accurate, assert_same_bits, check_each
from support.data import BF16, E4M3, F32, FLOATS, LAYOUTS, arrange, normal, scales
from support.poison import poisoned

FORMS = {"row": "row", "block": wgrad.GROUP, "tensor": "tensor"}
every_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture(
    params=[
        pytest.param(("cpu", ""), id="cpu"),
        pytest.param(("cuda", ""), id="cuda", marks=pytest.mark.cuda),
        pytest.param(("cuda", "portable_*"), id="cuda-portable", marks=pytest.mark.cuda),
    ]
)
def device(request):
    name, kernels = request.param
    with _kernels.forced(kernels):
        yield name


def call(n, k, t, form, device, counts=None):
    """Without `counts` it is dense. Every cell of a scale has its own value."""
    arguments = {"block": wgrad.GROUP if form == "block" else None}
    experts = (len(counts),) if counts and form == "row" else ()
    for name, rows in ("grad", n), ("x", k):
        arguments[f"{name}_t"] = normal((rows, t), E4M3, device, 32)
        arguments[f"{name}_scale"] = scales((*experts, rows, t), FORMS[form], device, F32, 1 / 32)
    if counts:
        arguments["offsets"] = torch.tensor(list(accumulate(counts)), device=device)
    return arguments


def check(arguments):
    with poisoned():
        y = mirgemm.fp8_wgrad(**arguments)
    wgrad.check_fp8_wgrad([y], arguments)
    assert_accurate(y, wgrad.fp8_wgrad(**arguments))
    assert_same_bits(mirgemm.fp8_wgrad(**arguments), y)


@every_form
def test_any_size_and_result(device, form):
    def check_case(case):
        (n, k, t), dtype, is_routed = case
        check(call(n, k, t, form, device, [t] if is_routed else None) | {"out_dtype": dtype})

    sizes = [(1, 1, 1), (128, 256, 128), (130, 67, 1001), (300, 520, 700), (5, 8, 0), (0, 8, 16)]
    check_each(list(product(sizes, FLOATS, (False, True))), check_case)


@every_form
def test_any_routing(device, form):
    routings = [(0,), (0, 0, 9), (128, 128), (0, 1001, 0), (600, 1, 0, 3), (0, 1, 130) * 30]

    def check_case(counts):
        t = sum(count + -count % 128 for count in counts) + 128
        check(call(136, 72, t, form, device, counts))

    check_each(routings, check_case)


@every_form
def test_steps_beyond_the_operands_are_left_out(device, form):
    check(call(40, 72, 300, form, device, (1, 1, 140, 1)))


@every_form
def test_any_layout(device, form):
    def check_case(case):
        name, layout = case
        arguments = call(40, 72, 520, form, device, (130, 0, 140))
        check(arguments | {name: arrange(arguments[name], layout)})

    check_each(list(product(["grad_t", "x_t", "grad_scale", "x_scale"], LAYOUTS)), check_case)


@pytest.mark.cuda
@every_form
def test_more_tiles_than_the_gpu_runs_at_once(form):
    counts = torch.randint(0, 3, (40,)).mul(torch.randint(1, 300, (40,))).tolist()
    check(call(520, 776, sum(counts) + 40 * 128, form, "cuda", counts))
    for dtype in BF16, F32:
        check(call(4100, 4040, 1100, form, "cuda") | {"out_dtype": dtype})


@pytest.mark.cuda
@pytest.mark.parametrize("kernels", ["", "portable_*"])
def test_a_gpu_mends_bad_offsets(kernels):
    offsets = torch.tensor([-5, 140, 20, 2**40, 7], device="cuda")
    with _kernels.forced(kernels):
        check(call(40, 72, 640, "block", "cuda") | {"offsets": offsets})


def test_a_cpu_refuses_them():
    with pytest.raises(
        RuntimeError, match=r"in \[0, 16\], as grad_t has that many columns, got 17"
    ):
        mirgemm.fp8_wgrad(**call(8, 8, 16, "row", "cpu", [17]))


def test_its_operations_are_counted():
    with FlopCounterMode(display=False) as counter:
        mirgemm.fp8_wgrad(**call(3, 5, 256, "row", "cpu", [1, 1]))
    assert counter.get_total_flops() == 2 * 3 * 5 * 256
