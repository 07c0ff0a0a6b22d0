"""What every operator owes to PyTorch's tools. A new one needs samples, and gets all of this."""

import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.optests import OpCheckError

from support.checks import assert_same_bits
from support.data import bits
from support.samples import (
    OPERATORS,
    RUNNABLE,
    SAMPLES,
    as_tuple,
    changed,
    every_sample,
    has_gradient,
    may_require_grad,
    reached_by,
    tensors_of,
)
from support.strategies import GOOD_CALLS


def assert_same_results(actual, expected):
    for a, b in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert_same_bits(a, b)


def refusal(name, argument):
    return pytest.raises(RuntimeError, match=re.escape(f"{name} has no gradient for {argument},"))


def test_every_operator_has_samples():
    assert {"fp8_mm", "quantize", "dequantize"} <= OPERATORS.keys()
    runnable = set(RUNNABLE)
    assert {name for name in SAMPLES if SAMPLES[name]} == runnable, "see support/samples.py"
    assert GOOD_CALLS.keys() == runnable, "see support/strategies.py"


def test_no_operator_is_defined_too_late_to_be_seen():
    for name in OPERATORS:
        for key in ("Autograd", "FuncTorchBatched", "Meta"):
            assert torch._C._dispatch_has_kernel_for_dispatch_key(f"mirgemm::{name}", key), name


@every_sample
def test_opcheck(device, name, label, monkeypatch):
    # Works around the fault that the next test shows.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **kw: allclose(a.float(), b.float(), **kw))
    arguments = SAMPLES[name][label](device)
    for argument, tensor in tensors_of(name, arguments).items():
        tensor.requires_grad_(has_gradient(name, argument, tensor))
    results = torch.library.opcheck(OPERATORS[name], (), arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.xfail(
    reason="PyTorch looks for mutation with allclose, which has no FP8 kernels",
    raises=OpCheckError,
    strict=True,
)
def test_opcheck_takes_fp8_inputs_unaided():
    arguments = SAMPLES["dequantize"]["rows"]("cpu")
    results = torch.library.opcheck(
        OPERATORS["dequantize"], (), arguments, test_utils="test_schema"
    )
    assert results == {"test_schema": "SUCCESS"}


@every_sample
@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_gives_the_bits_of_eager(name, label):
    operator, arguments = OPERATORS[name], SAMPLES[name][label]("cpu")
    compiled = torch.compile(lambda arguments: operator(**arguments), fullgraph=True)
    assert_same_results(compiled(arguments), operator(**arguments))


@every_sample
def test_a_trace_holds_one_node(name, label):
    operator, arguments = OPERATORS[name], SAMPLES[name][label]("cpu")
    for pre_dispatch in (False, True):
        graph = make_fx(lambda: operator(**arguments), pre_dispatch=pre_dispatch)().graph
        assert [node.target for node in graph.nodes if hasattr(node.target, "_schema")] == [
            operator
        ]


@every_sample
@pytest.mark.cuda
def test_a_cuda_graph_replays_on_new_values(name, label):
    operator, draw = OPERATORS[name], SAMPLES[name][label]
    captured, graph = draw("cuda"), torch.cuda.CUDAGraph()
    operator(**captured)  # cuBLAS cannot start up during a capture
    with torch.cuda.graph(graph):
        results = operator(**captured)
    new = tensors_of(name, draw("cuda"))
    for argument, tensor in tensors_of(name, captured).items():
        bits(tensor).copy_(bits(new[argument]))
    graph.replay()
    assert_same_results(results, operator(**captured))


@every_sample
def test_autocast_changes_nothing(device, name, label):
    operator, arguments = OPERATORS[name], SAMPLES[name][label](device)
    with torch.autocast(device, dtype=torch.float16):
        results = operator(**arguments)
    assert_same_results(results, operator(**arguments))


@every_sample
def test_vmap_over_any_tensor_is_a_loop(device, name, label):
    operator, draw = OPERATORS[name], SAMPLES[name][label]
    arguments = draw(device)
    samples = [tensors_of(name, draw(device)) for _ in range(3)]

    def call(mapped):
        return as_tuple(operator(**changed(name, arguments, mapped)))

    names = list(samples[0])
    for chosen in [*([argument] for argument in names), names]:
        parts = [{argument: sample[argument] for argument in chosen} for sample in samples]
        batch = {
            argument: torch.stack([bits(part[argument]) for part in parts], -1).view(value.dtype)
            for argument, value in parts[0].items()
        }
        results = torch.vmap(call, in_dims=-1)(batch)
        for index, part in enumerate(parts):
            for result, expected in zip(results, call(part), strict=True):
                # More rows may mean another kernel, and so other last bits.
                assert result.dtype == expected.dtype
                bound = 0.01 * max(expected.float().abs().flatten().tolist(), default=0)
                torch.testing.assert_close(
                    result[index].float(), expected.float(), rtol=0, atol=bound
                )


@every_sample
def test_no_gradient_is_dropped(device, name, label):
    arguments = SAMPLES[name][label](device)
    for argument, tensor in may_require_grad(name, arguments).items():
        leaf = tensor.detach().requires_grad_()
        results = OPERATORS[name](**changed(name, arguments, {argument: leaf}))
        for result in reached_by(argument, results):
            grad = torch.ones(result.shape, device=device).to(result.dtype)
            if has_gradient(name, argument, tensor):
                assert torch.autograd.grad(result, leaf, grad, retain_graph=True)[0].any()
                continue
            with refusal(name, argument):
                result.backward(grad, retain_graph=True)


@every_sample
def test_no_tangent_is_dropped(name, label):
    operator, arguments = OPERATORS[name], SAMPLES[name][label]("cpu")
    for argument, tensor in may_require_grad(name, arguments).items():
        with torch.no_grad(), forward_ad.dual_level():
            dual = forward_ad.make_dual(tensor.clone(), tensor.clone())
            call = changed(name, arguments, {argument: dual})
            if has_gradient(name, argument, tensor):
                for result in reached_by(argument, operator(**call)):
                    assert forward_ad.unpack_dual(result).tangent.any()
                continue
            with refusal(name, argument):
                operator(**call)
