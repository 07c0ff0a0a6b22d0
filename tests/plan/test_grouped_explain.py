"""What `explain` says of fp8_grouped_mm."""

from dataclasses import replace

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support.cases import BLOCKS, ROWS
from support.checks import assert_same_bits
from support.data import BF16, F16
from support.grouped import routed
from support.kernels import CATALOGUE

BY_NAME = {kernel.name: kernel for kernel in CATALOGUE}
FEW = routed([4] * 32, 4096, 7168, out=BF16, w_layout="contiguous")
MANY = routed([2048] * 8, 7168, 2048, out=BF16, w_layout="contiguous")


def explain(case, op=mirgemm.fp8_grouped_mm, **options):
    return mirgemm.explain(op, **case.arguments("meta") | options, target="h100")


def text_of(plan):
    return " ".join(plan.reasons)


def test_the_named_kernel_gives_the_calls_bits(device):
    arguments = routed((40, 0, 3), 256, 1024).arguments(device)
    plan = mirgemm.explain(mirgemm.fp8_grouped_mm, **arguments)
    y = mirgemm.fp8_grouped_mm(**arguments)
    with _kernels.forced(plan.kernel):
        assert_same_bits(mirgemm.fp8_grouped_mm(**arguments), y)


def test_every_spelling_gets_the_same_plan():
    packet = torch.ops.mirgemm.fp8_grouped_mm
    assert explain(FEW, packet) == explain(FEW, packet.default) == explain(FEW)


def test_the_offsets_do_not_change_the_plan(device):
    cases = (routed(sizes, 64, 64) for sizes in ((90, 0, 0), (30, 30, 30)))
    skewed, even = (mirgemm.explain(mirgemm.fp8_grouped_mm, **c.arguments(device)) for c in cases)
    assert skewed == even


@pytest.mark.parametrize("fields", [ROWS, BLOCKS, {"x": BF16}, {"x": F16, **BLOCKS}], ids=str)
@pytest.mark.parametrize(
    ("case", "bound"), [(FEW, "memory"), (MANY, "arithmetic")], ids=["few", "many"]
)
def test_hopper_takes_all_experts_in_one_persistent_launch(case, bound, fields):
    plan = explain(replace(case, **fields))
    assert BY_NAME[plan.kernel].grouped
    assert plan.grid <= 132 * plan.blocks_per_sm
    assert (plan.bound, plan.copies_w) == (bound, False)


def test_the_reasons_say_which_routing_they_assume():
    text = text_of(explain(routed([1] * 8 + [0] * 248, 512, 256)))
    assert "For E = 256, T = 8, N = 512 and K = 256" in text
    assert "routed at random, which would reach about 8 of the experts" in text


def test_x_is_quantized_before_the_kernel():
    plan = explain(replace(FEW, x=BF16, x_layout="offset"), act_quant="token")
    assert plan.quantizes_x == "before"
    assert "cannot quantize" not in text_of(plan)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"expert_layout": "skewed"}, "The experts of w are 14680065 bytes apart"),
        ({"expert_layout": "columns"}, "w has a stride of 7200 along K"),
        ({"n": 7167, "k": 2044}, "pad its rows to 2048 bytes"),
    ],
)
def test_advice_leads_back_to_hoppers_kernels(fields, advice):
    plan = explain(replace(MANY, **fields))
    assert plan.kernel.startswith("portable")
    assert advice in text_of(plan)
    assert "_grouped_" in plan.reasons[-1]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (routed((0, 0), 8, 16), "The output is empty"),
        (routed((), 0, 16, unrouted=3), "The output is empty"),
        (routed((), 8, 16, unrouted=3), "There are no experts"),
    ],
    ids=str,
)
def test_some_calls_need_no_kernel(case, reason):
    plan = explain(case)
    assert plan.kernel is None
    assert text_of(plan).startswith(reason)


@pytest.mark.parametrize(("rows", "family"), [(1, "cpu_dot"), (200, "cpu_panel")])
def test_a_cpu_chooses_by_the_rows_of_one_expert(rows, family):
    plan = mirgemm.explain(mirgemm.fp8_grouped_mm, **routed([rows] * 64, 64, 1024).arguments("cpu"))
    assert BY_NAME[plan.kernel].family == family
