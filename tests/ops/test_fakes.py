"""The fake kernels agree with the real ones, and leave dynamic sizes dynamic."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import mirgemm
from support.data import BF16, E4M3, F16, F32, normal
from support.models import (
    ExpertBlock,
    Experts,
    FusedLayer,
    Layers,
    Lora,
    swiglu_step,
    weight_gradient,
)
from support.samples import OPERATORS, PUBLIC, RUNNABLE
from support.sketch import agreed_outcome
from support.strategies import GOOD_CALLS, doubtful_calls
from support.trace import checking_backend

EXAMPLES_PER_ARGUMENT = {"cpu": 15, "cuda": 10}


def outcomes(name, calls, device, phases=(Phase.generate, Phase.shrink)):
    """Draws the same calls in every run. Each must end alike on real, meta and fake tensors."""
    found = []

    @settings(
        max_examples=EXAMPLES_PER_ARGUMENT[device] * len(OPERATORS[name]._schema.arguments),
        derandomize=True,
        deadline=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(calls)
    def check(call):
        found.append(agreed_outcome(name, call, device))

    check()
    return found


@pytest.mark.parametrize("name", RUNNABLE)
def test_good_calls_are_accepted_alike(device, name):
    found = outcomes(name, GOOD_CALLS[name], device)
    assert [outcome for outcome in found if isinstance(outcome, str)] == []


# Private operators trust their callers, and check nothing.
@pytest.mark.parametrize("name", PUBLIC)
def test_doubtful_calls_have_the_same_outcome(device, name):
    found = outcomes(name, doubtful_calls(name), device)
    refused = sum(isinstance(outcome, str) for outcome in found)
    assert len(found) / 10 < refused < len(found)


def check_traces(device):
    """Checks an inference graph and a training step, and returns the operators in them."""
    torch.compiler.reset()
    seen = set()
    options = {"backend": checking_backend(seen), "fullgraph": True, "dynamic": True}
    models = Layers, FusedLayer, Lora, Experts, ExpertBlock
    layers, fused, lora, experts, block = (torch.compile(m(device), **options) for m in models)
    for m in (7, 130):
        layers(normal((384, m), BF16, device).T)
        fused(normal((m, FusedLayer.WIDTH), BF16, device))
        block(normal((m, ExpertBlock.WIDTH), BF16, device))
        lora(normal((m, Lora.WIDTH), F32, device)).square().sum().backward()
        offsets = torch.tensor([2, 2, m - 1], device=device)
        experts(normal((m, Experts.WIDTH), BF16, device), offsets).sum().backward()
        torch.compile(weight_gradient, **options)(normal((m, 24), BF16, device), offsets)
        torch.compile(swiglu_step, **options)(normal((m, 24), BF16, device))
    return seen


def test_every_node_of_a_trace_returns_what_it_recorded(device):
    # A new operator must be put into one of the models.
    assert check_traces(device) >= {OPERATORS[name] for name in RUNNABLE}


class TestAWrongFakeIsCaught:
    @pytest.fixture
    def replace_fake(self, monkeypatch):
        registry = torch._library.simple_registry.singleton
        kernel = registry.find("mirgemm::dequantize").fake_impl.kernel
        right = kernel.func

        def replace(wrong):
            monkeypatch.setattr(kernel, "func", lambda *args, **kw: wrong(right, *args, **kw))

        return replace

    @pytest.fixture(params=["shape", "dtype", "strides", "device"])
    def fault(self, request, replace_fake):
        spoil = {
            "shape": lambda y: y.new_empty([*y.shape[:-1], y.shape[-1] + 1]),
            "dtype": lambda y: y.to(F16),
            "strides": lambda y: y.transpose(0, -1).contiguous().transpose(0, -1),
            "device": lambda y: y.new_empty(y.shape, device="meta"),
        }[request.param]
        replace_fake(lambda right, *args, **kwargs: spoil(right(*args, **kwargs)))
        return request.param

    @pytest.mark.usefixtures("fault")
    def test_by_random_calls(self):
        with pytest.raises(AssertionError):
            outcomes("dequantize", GOOD_CALLS["dequantize"], "cpu", [Phase.generate])

    def test_by_random_calls_if_it_lacks_a_check(self, replace_fake):
        replace_fake(lambda right, q, *_scale_and_block, **kwargs: right(q, **kwargs))
        with pytest.raises(AssertionError, match="mirgemm: "):
            outcomes("dequantize", doubtful_calls("dequantize"), "cpu", [Phase.generate])

    def test_by_a_trace(self, fault):
        with pytest.raises(AssertionError, match=f"mirgemm.dequantize.default: {fault}"):
            check_traces("cpu")


def through_every_operator(x, w, block):
    q, scale = mirgemm.quantize(x, block)
    again, _ = mirgemm.quantize(mirgemm.dequantize(q, scale, block), block, scale)
    return mirgemm.fp8_mm(again, w, scale if block else scale.squeeze(-1), x_block=block)


@pytest.mark.parametrize("block", [None, (1, 128)], ids=str)
def test_a_dynamic_m_gets_no_guard(block):
    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    x = mode.from_tensor(torch.zeros(7, 3, 256), static_shapes=False)
    w = mode.from_tensor(torch.zeros(24, 256, dtype=E4M3), static_shapes=True)
    with mode:
        torch._check(x.shape[-1] == 256)
        before = list(shapes.guards)
        y = through_every_operator(x, w, block)
    assert shapes.guards == before
    assert str(y.shape) == str(torch.Size([*x.shape[:-1], 24]))


@pytest.mark.parametrize("block", [None, (1, 128), (128, 128)], ids=str)
def test_m_may_depend_on_data(block):
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        x = torch.zeros(9, 256)[torch.zeros(9, dtype=torch.bool)]
        y = through_every_operator(x, torch.zeros(24, 256, dtype=E4M3), block)
    assert str(y.shape) == str(torch.Size([x.shape[0], 24]))


def test_two_data_dependent_sizes_are_compared_at_run_time():
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        m, cells = (torch.zeros(9).nonzero().shape[0] for _ in range(2))
        x, w = (torch.zeros(rows, 16, dtype=E4M3) for rows in (m, 8))
        mirgemm.fp8_mm(x, w, torch.ones(cells, 1))
    conditions = itertools.chain(*shapes.deferred_runtime_asserts.values())
    assert any(len(condition.expr.free_symbols) == 2 for condition in conditions)
