"""What `explain` says of tiled_mm, and which operands the operator copies."""

import re
from dataclasses import replace

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support.data import BF16, F16
from support.kernels import CATALOGUE
from support.tiled import MODES, TiledCase
from support.tiled_suites import ORDERS

BY_NAME = {kernel.name: kernel for kernel in CATALOGUE}
LARGE = TiledCase(4096, 4096, 4096, a_layout="contiguous", b_layout="contiguous")
SHARED = replace(LARGE, m=100, batch=(6,), b_spacing="shared")


def explain(case, op=mirgemm.tiled_mm):
    return mirgemm.explain(op, **case.arguments("meta"), target="h100")


def text_of(plan):
    return " ".join(plan.reasons)


def test_the_named_kernel_gives_the_calls_bits(device):
    arguments = TiledCase(40, 256, 1024).arguments(device)
    plan = mirgemm.explain(mirgemm.tiled_mm, **arguments)
    assert plan.kernel == _kernels.plan(**arguments, op="tiled_mm").kernel
    c = mirgemm.tiled_mm(**arguments)
    with _kernels.forced(plan.kernel):
        assert torch.equal(mirgemm.tiled_mm(**arguments), c)


def test_every_spelling_gets_the_same_plan():
    packet = torch.ops.mirgemm.tiled_mm
    assert explain(LARGE, packet) == explain(LARGE, packet.default) == explain(LARGE)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", ORDERS, ids=lambda order: "-".join(order.values()))
@pytest.mark.parametrize("target", ["h100", "a100"])
def test_every_order_runs_on_tensor_cores(mode, order, target):
    arguments = replace(LARGE, **MODES[mode], **order).arguments("meta")
    kernel = BY_NAME[_kernels.plan(**arguments, op="tiled_mm", target=target).kernel]
    assert kernel.family.startswith("sm90" if target == "h100" else "portable_mma")
    assert kernel.bf16x3 == (mode == "fp32" or (mode, target) == ("tf32", "a100"))


@pytest.mark.parametrize(
    ("fields", "copied", "cause"),
    [
        ({}, "", None),
        (ORDERS[-1], "", None),
        ({"k": 1001}, "ab", "aligned to 16 bytes; a row stride of 1004 in aligned memory"),
        ({"k": 1001, "dtype": BF16, "a_layout": "padded"}, "b", "a row stride of 1008"),
        ({"k": 1}, "", None),
        ({"a_layout": "offset"}, "a", "a contiguous a in aligned memory"),
        ({"b_layout": "columns", "precision": "tf32"}, "b", "TF32 kernels read only rows"),
        ({"b_layout": "columns", "precision": "tf32", "dtype": F16}, "", None),
        ({"batch": (6,), "a_spacing": "interleaved", "b_spacing": "expanded"}, "", None),
        ({"batch": (2, 3), "b_spacing": "interleaved"}, "b", "matrices are not evenly spaced"),
    ],
    ids=str,
)
def test_says_which_operands_are_copied_and_why(fields, copied, cause):
    plan = explain(replace(LARGE, **fields))
    assert (plan.copies_x, plan.copies_w) == ("a" in copied, "b" in copied)
    assert "".join(re.findall(r"(\w) is copied first", text_of(plan))) == copied
    assert cause is None or cause in text_of(plan)


@pytest.mark.parametrize(
    ("fields", "sizes", "copies"),
    [
        ({}, "For M = 600,", False),
        ({"b_spacing": "expanded"}, "For M = 600,", False),
        ({"b_spacing": "expanded", "b_layout": "offset"}, "For M = 600,", False),
        ({"m": 1, "a_spacing": "sliced"}, "For M = 6,", False),
        ({"a_spacing": "sliced"}, "For M = 600,", True),
        ({"m": 1000, "a_spacing": "sliced"}, "For 6 products with M = 1000,", False),
        ({"b_spacing": "dense"}, "For 6 products with M = 100,", False),
    ],
    ids=str,
)
def test_matrices_that_share_b_make_one_product(fields, sizes, copies):
    plan = explain(replace(SHARED, **fields))
    assert plan.reasons[0].startswith(sizes)
    assert plan.copies_x == copies


def test_says_how_float32_is_multiplied():
    tf32 = replace(LARGE, precision="tf32")
    assert "three bfloat16 parts" in text_of(explain(LARGE))
    assert "as TF32" in text_of(explain(tf32))
    assert "float32" not in text_of(explain(replace(LARGE, dtype=BF16)))
    on_cpu = mirgemm.explain(mirgemm.tiled_mm, torch.ones(4, 8), torch.ones(4, 8), precision="tf32")
    assert 'precision="tf32" changes nothing' in text_of(on_cpu)


def test_offers_tf32_and_names_the_kernel_that_would_run():
    tf32 = explain(replace(LARGE, precision="tf32"))
    assert re.search(f'pass precision="tf32".* {tf32.kernel} would run', text_of(explain(LARGE)))
    assert "would run" not in text_of(tf32)


@pytest.mark.parametrize("kernel", ["", "sm90_*_c2", "sm90_swap_ab*_s2", "portable_mma*"])
@pytest.mark.parametrize("mode", MODES)
def test_never_speaks_of_fp8_mms_arguments(kernel, mode):
    with _kernels.forced(kernel):
        plan = explain(replace(LARGE, n=4097, b_layout="strided", **MODES[mode]))
    assert not re.search(r"\b([xwy]|FP8|scales?|quantize\w*)\b", text_of(plan)), plan


def test_an_empty_output_runs_nothing():
    assert explain(TiledCase(4, 8, 16, (0,))).kernel is None


def test_a_bad_call_raises_as_the_operator_does():
    with pytest.raises(RuntimeError, match=r"mirgemm: b must have shape \[\.\.\., N, 8\]"):
        mirgemm.explain(mirgemm.tiled_mm, torch.ones(4, 8), torch.ones(8, 4), target="h100")
