"""A tangent is never dropped, however forward mode was entered."""

import pytest
import torch
from torch.autograd import forward_ad

import mirgemm
from mirgemm._autograd import forward_mode
from support.data import E4M3, F32, normal

pytestmark = pytest.mark.usefixtures("fresh_compiler")

FP8_MM = torch.ops.mirgemm.fp8_mm


@pytest.fixture(autouse=True)
def _no_tangent_was_traced(monkeypatch):
    monkeypatch.setattr(forward_mode, "was_traced", False)


def in_a_with_block(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def between_two_calls(function, x):
    forward_ad.enter_dual_level()
    tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent
    forward_ad.exit_dual_level()
    return tangent


def by_jvp(function, x):
    return torch.func.jvp(function, (x,), (x.cos(),))[1]


def compiled(entry):
    """This back end runs Dynamo's graph as it is, so the operators meet real dual tensors."""
    if entry is between_two_calls and torch.__version__ < "2.16":
        pytest.skip("Dynamo raises for enter_dual_level")
    return torch.compile(entry, backend="eager", fullgraph=True)


@pytest.fixture
def functions():
    """Each takes a float `[4, 16]`."""
    w, b, offsets = normal((2, 16, 16), E4M3, "cpu"), torch.randn(4, 16), torch.tensor([1, 4])
    linear, experts = mirgemm.Fp8Linear(16, 16), mirgemm.Fp8Experts(2, 16, 8, recipe="weight_only")
    index, weights = torch.tensor([[0], [1], [1], [0]]), torch.rand(4, 1)
    return {
        "fp8_mm": lambda x: mirgemm.fp8_mm(x.sin(), w[0], act_quant="token"),
        "by keyword": lambda x: FP8_MM(x=b, w=w[0], bias=x[0]),
        "fp8_grouped_mm": lambda x: mirgemm.fp8_grouped_mm(x, w, offsets),
        "tiled_mm": lambda x: mirgemm.tiled_mm(b, x),
        "Fp8Linear": linear,
        "Fp8Experts": lambda x: experts(x, index, weights),
        "quantize": lambda x: mirgemm.quantize(x)[1],
        "dequantize": lambda x: mirgemm.dequantize(w[0], x[0]),
        "a scale": lambda x: mirgemm.fp8_mm(b, w[0], w_scale=x[0]),
    }


@pytest.mark.parametrize("entry", [in_a_with_block, between_two_calls, by_jvp])
@pytest.mark.parametrize(
    "name", ["fp8_mm", "by keyword", "fp8_grouped_mm", "tiled_mm", "Fp8Linear", "Fp8Experts"]
)
@torch.no_grad()
def test_a_captured_graph_gives_the_tangent(functions, name, entry):
    x, run = normal((4, 16), F32, "cpu"), compiled(entry)
    expected = in_a_with_block(functions[name], x)
    assert expected.any()
    assert not forward_mode.was_traced
    for _ in range(2):
        torch.testing.assert_close(run(functions[name], x), expected)


@pytest.mark.parametrize("name", ["quantize", "dequantize", "a scale"])
def test_a_captured_graph_refuses_a_tangent_that_there_is_no_derivative_for(functions, name):
    with pytest.raises(RuntimeError, match="has no gradient for"):
        compiled(in_a_with_block)(functions[name], normal((4, 16), F32, "cpu"))
    torch._C._exit_dual_level(level=0)  # which the graph did not reach
