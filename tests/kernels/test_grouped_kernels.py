"""Every kernel that takes routed rows, forced in turn, against the float64 reference."""

import pytest
import torch

import mirgemm
from support import reference
from support.cases import BLOCKS, ROWS, check_case, multiply
from support.checks import assert_same_bits
from support.data import BF16, F32, bits
from support.grouped import routed
from support.grouped_suites import MIXED_SIZES, SUITES, many_tiles, tile_edges, wild_offsets
from support.kernels import (
    check_with,
    device_of,
    each_grouped_kernel,
    grouped_kernels,
    is_hopper,
    runnable,
    typed_for,
)

AT_LEAST = 3


def cases_of(suite, kernel):
    if suite == "tile_edges":
        return typed_for(kernel, tile_edges(kernel))
    if suite == "many_tiles":
        return typed_for(kernel, many_tiles(device_of(kernel)))
    return typed_for(kernel, SUITES[suite])


every_suite = pytest.mark.parametrize("suite", ["tile_edges", *SUITES, "many_tiles"])


@each_grouped_kernel()
@every_suite
def test_accuracy(kernel, suite):
    check_with(kernel, cases_of(suite, kernel), check_case, AT_LEAST)


@every_suite
def test_every_suite_exercises_every_gpu_kernel(suite):
    for kernel in grouped_kernels():
        if device_of(kernel) == "cuda":
            assert runnable(kernel, cases_of(suite, kernel), at_least=AT_LEAST, device="meta")


@each_grouped_kernel(lambda kernel: device_of(kernel) == "cuda")
def test_offsets_act_as_their_running_maximum(kernel):
    cases = wild_offsets()
    check_with(kernel, typed_for(kernel, cases), check_case, len(cases))


@each_grouped_kernel(is_hopper)
def test_a_long_call_deals_its_tiles_on_demand(kernel):
    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    def check(case, device):
        check_case(case, device)
        arguments = case.arguments(device)
        before = allocations()
        first = mirgemm.fp8_grouped_mm(**arguments)
        assert allocations() == before + 2, "only a call that draws its tiles has a counter"
        for _ in range(3):
            assert_same_bits(multiply(**arguments), first)

    sizes = (9001, 0, 3, 14000, 65, *[260] * 40, 5000)
    # The last has fewer K steps than a block asks ahead.
    shapes = (1288, 1040, ROWS), (1288, 1040, BLOCKS), (4104, 512, ROWS)
    cases = [routed(sizes, n, k, unrouted=77, out=BF16, **scaling) for n, k, scaling in shapes]
    check_with(kernel, typed_for(kernel, cases), check, at_least=2)


def fill_with_nan(arguments, names, index):
    for name in names:
        if arguments[name] is not None:
            bits(arguments[name])[index] = 0xFF if arguments[name].itemsize == 1 else -1


@each_grouped_kernel()
def test_nan_stays_with_its_expert(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        clean = multiply(**arguments)
        rows = reference.expert_rows(arguments["offsets"], case.m)
        unrouted, spoilt = slice(rows[-1].stop, None), torch.zeros_like(clean, dtype=torch.bool)
        for part in rows[3], unrouted:
            fill_with_nan(arguments, ("x", "x_scale"), part)
        for expert in (1, 5, 6):  # two are empty
            fill_with_nan(arguments, ("w", "w_scale", "bias"), expert)
        spoilt[rows[3]] = spoilt[rows[6]] = True
        assert_same_bits(multiply(**arguments), clean.masked_fill(spoilt, torch.nan))

    cases = [
        routed(MIXED_SIZES, 136, 208, unrouted=9, out=out, bias=F32, w_layout=None, **scaling)
        for out in (F32, BF16)
        for scaling in (ROWS, BLOCKS)
    ]
    check_with(kernel, typed_for(kernel, cases), check, at_least=2)
