"""Calls that need no gradient stay out of the autograd kernel, and nothing else can tell."""

import contextlib
import copy
import gc
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import mirgemm
from mirgemm._autograd import forward_mode
from support.checks import assert_same_bits
from support.data import E4M3, F32, normal
from support.samples import PUBLIC, SAMPLES, changed, tensors_of

FP8_MM = torch.ops.mirgemm.fp8_mm


def python_frames(function, arguments):
    """The functions that a call enters. Unlike its time, that is the same in every run."""
    entered = []
    gc.disable()  # its callbacks are frames too
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        function(**arguments)
    finally:
        sys.setprofile(None)
        gc.enable()
    return entered


@pytest.fixture(autouse=True)
def _no_tangent_was_traced(monkeypatch):
    monkeypatch.setattr(forward_mode, "was_traced", False)


@pytest.fixture(params=[False, True], ids=["plain", "after a traced tangent"])
def operands(request):
    forward_mode.was_traced = request.param
    return normal((3, 32), F32, "cpu"), normal((8, 32), E4M3, "cpu")


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_a_call_without_gradients_enters_one_frame_as_any_operator_does(device, name, mode):
    arguments = next(iter(SAMPLES[name].values()))(device)
    for argument, tensor in tensors_of(name, arguments).items():
        needs_grad = mode is not contextlib.nullcontext and tensor.is_floating_point()
        arguments = changed(name, arguments, {argument: torch.nn.Parameter(tensor, needs_grad)})
    packet = getattr(torch.ops.mirgemm, name)
    frames = ["call", "flat_values"] if name == "fp8_multi_mm" else ["call"]
    with mode():
        assert python_frames(packet, arguments) == frames
        assert python_frames(packet.default, arguments) == frames
        wrapped = python_frames(getattr(mirgemm, name), arguments)
    assert [frame for frame in wrapped if not frame.endswith("_options")] == [name, *frames]


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode, torch._C._AutoDispatchBelowAutograd]
)
def test_a_call_without_tangents_never_enters_the_autograd_kernel(operands, mode):
    x, w = operands
    with torch.inference_mode():
        w = w.clone()
    with mode():
        assert "kernel" not in python_frames(FP8_MM, {"x": x, "w": w})


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, bias: mirgemm.fp8_mm(x, w, bias=bias),
        lambda x, w, bias: FP8_MM(x, w, None, None, bias),
        lambda x, w, bias: FP8_MM(x, w, bias=bias),
        lambda x, w, bias: FP8_MM.default(x=x, w=w, bias=bias),
    ],
    ids=["wrapper", "by position", "by keyword", "overload"],
)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.usefixtures("fresh_compiler")
def test_every_spelling_has_gradients(operands, call, compiled):
    run = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    bias = torch.zeros(8, requires_grad=True)
    run(*operands, bias).sum().backward()
    assert bias.grad.tolist() == [3] * 8


def test_modes_see_the_real_operator(operands):
    seen = []

    def note(self, operator, types, args=(), kwargs=None):
        seen.append(operator)
        return operator(*args, **kwargs or {})

    functions = type("Functions", (TorchFunctionMode,), {"__torch_function__": note})
    dispatches = type("Dispatches", (TorchDispatchMode,), {"__torch_dispatch__": note})
    x, w = operands
    with functions(), dispatches(), dispatches():
        mirgemm.fp8_mm(x, w)
        FP8_MM.default(x=x, w=w)
    assert seen == [FP8_MM.default] * 6


def test_subclasses_see_the_real_operator(operands):
    class Named(torch.Tensor):
        @classmethod
        def __torch_function__(cls, operator, types, args=(), kwargs=None):
            return operator

    x, w = operands
    assert FP8_MM(x, w, bias=torch.zeros(8).as_subclass(Named)) is FP8_MM
    assert_same_bits(mirgemm.fp8_mm(TwoTensor(x, -x), w).b, mirgemm.fp8_mm(-x, w))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", ["fx", "jit"] if hasattr(torch.jit, "trace") else ["fx"])
def test_a_graph_traced_without_gradients_still_has_them(operands, tracer):
    def layer(x, w):
        return FP8_MM(x, w)

    with torch.no_grad():
        traced = (
            torch.fx.symbolic_trace(layer) if tracer == "fx" else torch.jit.trace(layer, operands)
        )
    x, w = operands
    traced(x.requires_grad_(), w).sum().backward()
    torch.testing.assert_close(x.grad, w.float().sum(0).expand(3, 32))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_holds_nothing_of_the_shortcut(operands, pre_dispatch):
    graph = make_fx(lambda x, w: FP8_MM(x, w), pre_dispatch=pre_dispatch)(*operands).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [FP8_MM.default]


@pytest.mark.usefixtures("fresh_compiler")
def test_dynamo_does_not_compile_the_shortcut(operands):
    @torch.compiler.disable(recursive=False)
    def left_to_run_eagerly(x, w):
        return FP8_MM(x, w)

    counter, breaks = CompileCounter(), torch._dynamo.utils.counters["graph_break"]
    compiled = torch.compile(lambda x, w: left_to_run_eagerly(x, w), backend=counter)
    breaks.clear()
    x, w = operands
    assert not compiled(x, w).requires_grad
    assert counter.frame_count == 0
    assert len(breaks) == 1


def test_the_operators_are_still_unique_objects():
    assert copy.deepcopy(FP8_MM) is FP8_MM
    assert copy.deepcopy(FP8_MM.default) is FP8_MM.default
    assert FP8_MM.overloads() == ["default"]


def test_an_argument_of_the_wrong_type_is_named(operands):
    with pytest.raises(RuntimeError, match="for argument 'x' but instead found type 'int'"):
        FP8_MM(3, operands[1])
