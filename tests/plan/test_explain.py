"""`explain`: its facts, its advice and what it refuses."""

import re
from dataclasses import replace

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support.cases import BLOCKS, ROWS, Case
from support.data import BF16, E4M3, E5M2, E8M0, F16, F32
from support.kernels import CATALOGUE

BY_NAME = {kernel.name: kernel for kernel in CATALOGUE}
LARGE = Case(4096, 4096, 4096, out=BF16)
DECODE = Case(1, 8192, 8192, out=BF16)
SMALL = Case(4, 32, 64)


def explain(case, op=mirgemm.fp8_mm, **options):
    return mirgemm.explain(op, **case.arguments("meta") | options, target="h100")


def says(plan, text):
    return any(text in reason for reason in plan.reasons)


def promised_kernels(plan):
    return re.findall(r"(\w+) would run", " ".join(plan.reasons))


@pytest.mark.parametrize(
    "case",
    [LARGE, DECODE, Case(8, 1024, 16384), replace(LARGE, w_layout="offset"), Case(4, 8, 0)],
    ids=str,
)
def test_reports_the_planners_choice(case):
    plan, chosen = explain(case), _kernels.plan(**case.arguments("meta"), target="h100")
    assert (plan.kernel, plan.grid, plan.device) == (chosen.kernel, chosen.blocks, "h100")
    for field in ("tile", "stages", "cluster", "split_k", "shared_bytes"):
        assert getattr(plan, field) == getattr(BY_NAME[plan.kernel], field)


def test_the_named_kernel_gives_the_calls_bits(device):
    arguments = Case(40, 256, 1024, **BLOCKS).arguments(device)
    plan = mirgemm.explain(mirgemm.fp8_mm, **arguments)
    assert plan.device == str(arguments["x"].device)
    assert plan.kernel == _kernels.plan(**arguments).kernel
    y = mirgemm.fp8_mm(**arguments)
    with _kernels.forced(plan.kernel):
        assert torch.equal(mirgemm.fp8_mm(**arguments), y)


@pytest.mark.parametrize(
    ("kernel", "grid", "waves"),
    [
        ("sm90_128x256_e4m3_e4m3_epilogue_c1", 132, 4),
        ("sm90_128x256_e4m3_e4m3_epilogue_c2", 132, 4),
        ("sm90_swap_ab_32x64_e4m3_e4m3_epilogue_b2_s2", 16384, 63),
        ("portable_fma*", 4096, 8),
    ],
)
def test_counts_waves(kernel, grid, waves):
    with _kernels.forced(kernel):
        plan = explain(LARGE)
    assert (plan.grid, plan.waves) == (grid, waves)


def test_says_what_bounds_the_call():
    assert explain(LARGE).bound == "arithmetic"
    assert explain(DECODE).bound == "memory"


@pytest.mark.parametrize(
    ("kernel", "fields", "cause"),
    [
        ("sm90_128x*", {}, None),
        ("sm90_128x*", {"out": F32}, None),
        ("sm90_128x*", {"n": 4097}, "N = 4097 gives it rows of 8194 bytes"),
        ("sm90_swap_ab_64x*_c1", {}, None),
        ("sm90_swap_ab_64x*_c1", {"out": F32}, "only 16-bit results"),
        ("sm90_swap_ab_64x*_s2", {}, "only part of a tile"),
        ("sm90_swap_ab_16x*_c1", {}, "only 16 by 64"),
    ],
    ids=str,
)
def test_says_how_y_is_stored(kernel, fields, cause):
    with _kernels.forced(kernel):
        plan = explain(replace(LARGE, **fields))
    assert plan.store == ("direct" if cause else "tma")
    assert says(plan, cause) if cause else not says(plan, "without TMA")


@pytest.mark.parametrize("m", [1, 4096])
@pytest.mark.parametrize("w_layout", ["padded", "offset"])
def test_says_who_loads_w(m, w_layout):
    plan = explain(replace(LARGE, m=m, w_layout=w_layout))
    assert bool(says(plan, "threads load w")) == (w_layout == "offset")
    assert bool(says(plan, "TMA feeds")) == (w_layout == "padded")


def test_says_when_x_is_widened():
    fine = replace(LARGE, x_scale=(1, 32), w_scale=(1, 32))
    assert says(explain(replace(fine, scale_dtype=E8M0)), "dequantized to bfloat16")
    assert not says(explain(fine), "dequantized to bfloat16")


def test_says_where_x_is_quantized():
    assert explain(Case(1, 6144, 4096, x=BF16), act_quant="token").quantizes_x == "inside"
    assert explain(Case(64, 6144, 4096, x=BF16), act_quant="token").quantizes_x == "before"
    assert explain(Case(1, 6144, 4096, x=BF16)).quantizes_x is None


@pytest.mark.parametrize(
    ("fields", "act_quant", "copies"),
    [
        ({}, "none", False),
        ({"x_layout": "transposed"}, "none", True),
        ({"k": 65}, "none", True),
        ({"k": 65, "x_layout": "padded"}, "none", False),
        ({"x": BF16, "x_layout": "transposed"}, "token", False),
        ({"x": BF16, "x_layout": "transposed", "batch": (3,)}, "token", True),
        ({"batch": (3,), "scale_layout": "transposed"}, "none", False),
    ],
    ids=str,
)
def test_says_whether_x_is_copied(fields, act_quant, copies):
    plan = explain(replace(SMALL, **fields), act_quant=act_quant)
    assert plan.copies_x == says(plan, "x is copied first") == copies


class TestAdvice:
    @pytest.mark.parametrize(
        ("fields", "advice", "cure"),
        [
            (
                {"k": 3420, "w_layout": "contiguous"},
                "K = 3420 is not a multiple of 16, so TMA cannot read w; "
                "pad its rows to 3424 bytes",
                {"w_layout": "padded"},
            ),
            ({"w_layout": "offset"}, "w starts at byte 1", {"w_layout": "contiguous"}),
            ({"w_layout": "transposed"}, "stride of 4096 along K", {"w_layout": "contiguous"}),
            ({"w_layout": "broadcast"}, "rows of w overlap", {"w_layout": "contiguous"}),
            ({"x_scale": (1, 32)}, "x changes every 32 of K", {"x_scale": (1, 128)}),
            ({"w_scale": (1, 128)}, "make w_block 128 high", {"w_scale": (128, 128)}),
            ({"x": F32}, "cast it to bfloat16", {"x": BF16}),
            ({"m": 128, "w": E5M2}, "quantize it to e4m3", {"w": E4M3}),
            ({"m": 1, "n": 512, "accum": "invariant"}, 'use accum="precise"', {"accum": "precise"}),
            (
                {"x": F16, "out": F16, **BLOCKS},
                "use bfloat16 for x and out_dtype",
                {"x": BF16, "out": BF16},
            ),
            (
                {"w_layout": "offset", "w_scale": (3, 5)},
                "make w_block 128 wide",
                {"w_layout": "contiguous", "w_scale": (128, 128)},
            ),
        ],
        ids=str,
    )
    def test_following_it_gives_the_promised_kernel(self, fields, advice, cure):
        case = replace(LARGE, **fields)
        plan = explain(case)
        assert says(plan, advice), plan
        assert explain(replace(case, **cure)).kernel in promised_kernels(plan), plan

    def test_names_every_obstacle_of_the_faster_kernel(self):
        plan = explain(replace(LARGE, w_layout="offset", w_scale=(1, 32)))
        for advice in ("contiguous copy of w", "128 wide", "128 high"):
            assert says(plan, advice), plan

    @pytest.mark.parametrize(
        "case", [LARGE, DECODE, replace(LARGE, accum="invariant", **ROWS)], ids=str
    )
    def test_a_call_with_nothing_to_gain_gets_none(self, case):
        assert promised_kernels(explain(case)) == []


class TestOperators:
    def test_every_spelling_gets_the_same_plan(self):
        packet = torch.ops.mirgemm.fp8_mm
        assert explain(LARGE, packet) == explain(LARGE, packet.default) == explain(LARGE)

    def test_scaled_mm_gets_the_plan_of_its_product(self):
        case = replace(LARGE, **BLOCKS)
        x, w, x_scale, w_scale, *_ = case.arguments("meta").values()
        arguments = mirgemm.scaled_mm, x, w.t(), x_scale, w_scale.t()
        assert mirgemm.explain(*arguments, out_dtype=BF16, target="h100") == explain(case)
        assert says(mirgemm.explain(*arguments, target="h100"), "saturate to FP8")

    def test_scaled_mm_leaves_out_alone(self):
        x, scale, out = torch.ones(4, 16).to(E4M3), torch.ones(()), torch.empty(0)
        assert says(mirgemm.explain(mirgemm.scaled_mm, x, x.t(), scale, scale, out=out), "to out")
        assert out.shape == (0,)

    @pytest.mark.parametrize(
        "op", [mirgemm.quantize, torch.ops.mirgemm.dequantize.default, torch.mm, "fp8_mm", None]
    )
    def test_others_are_refused(self, op):
        with pytest.raises(RuntimeError, match="op must be a matrix product"):
            mirgemm.explain(op, torch.ones(4, 4))


@pytest.mark.parametrize(
    "mistake",
    [{"act_quant": "row"}, {"w_block": (0, 8)}, {"bias": torch.ones(3)}, {"w": torch.ones(32, 64)}],
    ids=lambda mistake: next(iter(mistake)),
)
@pytest.mark.parametrize("target", [None, "h100"])
def test_a_bad_call_raises_as_the_operator_does(mistake, target):
    arguments = SMALL.arguments("cpu") | mistake
    with pytest.raises(RuntimeError) as expected:
        mirgemm.fp8_mm(**arguments)
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
        mirgemm.explain(mirgemm.fp8_mm, **arguments, target=target)


def test_an_unknown_keyword_or_target_is_refused():
    with pytest.raises(TypeError, match="block_size"):
        explain(SMALL, block_size=128)
    with pytest.raises(RuntimeError, match="target must be"):
        mirgemm.explain(mirgemm.fp8_mm, **SMALL.arguments("meta"), target="tpu")


@pytest.mark.parametrize("size", [(0, 8, 16), (8, 0, 16)], ids=str)
def test_an_empty_output_runs_nothing(size):
    plan = explain(Case(*size))
    assert (plan.kernel, plan.grid) == (None, 0)
    assert str(plan) == "No kernel on h100\n- The output is empty, so nothing runs."


def test_cpu_tensors_get_a_cpu_kernel_unless_there_is_a_target():
    arguments = replace(SMALL, x=BF16).arguments("cpu")
    arguments["x"].requires_grad_()
    plan = mirgemm.explain(mirgemm.fp8_mm, **arguments)
    assert plan.kernel.startswith("cpu_")
    assert (plan.grid, plan.blocks_per_sm, plan.bound) == (0, 0, None)
    assert "SM" not in str(plan)
    on_h100 = mirgemm.explain(mirgemm.fp8_mm, **arguments, target="h100")
    assert on_h100 == explain(replace(SMALL, x=BF16))


def test_meta_tensors_without_a_target_get_this_machines_plan():
    plan = mirgemm.explain(mirgemm.fp8_mm, **SMALL.arguments("meta"))
    assert plan == mirgemm.explain(mirgemm.fp8_mm, **SMALL.arguments(plan.device))


def test_prints_a_short_report():
    plan = explain(LARGE)
    lines = str(plan).splitlines()
    assert lines[0] == f"{plan.kernel} on h100"
    assert f"{plan.shared_bytes} bytes of shared memory, 1 per SM" in str(plan)
    assert len(lines) < 20
    assert max(map(len, lines)) <= 100
