"""Fp8Linear under torch.compile and torch.export, and the launches that layers share there."""

import contextlib

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from support.checks import assert_accurate, assert_same_bits
from support.data import BF16, F16, F32, normal
from support.graphs import Recorder, compiled, summary
from support.layers import FORMS, exact_product, float_weight, make_layer

pytestmark = pytest.mark.usefixtures("fresh_compiler")

K, ROWS = 256, 40


class Projections(nn.ModuleList):
    """Layers that take one input, as q, k and v do."""

    def __init__(self, forms, device="cpu", dtype=BF16, k=K):
        super().__init__(make_layer(form, k, 48, device, dtype) for form in forms)

    def forward(self, x):
        return [layer(x) for layer in self]

    def check(self, x, results):
        for layer, y in zip(self, results, strict=True):
            assert_accurate(y.detach(), exact_product(layer, x))


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        contextlib.nullcontext,
        lambda: torch.autocast("cpu", F16),
    ],
    ids=["no_grad", "inference_mode", "training", "autocast"],
)
def test_layers_share_a_launch_in_every_mode(context):
    qkv = Projections(["row"] * 3, dtype=F32)
    with context():
        x = normal((ROWS, K), F32, "cpu")
        results, graph = compiled(qkv, x)
        for actual, expected in zip(results, qkv(x), strict=True):
            assert_same_bits(actual, expected)
    assert summary(graph) == "multi_mm"


def test_only_layers_that_quantize_alike_share(device):
    forms = ["row", "block", "tensor", "capped", "mx"] * 2 + ["static"] * 2
    layers, x = Projections(forms, device), normal((ROWS, K), BF16, device)
    layers[-1].input_scale *= 3
    results, graph = compiled(layers, x)
    layers.check(x, results)
    assert sorted(summary(graph).split()) == ["mm"] * 2 + ["multi_mm"] * 5


@pytest.mark.parametrize("recipe", ["row", "block", "tensor"])
def test_more_layers_than_one_launch_takes_share_a_quantization(device, recipe):
    layers, x = Projections([recipe] * 4, device, k=200), normal((ROWS, 200), BF16, device)
    results, graph = compiled(layers, x)
    layers.check(x, results)
    assert summary(graph) == "quantize multi_mm mm"


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [lambda x: x.add_(1), lambda x: x[3].zero_(), lambda x: x.detach().view(-1).mul_(3)],
    ids=["itself", "a_row", "an_alias"],
)
def test_an_input_that_changed_is_quantized_again(change, context):
    layer = make_layer("row", K, 48)

    def twice(x):
        before = layer(x)
        change(x)
        return before, layer(x), layer(x)

    with context():
        x = normal((ROWS, K), F32, "cpu")
        results, graph = compiled(twice, x.clone())
        for actual, expected in zip(results, twice(x), strict=True):
            assert_same_bits(actual, expected)
    assert summary(graph) == "mm multi_mm"


@torch.no_grad()
def test_different_views_of_an_input_do_not_share():
    layer, x = make_layer("row", K, 48), normal((K, K), F32, "cpu")

    def on_views(x):
        return [layer(view) for view in (x, x.T, x[:ROWS], x[ROWS:], x[ROWS:], x.half())]

    results, graph = compiled(on_views, x)
    for actual, expected in zip(results, on_views(x), strict=True):
        assert_same_bits(actual, expected)
    assert sorted(summary(graph).split()) == ["mm"] * 4 + ["multi_mm"]


@torch.no_grad()
def test_a_branch_does_not_borrow_from_the_graph_around_it():
    layers, x = Projections(["row"] * 3), normal((ROWS, K), BF16, "cpu")

    def branching(x, choice):
        return layers[0](x), torch.cond(choice, layers[1].forward, layers[2].forward, (x,))

    run = torch.compile(branching, backend=Recorder(), fullgraph=True)
    for choice, layer in (True, layers[1]), (False, layers[2]):
        assert_same_bits(run(x, torch.tensor(choice))[1], layer(x))


@torch.no_grad()
def test_one_graph_serves_every_m(device):
    # Without a limit on amax, as Dynamo starts over once when it meets a float attribute.
    layers = Projections(["row", "block", "tensor", "static"], device)
    counter = CompileCounterWithBackend("inductor")
    run = torch.compile(layers, backend=counter, fullgraph=True, dynamic=True)
    for m in (ROWS, 2, 16, 17, 129, 1000, 5000):
        x = normal((m, K), BF16, device)
        layers.check(x, run(x))
    assert counter.frame_count == 1


@torch.no_grad()
def test_m_may_depend_on_data():
    layers, x = Projections(FORMS), normal((ROWS, K), BF16, "cpu")
    run = torch.compile(lambda x, keep: layers(x[keep]), backend=Recorder(), fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for m in (30, 1, 0):
            layers.check(x[:m], run(x, torch.arange(ROWS) < m))


@pytest.mark.parametrize("recomputes", [False, True])
def test_gradients_pass_straight_through(device, recomputes):
    layers = Projections(["row", "row", "block", "capped"], device, F32)

    def total(x):
        return sum(checkpoint(layers, x, use_reentrant=False) if recomputes else layers(x))

    x, grad = normal((ROWS, K), F32, device).requires_grad_(), normal((ROWS, 48), F32, device)
    torch.compile(total, backend=Recorder(), fullgraph=True)(x).backward(grad)
    expected = grad @ sum(map(float_weight, layers))
    torch.testing.assert_close(x.grad, expected, rtol=1e-4, atol=1e-4)
    for layer in layers:
        torch.testing.assert_close(layer.bias.grad, grad.sum(0))


def test_a_back_end_that_does_not_functionalize_gets_the_same_results(device):
    layers, x = Projections(FORMS, device), normal((ROWS, K), BF16, device)
    layers.check(x, torch.compile(layers, backend="eager", fullgraph=True)(x))


@torch.no_grad()
def test_new_weights_need_no_new_graph():
    layers, counter = Projections(["block"]), CompileCounterWithBackend("aot_eager")
    run, x = torch.compile(layers, backend=counter), normal((ROWS, K), BF16, "cpu")
    run(x)
    layers[0].requantize_(torch.randn(48, K))
    layers.check(x, run(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_one_public_node_for_each_layer(strict, tmp_path):
    layers, example = Projections(["row", "block", "static"]), normal((ROWS, K), BF16, "cpu")
    shapes = ({0: torch.export.Dim("m")},)
    program = torch.export.export(layers, (example,), dynamic_shapes=shapes, strict=strict)
    for graph in (program.graph, program.run_decompositions().graph):
        targets = [str(node.target) for node in graph.nodes if node.op == "call_function"]
        assert targets == ["mirgemm.fp8_mm.default"] * 3

    torch.export.save(program, tmp_path / "layers.pt2")
    loaded = torch.export.load(tmp_path / "layers.pt2").module()
    for m in (1, 300):
        x = normal((m, K), BF16, "cpu")
        layers.check(x, loaded(x))
