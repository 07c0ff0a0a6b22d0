"""Devices, and what happens to CUDA tests on a machine without a GPU."""

import os

# Spinning threads make thousands of small operations crawl when cores are shared, as under xdist.
# OpenMP reads this as PyTorch loads it.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

pytest.register_assert_rewrite("support")

collect_ignore = ["long", "serving"]  # they have make targets of their own


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        if os.environ.get("MIRGEMM_REQUIRE_GPU") == "1":
            pytest.fail("MIRGEMM_REQUIRE_GPU=1, but PyTorch finds no GPU", pytrace=False)
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _same_data_in_any_order():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    """PyTorch's cache of traced graphs does not notice a change in a fake or a derivative."""
    torch.compiler.reset()
    # A compiled layer leaves its pass in this setting.
    without_passes = torch._inductor.config.patch(post_grad_custom_pre_pass=None)
    with torch._functorch.config.patch(enable_autograd_cache=False), without_passes:
        yield


@pytest.fixture
def unfused(monkeypatch):
    """For comparing bits with a model whose hooks or adapters keep its modules from being fused."""
    monkeypatch.setattr("mirgemm._eager.diversion._is_plain_inference", lambda x: False)
