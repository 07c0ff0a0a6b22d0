"""torch.compile and torch.export."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import mirgemm
from support.checks import assert_same_bits
from support.data import BF16, E4M3, normal
from support.models import ExpertBlock, FusedLayer, Layers
from support.process import run_python

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def assert_like_eager(compiled, eager, *args):
    for actual, expected in zip(compiled(*args), eager(*args), strict=True):
        assert_same_bits(actual, expected)


def test_inductor_serves_every_m_with_one_graph(device):
    layers, counter = Layers(device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(layers, backend=counter, fullgraph=True, dynamic=True)
    for m in (2, 3, 16, 129, 256, 4096):
        assert_like_eager(compiled, layers, normal((m, 384), BF16, device))
    assert counter.frame_count == 1


@pytest.mark.parametrize("model", [FusedLayer, ExpertBlock])
def test_the_fused_operators_compile_once_and_export(device, model):
    layer = model(device)
    inputs = [normal((m, layer.WIDTH), BF16, device) for m in (5, 130)]
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in inputs:
            assert_like_eager(compiled, layer, x)
    program = torch.export.export(layer, (inputs[0],), dynamic_shapes=({0: torch.export.Dim("m")},))
    assert_like_eager(program.module(), layer, inputs[1])


@pytest.mark.cuda
def test_reduce_overhead_replays_on_new_inputs():
    layers = Layers("cuda")
    compiled = torch.compile(layers, mode="reduce-overhead", fullgraph=True)
    counters.clear()
    for _ in range(4):  # warm-up, capture and replays
        assert_like_eager(compiled, layers, normal((16, 384), BF16, "cuda"))
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_one_graph_serves_an_m_that_depends_on_data(device):
    layers, counter = Layers(device), CompileCounterWithBackend("inductor")

    def on_first_rows(x, count):
        m = count.item()
        torch._check(m >= 0)
        torch._check(m <= x.shape[0])
        return layers(x[:m])

    compiled = torch.compile(on_first_rows, backend=counter, fullgraph=True)
    x = normal((9, 384), BF16, device)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for m in (5, 1, 0, 9):
            assert_like_eager(compiled, on_first_rows, x, torch.tensor(m, device=device))
    assert counter.frame_count == 1


def test_a_mask_may_choose_the_rows():
    layers = Layers("cpu")

    def on_chosen_rows(x, chosen):
        return layers(x[chosen])

    compiled = torch.compile(on_chosen_rows, backend="aot_eager", fullgraph=True)
    x = normal((9, 384), BF16, "cpu")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for count in (5, 1, 0):
            assert_like_eager(compiled, on_chosen_rows, x, torch.arange(9) < count)


def test_scales_of_different_ranks_go_together(device):
    def product(x, w, x_scale, w_scale):
        return (mirgemm.fp8_mm(x, w, x_scale, w_scale),)

    x, w = normal((3, 32), E4M3, device), normal((8, 32), E4M3, device)
    scales = (torch.tensor(value, device=device) for value in (0.5, [3.0]))
    assert_like_eager(torch.compile(product, fullgraph=True), product, x, w, *scales)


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


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_names_only_public_operators(strict):
    program = torch.export.export(Layers("cpu"), (normal((5, 384), BF16, "cpu"),), strict=strict)
    for graph in (program.graph, program.run_decompositions().graph):
        targets = [str(node.target) for node in graph.nodes if "mirgemm" in str(node.target)]
        names = ("fp8_mm", "quantize", "fp8_mm", "dequantize", "tiled_mm")
        assert targets == [f"mirgemm.{name}.default" for name in names]


def test_an_exported_program_runs_in_a_new_process(tmp_path):
    layers = Layers("cpu")
    program = torch.export.export(
        layers, (normal((5, 384), BF16, "cpu"),), dynamic_shapes=({0: torch.export.Dim("m")},)
    )
    torch.export.save(program, tmp_path / "layers.pt2")
    inputs = [normal((m, 384), BF16, "cpu") for m in (1, 300)]
    torch.save(inputs, tmp_path / "inputs.pt")
    script = """
        import os
        import torch
        import mirgemm

        os.chdir(os.environ["FOLDER"])
        layers = torch.export.load("layers.pt2").module()
        torch.save([layers(x) for x in torch.load("inputs.pt")], "results.pt")
    """
    run_python(script, FOLDER=str(tmp_path))
    for x, results in zip(inputs, torch.load(tmp_path / "results.pt"), strict=True):
        for actual, expected in zip(results, layers(x), strict=True):
            assert_same_bits(actual, expected)


def test_aotinductor_gives_the_out_dtype_or_refuses_it(tmp_path):
    class Product(torch.nn.Module):
        def forward(self, x, w):
            return mirgemm.fp8_mm(x, w, out_dtype=torch.float16)

    operands = normal((3, 32), BF16, "cpu"), normal((8, 32), E4M3, "cpu")
    program, path = torch.export.export(Product(), operands), str(tmp_path / "product.pt2")
    if torch.__version__ < "2.12":
        with pytest.raises(RuntimeError, match="leave out_dtype out"):
            torch._inductor.aoti_compile_and_package(program, package_path=path)
        return
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    assert_same_bits(torch._inductor.aoti_load_package(path)(*operands), Product()(*operands))
