"""A short run of random calls, and whether a long one would see a fault and reach each kernel."""

import pytest
import torch

import mirgemm
from support.data import bits
from support.fuzz.campaign import campaign, kernels_for
from support.fuzz.judging import PLANNERS_CHOICE, check_call, check_repeats


def short_campaign(seed, device, calls):
    return campaign(seed, kernels_for(device), reach=0, calls=calls, largest=2**16)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_match_the_references(device, seed):
    for call, kernels in short_campaign(seed, device, 100):
        check_call(call, kernels, device)


def test_random_calls_repeat_their_bits_on_several_threads(device):
    calls = [(call, PLANNERS_CHOICE) for call, _ in short_campaign("repeats", device, 60)]
    check_repeats(calls, device)


def test_calls_are_found_for_every_gpu_kernel():
    kernels = kernels_for("meta")
    runs = campaign(0, kernels, reach=1, calls=0, largest=2**20)
    assert {name for _, names in runs for name in names} == {kernel.name for kernel in kernels}


def one_wrong_element(y, w):
    y.view(-1)[-1] += y.abs().max()


def a_write_before_an_input(y, w):
    bits(w).as_strided((1,), (1,), w.storage_offset() - 1).zero_()


@pytest.mark.parametrize(
    ("fault", "message"),
    [(one_wrong_element, "1 of .* elements are wrong"), (a_write_before_an_input, "to an input")],
)
def test_a_fault_is_noticed(fault, message, monkeypatch):
    def faulty(**arguments):
        fault(y := torch.ops.mirgemm.fp8_mm(**arguments), arguments["w"])
        return y

    calls = (call for call, names in short_campaign(0, "cpu", 100) if call.op == "fp8_mm" and names)
    monkeypatch.setattr(mirgemm, "fp8_mm", faulty)
    with pytest.raises(AssertionError, match=message):
        check_call(next(calls), [], "cpu")
