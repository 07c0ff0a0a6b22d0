"""Tensor and expert parallelism, in two gloo processes on the CPU. support/ holds the checks."""

import pytest
import torch

from support.process import run_python


# One test, as starting the processes takes longer than all of their checks.
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_sharded_layers_agree_with_whole_ones(tmp_path, monkeypatch):
    from support import ranks

    ranks.assert_all_pass(ranks.CHECKS, tmp_path, monkeypatch)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_sharded_experts_agree_with_whole_ones(tmp_path, monkeypatch):
    from support import expert_ranks, ranks

    ranks.assert_all_pass(expert_ranks.CHECKS, tmp_path, monkeypatch)


def test_only_the_styles_need_torch_distributed():
    script = """
        import torch

        torch.distributed.is_available = lambda: False
        import mirgemm

        print(mirgemm.Fp8Linear(4, 2)(torch.ones(4)).shape)
        try:
            import mirgemm.parallel
        except ImportError as error:
            print(error)
    """
    shape, message = run_python(script).stdout.splitlines()
    assert shape == "torch.Size([2])"
    assert "needs a PyTorch that was built with torch.distributed" in message
