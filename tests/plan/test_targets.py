"""Plans for GPUs other than the H100, and their results on whichever GPU is there."""

from dataclasses import replace

import pytest

import mirgemm
from mirgemm import _kernels
from support.cases import BLOCKS, ROWS, Case, check_case
from support.data import BF16, F16, F32
from support.grouped import routed
from support.kernels import CATALOGUE, runs_on_this_gpu
from support.tiled import TiledCase

# SMs, and the KiB of shared memory that a block may have.
GPUS = {
    "a100": (108, 163),
    "l40s": (142, 99),
    "rtx4090": (128, 99),
    "rtx5090": (170, 99),
    "b200": (148, 227),
}
CASES = [
    Case(1, 4096, 4096, x=BF16, out=BF16),
    Case(4096, 4096, 4096, **ROWS),
    Case(300, 4096, 4096, **BLOCKS),
    Case(300, 4096, 4096, x=F32),
    Case(300, 520, 1040, w_scale=(3, 5)),
    routed((5, 0, 140, 3), 520, 1040, **BLOCKS),
    TiledCase(300, 520, 1040),
]


def explain(case, target, **options):
    op = getattr(mirgemm, case.op)
    return mirgemm.explain(op, **case.arguments("meta") | options, target=target)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("target", GPUS)
def test_a_plan_fits_its_gpu(target, case):
    plan, (_, shared_kib) = explain(case, target), GPUS[target]
    assert plan.device == target
    assert plan.kernel.startswith("portable")
    assert plan.blocks_per_sm >= 1
    assert plan.blocks_per_sm * (plan.shared_bytes + 1024) <= (shared_kib + 1) * 1024


@pytest.mark.parametrize("target", GPUS)
def test_waves_are_of_the_targets_sms(target):
    plan, (sms, _) = explain(Case(8192, 8192, 4096, x=F32), target), GPUS[target]
    assert plan.waves == -(-plan.grid // (sms * plan.blocks_per_sm))


MANY_ROWS = Case(4096, 4096, 4096, out=BF16)
PATHS = [
    *(
        (target, case, family)
        for target in ("l40s", "rtx4090", "rtx5090")
        for case, family in [
            (MANY_ROWS, "portable_fp8_128x128"),
            (replace(MANY_ROWS, **BLOCKS), "portable_fp8_128x128"),
            (replace(MANY_ROWS, x_scale=(1, 32), w_scale=(1, 32)), "portable_fp8_128x128"),
            (replace(MANY_ROWS, m=128), "portable_fp8_64x64"),
            (routed((900, 0, 1400, 3), 4096, 1040, **BLOCKS), "portable_fp8"),
        ]
    ),
    ("a100", MANY_ROWS, "torch_linear"),
    ("a100", replace(MANY_ROWS, x=BF16, **BLOCKS), "torch_linear"),
    ("a100", replace(MANY_ROWS, x=F16, out=F16), "portable_mma"),
    ("a100", replace(MANY_ROWS, accum="invariant"), "portable_mma"),
    ("b200", MANY_ROWS, "torch_scaled_mm"),
    ("b200", replace(MANY_ROWS, x_scale="tensor", w_scale="tensor"), "torch_scaled_mm"),
    ("b200", replace(MANY_ROWS, **BLOCKS), "torch_linear"),
    ("b200", replace(MANY_ROWS, x=BF16), "torch_linear"),
    *((target, replace(MANY_ROWS, m=1, x=BF16), "portable_stream") for target in GPUS),
]


@pytest.mark.parametrize(("target", "case", "start"), PATHS, ids=str)
def test_each_gpu_takes_the_path_that_suits_it(target, case, start):
    assert explain(case, target).kernel.startswith(start)


@pytest.mark.cuda
@pytest.mark.parametrize(("target", "case"), [path[:2] for path in PATHS], ids=str)
def test_each_gpus_plan_gives_the_right_result(target, case):
    name = explain(case, target).kernel
    (kernel,) = (each for each in CATALOGUE if each.name == name)
    if not runs_on_this_gpu(kernel):
        pytest.skip("is for another GPU")
    with _kernels.forced(kernel.name):
        check_case(case, "cuda")


@pytest.mark.parametrize("case", [*CASES, *(path[1] for path in PATHS)], ids=str)
def test_an_h100_weighs_no_other_gpus_path(case):
    plan = _kernels.plan(**case.arguments("meta"), op=case.op, target="h100")
    suited = [candidate.name for candidate in plan.candidates if candidate.suits]
    assert not [name for name in suited if name.startswith(("torch", "portable_fp8"))]
    assert plan.kernel in suited


def test_explain_says_that_a_product_is_handed_over():
    plan = explain(replace(MANY_ROWS, x=BF16), "b200", act_quant="token")
    assert (plan.kernel, plan.quantizes_x, plan.grid) == ("torch_scaled_mm", "before", 0)
    assert "handed to torch._scaled_mm" in " ".join(plan.reasons)
    reasons = " ".join(explain(replace(MANY_ROWS, x=F16, out=F16), "a100").reasons)
    assert "torch_linear would run" in reasons
