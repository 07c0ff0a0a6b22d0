"""The test harness itself catches what it is meant to catch."""

import pytest
import torch

import mirgemm
from support import reference
from support.cases import BLOCKS, Case
from support.checks import assert_accurate, assert_same_bits, check_each
from support.data import BF16, E4M3, F32, FLOATS, FP8S, LAYOUTS, arrange, normal, scales, short_name
from support.poison import poisoned


def test_poison_fills_what_the_cpu_allocator_returns():
    with poisoned():
        storage = torch.UntypedStorage(4096)
    assert torch.tensor([]).set_(storage).isnan().all()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FP8S + FLOATS, ids=short_name)
def test_poison_is_nan_on_the_gpu(dtype):
    with poisoned():
        tensor = torch.empty_strided((5, 7), (7, 1), dtype=dtype, device="cuda")
    assert tensor.float().isnan().all()


@pytest.mark.cuda
def test_poison_reaches_the_output_on_the_gpu():
    arguments = Case(5, 7, 16).arguments("cuda")
    with poisoned(), torch.autograd.profiler.profile(record_shapes=True) as profile:
        mirgemm.fp8_mm(**arguments)
    fills = [event for event in profile.function_events if event.name == "aten::fill_"]
    assert [5, 7] in [fill.input_shapes[0] for fill in fills]


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_one_wrong_element_fails_and_is_located(dtype):
    product = reference.fp8_mm(**Case(300, 400, 1024, **BLOCKS).arguments("cpu"))
    y = product.exact.to(dtype)
    assert_accurate(y, product)
    y[17, 345] += product.exact.std()
    with pytest.raises(AssertionError, match=r"1 of .* in rows 17 and columns 345"):
        assert_accurate(y, product)


def test_a_small_error_everywhere_fails():
    product = reference.fp8_mm(**Case(64, 64, 4096).arguments("cpu"))
    with pytest.raises(AssertionError, match="norm"):
        assert_accurate((product.exact * 1.0004).float(), product)


def test_failures_name_every_case_and_range():
    def check(rows):
        actual = torch.zeros(20, 4)
        actual[rows] = -0.0
        assert_same_bits(actual, torch.zeros(20, 4))

    with pytest.raises(AssertionError, match=r"(?s)2 of 3.*rows 2-4, 9 and columns 0-3.*rows 7 "):
        check_each([[2, 3, 4, 9], [], [7]], check)


def test_the_reference_agrees_with_a_worked_example():
    x = torch.tensor([[1.0, 2.0, -3.0]])
    w = torch.tensor([[1.0, 1.0, 1.0], [2.0, 0.0, 4.0]]).to(E4M3)
    w_scale = torch.tensor([[10.0, 100.0], [0.5, 2.0]])
    exact, magnitude = reference.fp8_mm(x, w, None, w_scale, torch.ones(2), w_block=(1, 2))
    assert exact.tolist() == [[-269, -22]]
    assert magnitude.tolist() == [[331, 26]]

    q, scale = reference.quantize(
        torch.tensor([[448.0, 17.0, 7.0, -3.5, 600.0]]), (1, 2), pow2=True
    )
    assert scale.tolist() == [[1, 1 / 64, 2]]
    assert q.float().tolist() == [[448, 16, 448, -224, 288]]


def test_scale_cells_differ():
    assert scales((4200, 1300), (1, 128), "cpu", F32).unique().numel() == 4200 * 11


@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - {"broadcast"}))
def test_layouts_keep_the_values_and_surround_them_with_nan(layout):
    tensor = normal((2, 3, 5), BF16, "cpu")
    arranged = arrange(tensor, layout)
    assert torch.equal(arranged, tensor)
    storage = torch.tensor([], dtype=BF16).set_(arranged.untyped_storage())
    assert storage.isfinite().sum() == tensor.numel() < storage.numel()
