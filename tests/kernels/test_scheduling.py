"""Tile counters and stream-K: the same bits whichever block takes a tile, and whenever it does."""

import pytest
import torch

from benchmarks.contention import Holder
from mirgemm import _kernels
from support.cases import BLOCKS, ROWS, Case, check_case, multiply
from support.checks import assert_same_bits
from support.data import BF16
from support.grouped import routed

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
        reason="needs a Hopper GPU",
    ),
]

# On an H100 the last waves of these are a few tiles, half of a wave, and most of one.
CALLS = {
    "several waves": ("sm90_128x256_e4m3_e4m3_k_loop_c2", Case(2900, 4400, 1100, **BLOCKS)),
    "ping-pong": ("*128x176_*_pingpong_c1", Case(4000, 2500, 1100, accum="fast", **ROWS)),
    "many parts": ("sm90_128x256_e4m3_e4m3_k_loop_k2", Case(300, 500, 16000, **BLOCKS)),
    "two parts": ("sm90_128x128_e4m3_e4m3_epilogue_k1", Case(1700, 1790, 4100, **ROWS)),
    "long and short": ("sm90_128x112_e4m3_e4m3_k_loop_k2", Case(1980, 1560, 6000, **BLOCKS)),
    "parts and ends": ("sm90_128x256_e4m3_e4m3_k_loop_deep_k1", Case(250, 7100, 16300, **BLOCKS)),
    "parts behind stores": (
        "sm90_128x192_e4m3_e4m3_k_loop_k2",
        Case(777, 8200, 5400, out=BF16, **BLOCKS),
    ),
    "folded": ("sm90_128x192_e4m3_e4m3_epilogue_c2", Case(777, 9000, 1100, **ROWS)),
    "folded bursts": ("sm90_128x128_e4m3_e4m3_k_loop_deep_k2", Case(2330, 2100, 1400, **BLOCKS)),
    "swap-AB": ("sm90_swap_ab_160x128_e4m3_e4m3_epilogue_k2", Case(777, 6000, 3000, out=BF16)),
    "half a fragment": (
        "sm90_swap_ab_104x128_e4m3_e4m3_epilogue_k1",
        Case(300, 1500, 9000, **ROWS),
    ),
    "weight-only": ("sm90_swap_ab_192x192_bf16_e4m3_epilogue_k1", Case(700, 7000, 1500, x=BF16)),
    "grouped": ("*128x128_*_grouped_c1", routed((900, 0, 2500, 40), 1300, 900, unrouted=3001)),
}
each_call = pytest.mark.parametrize(("kernel", "case"), CALLS.values(), ids=CALLS)


@each_call
def test_is_accurate(kernel, case):
    with _kernels.forced(kernel):
        check_case(case, "cuda")


@each_call
def test_ends_with_the_same_bits_while_some_sms_are_held(kernel, case):
    arguments, holder = case.arguments("cuda"), Holder()
    with _kernels.forced(kernel):
        expected = multiply(**arguments)
        results = [multiply(**arguments) for _ in range(5)]  # so that the memory is there
        results.clear()
        with holder.holding():
            results = [multiply(**arguments) for _ in range(5)]
    holder.check()
    for result in results:
        assert_same_bits(result, expected)


@each_call
def test_a_launch_leaves_its_counters_fit_for_the_next(kernel, case):
    """A graph's replays find their scratch memory just as the last one left it."""
    arguments, op = case.arguments("cuda"), getattr(torch.ops.mirgemm, case.op)
    with _kernels.forced(kernel):
        expected = op(**arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = [op(**arguments) for _ in range(3)]
    for _ in range(10):
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        for result in results:
            assert_same_bits(result, expected)
