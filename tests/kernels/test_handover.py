"""The two paths that hand a product to PyTorch, forced on whichever device is there."""

import itertools
from dataclasses import replace

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support import fused, reference
from support.cases import BLOCKS, Case, check_case, multiply
from support.checks import assert_accurate, assert_same_bits, check_each
from support.data import BF16, E4M3, E5M2, E8M0, F16, F32, LAYOUTS
from support.grouped import routed
from support.kernels import HANDED_OVER, runs_on_this_gpu
from support.samples import gated_call

BASE = Case(37, 80, 272, out=BF16)
BOTH = [
    *(replace(BASE, m=m) for m in (1, 16, 300)),
    *(
        replace(BASE, x_scale=x, w_scale=w)
        for x, w in itertools.product((None, "tensor", "row"), repeat=2)
    ),
    *(replace(BASE, scale_dtype=dtype) for dtype in (BF16, F16, E8M0)),
    *(replace(BASE, scale_layout=layout, bias=BF16, bias_layout=layout) for layout in LAYOUTS),
    *(replace(BASE, x_layout=layout) for layout in LAYOUTS),
    *(replace(BASE, bias=dtype) for dtype in (F16, F32)),
    replace(BASE, batch=(2, 3), divides=True),
    replace(BASE, x_scale="tensor", w_scale="tensor", divides=True, scale_layout="offset"),
    replace(BASE, k=16384, positive=True),
]
CASES = {
    "torch_scaled_mm": BOTH,
    "torch_linear": [
        *BOTH,
        *(replace(BASE, x=BF16, w_layout=layout, bias=BF16) for layout in LAYOUTS),
        *(replace(BASE, w_scale=block) for block in [(128, 128), (1, 32), (3, 5)]),
        *(
            replace(BASE, m=m, n=264, k=k, **BLOCKS)
            for m, k in [(37, 264), (90, 1040), (701, 1040)]
        ),
        replace(BASE, x_scale="tensor", w_scale=(32, 4096), divides=True),
        replace(BASE, x=E5M2, w=E5M2),
    ],
}


def cpu_takes_row_scales():
    x, scale = torch.ones(16, 16).to(E4M3), torch.ones(16, 1)
    try:
        torch._scaled_mm(x, x.mT, scale, scale.mT, out_dtype=BF16)
    except RuntimeError:
        return False
    return True


@pytest.fixture(params=HANDED_OVER, ids=lambda kernel: kernel.name)
def path(request, device):
    if device == "cuda" and not runs_on_this_gpu(request.param):
        pytest.skip("is for another GPU")
    if (device, request.param.name) == ("cpu", "torch_scaled_mm") and not cpu_takes_row_scales():
        pytest.skip("this PyTorch's stand-in for a CPU takes only tensor scales")
    with _kernels.forced(request.param.name):
        yield request.param.name


def test_results(path, device):
    check_each(CASES[path], lambda case: check_case(case, device))


@pytest.mark.parametrize("w_rows", [(), (80,)], ids=["tensor", "equal rows"])
def test_one_scale_for_each_operand_biases_no_result(path, device, w_rows):
    arguments = replace(BASE, m=256).arguments(device)

    def check(value):
        scale = torch.tensor(value, device=device)
        call = arguments | {"x_scale": scale, "w_scale": scale.expand(w_rows)}
        assert_accurate(multiply(**call), reference.fp8_mm(**call))

    check_each([0.01272193, *torch.linspace(0.01, 0.02, 200).tolist()], check)


@pytest.mark.parametrize("mode", ["token", "tensor"])
def test_a_float_x_is_quantized_first(path, device, mode):
    arguments = replace(BASE, x=BF16, bias=BF16).arguments(device) | {"act_quant": mode}
    exact = reference.fp8_mm(**reference.quantized_beforehand(arguments))
    assert_accurate(multiply(**arguments), exact)


@pytest.mark.parametrize("up", ["apart", "merged"])
def test_a_fused_product_finishes_in_a_pass_of_its_own(path, device, up):
    call = gated_call(BASE, device, up, BF16) | {"activation": "silu"}
    fused.CHECKS["fp8_fused_mm"]([mirgemm.fp8_fused_mm(**call)], call)


@pytest.mark.parametrize("w_scale", ["row", (96, 128)], ids=str)
def test_a_large_weight_is_dequantized_in_pieces(device, w_scale):
    case = Case(8, 4104, 8192, x=BF16, w_scale=w_scale, bias=BF16, out=BF16)
    arguments = case.arguments(device)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        _kernels.forced("torch_linear"),
        torch.profiler.profile(activities=activities, record_shapes=True) as profile,
    ):
        y = multiply(**arguments)
    assert_accurate(y, reference.fp8_mm(**arguments))
    rows = [event.input_shapes[1][0] for event in profile.events() if event.name == "aten::linear"]
    assert len(rows) == 2
    assert sum(rows) == case.n


def test_nan_in_one_token_reaches_no_other(path, device):
    # With AMX, PyTorch's stand-in for a CPU reads into the next row unless 32 divides K.
    arguments = (replace(BASE, k=288) if device == "cpu" else BASE).arguments(device)
    clean = multiply(**arguments)
    arguments["x"].view(torch.uint8)[5, 7] = 0x7F
    y = multiply(**arguments)
    assert y.isnan().any(1).nonzero().flatten().tolist() == [5]
    assert_same_bits(y[6:], clean[6:])


def test_autocast_and_inference_mode_change_no_bit(path, device):
    if (path, device) == ("torch_scaled_mm", "cpu"):
        pytest.skip("PyTorch's stand-in for a CPU heeds autocast, and is never planned")
    arguments = replace(BASE, bias=F32).arguments(device)
    expected = multiply(**arguments)
    with torch.autocast(device, dtype=F16), torch.inference_mode():
        assert_same_bits(multiply(**arguments), expected)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_graph_can_capture_it(path, device):
    arguments = replace(BASE, bias=F32, divides=True).arguments(device)
    expected = mirgemm.fp8_mm(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = mirgemm.fp8_mm(**arguments)
    graph.replay()
    assert_same_bits(y, expected)


@pytest.mark.parametrize(
    ("case", "obstacle"),
    [
        (replace(BASE, out=F32), "writes only bfloat16"),
        (replace(BASE, out=F16), "writes only bfloat16"),
        (replace(BASE, accum="invariant"), "invariant"),
        (replace(BASE, n=84), "multiples of"),
        (routed((5, 3), 80, 272, out=BF16), "routed rows"),
    ],
    ids=str,
)
def test_what_would_break_a_promise_is_not_handed_over(case, obstacle):
    plan = _kernels.plan(**case.arguments("meta"), op=case.op, target="b200")
    verdicts = [each.obstacle for each in plan.candidates if each.name.startswith("torch")]
    assert len(verdicts) == 2
    assert all(obstacle in verdict for verdict in verdicts)
