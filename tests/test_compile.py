"""torch.compile and torch.export."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mirgemm
from support.checks import assert_same_bits
from support.data import BF16, E4M3, normal


def frozen(*tensors):
    return torch.nn.ParameterList(torch.nn.Parameter(t, requires_grad=False) for t in tensors)


class Layers(torch.nn.Module):
    """Uses each operator, with nothing between them that a compiler could round otherwise."""

    def __init__(self, device):
        super().__init__()
        self.first = frozen(*mirgemm.quantize(normal((256, 384), BF16, device), (128, 128)))
        self.second = frozen(
            *mirgemm.quantize(normal((40, 256), BF16, device)), normal(40, BF16, device)
        )

    def forward(self, x):
        (w1, w1_scale), (w2, w2_scale, bias) = self.first, self.second
        hidden = mirgemm.fp8_mm(x, w1, w_scale=w1_scale, w_block=(128, 128), act_quant="group")
        q, scale = torch.ops.mirgemm.quantize(hidden, amax_limit=50.0)
        y = torch.ops.mirgemm.fp8_mm(q, w2, scale, w2_scale, bias, accum="invariant")
        return y, mirgemm.dequantize(q, scale)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_like_eager(compiled, eager, *args):
    for actual, expected in zip(compiled(*args), eager(*args), strict=True):
        assert_same_bits(actual, expected)


def test_inductor_serves_every_m_with_one_graph(device):
    layers, counter = Layers(device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(layers, backend=counter, fullgraph=True, dynamic=True)
    for m in (2, 3, 16, 129, 256, 4096):
        assert_like_eager(compiled, layers, normal((m, 384), BF16, device))
    assert counter.frame_count == 1


@pytest.mark.cuda
def test_reduce_overhead_replays_on_new_inputs():
    layers = Layers("cuda")
    compiled = torch.compile(layers, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # warm-up, capture and replays
        assert_like_eager(compiled, layers, normal((16, 384), BF16, "cuda"))


def test_m_may_depend_on_data():
    layers = Layers("cpu")

    def on_chosen_rows(x, chosen):
        return layers(x[chosen])

    compiled = torch.compile(on_chosen_rows, backend="aot_eager", fullgraph=True)
    x = normal((9, 384), BF16, "cpu")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for count in (5, 1, 0):
            assert_like_eager(compiled, on_chosen_rows, x, torch.arange(9) < count)


def test_scales_of_different_ranks_go_together():
    def product(x, w, x_scale, w_scale):
        return (mirgemm.fp8_mm(x, w, x_scale, w_scale),)

    x, w = normal((3, 32), E4M3, "cpu"), normal((8, 32), E4M3, "cpu")
    compiled = torch.compile(product, backend="aot_eager", fullgraph=True)
    assert_like_eager(compiled, product, x, w, torch.tensor(0.5), torch.tensor([3.0]))


def test_a_bad_call_is_refused_while_tracing():
    x, w = normal((3, 32), BF16, "cpu"), normal((8, 31), E4M3, "cpu")
    compiled = torch.compile(mirgemm.fp8_mm, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"mirgemm: x must have shape \[\.\.\., 31\]"):
        compiled(x, w)


def test_exports_with_an_unbounded_dimension():
    layers = Layers("cpu")
    program = torch.export.export(
        layers, (normal((5, 384), BF16, "cpu"),), dynamic_shapes=({0: torch.export.Dim("m")},)
    )
    for m in (1, 300):
        assert_like_eager(program.module(), layers, normal((m, 384), BF16, "cpu"))
