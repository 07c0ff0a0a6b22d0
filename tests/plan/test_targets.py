"""Plans for GPUs other than the H100."""

import pytest

import mirgemm
from support.cases import BLOCKS, ROWS, Case
from support.data import BF16, F32
from support.grouped import routed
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
