"""What a launch leaves of the caller's context, and what a profile shows of it."""

import ctypes
from contextlib import contextmanager

import pytest
import torch

import mirgemm
from support.cases import BLOCKS, ROWS, Case, check_case
from support.data import BF16

pytestmark = pytest.mark.cuda


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@contextmanager
def green_context(sms):
    from torch.cuda.green_contexts import GreenContext

    torch.cuda.synchronize()
    green = GreenContext.create(num_sms=sms, device_id=torch.cuda.current_device())
    green.set_context()
    try:
        yield
        torch.cuda.synchronize()
    finally:
        green.pop_context()


def grid_of(case):
    return mirgemm.explain(mirgemm.fp8_mm, **case.arguments("cuda")).grid


@pytest.mark.parametrize(
    "case",
    [Case(2000, 3000, 512, **BLOCKS), Case(3, 256, 8192, **ROWS), Case(70, 900, 384, x=BF16)],
    ids=str,
)
def test_a_green_context_stays_current(case):
    check_case(case, "cuda")
    primary = current_context()
    with green_context(16):
        green = current_context()
        assert green != primary
        check_case(case, "cuda")
        assert current_context() == green
    assert current_context() == primary
    check_case(case, "cuda")


def test_a_plan_is_for_the_sms_of_the_current_context():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    case = Case(4096, 4096, 256, **ROWS)
    with green_context(16):
        assert grid_of(case) <= 16
    assert grid_of(case) > 16


@pytest.mark.parametrize("case", [Case(300, 512, 256, **BLOCKS), Case(9, 40, 50, w_scale=(3, 5))])
def test_a_profile_shows_a_kernel_by_its_name_in_the_catalogue(case):
    arguments = case.arguments("cuda")
    kernel = mirgemm.explain(mirgemm.fp8_mm, **arguments).kernel
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mirgemm.fp8_mm(**arguments)
        torch.cuda.synchronize()
    name = kernel.rpartition("_")[0] if kernel.startswith("sm90") else kernel
    assert [event for event in profile.events() if event.name.startswith(f"mirgemm::{name}(")]
