"""Fp8Experts: its results, its gradients and its state, in eager mode and in graphs."""

import copy
import io
import pickle
import re

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from mirgemm import Fp8Experts
from mirgemm.nn._scheme import RECIPES
from support import reference
from support.checks import assert_same_bits
from support.data import BF16, F16, F32, normal
from support.experts import (
    INTERMEDIATE,
    TOP_K,
    E,
    H,
    assert_near,
    exact_result,
    float_experts,
    float_stack,
    inputs,
    make_experts,
)
from support.layers import FORMS, assert_same_state, snapshot

every_form = pytest.mark.parametrize("form", FORMS)
every_recipe = pytest.mark.parametrize("recipe", RECIPES)

# One token, few keys, few rows, and many: each takes a way of its own.
TOKENS = (1, 7, 60, 350)


def assert_right(y, experts, call):
    """A last bit of gate or up can change how hidden values round to FP8, and in 16 bits many.

    Those values may go straight to FP8, or by way of y's dtype.
    """
    results = (exact_result(experts, *call, rounds_hidden=rounds) for rounds in (True, False))
    exact = min(results, key=lambda result: (y - result).norm().item())
    assert_near(y, exact, 0.015 if y.dtype == F32 else 0.04)


@every_form
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_results(device, form, dtype):
    experts = make_experts(form, device)
    for tokens in TOKENS:
        call = inputs(tokens, device, dtype)
        y = experts(*call)
        assert (y.dtype, y.is_contiguous()) == (dtype, True)
        assert_right(y, experts, call)
        assert_same_bits(experts(*call), y)
    assert experts(*inputs(0, device, dtype)).shape == (0, H)


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_it_computes_what_transformers_does(device, activation):
    theirs = float_experts(device, hidden_act=activation)
    ours = Fp8Experts.from_experts(theirs, "weight_only")
    for name, stack in theirs.named_parameters():
        stack.data = float_stack(ours, name)
    call = inputs(20, device, choices=E)
    assert_near(ours(*call), theirs(*call), 1e-3)


@pytest.mark.parametrize("tokens", TOKENS)
def test_skewed_routing_and_tokens_for_no_expert(device, tokens):
    experts = make_experts("row", device)
    x, index, weights = inputs(tokens, device, F16)
    index = torch.full_like(index, 3, dtype=torch.int32)
    assert_right(experts(x, index, weights), experts, (x, index, weights))
    index[0], x[0] = E, torch.nan
    y = experts(x, index, weights)
    assert not y[0].any()
    assert y.isfinite().all()


@pytest.mark.parametrize("count", [255, 256])
def test_narrow_keys_hold_every_index(device, count):
    experts = Fp8Experts(count, H, 16, device)
    x, index, weights = inputs(50, device, choices=count + 1)
    index[0] = torch.tensor([0, count - 1, count])
    assert_right(experts(x, index, weights), experts, (x, index, weights))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("wanted", [(0,), (2,), (0, 2)], ids=str)
def test_gradients(device, tokens, wanted):
    experts, call = make_experts("block", device), inputs(tokens, device)
    leaves = [call[place].requires_grad_() for place in wanted]
    grad = normal((tokens, H), F32, device)
    expected = torch.autograd.grad(exact_result(experts, *call), leaves, grad.double())
    first, second = (torch.autograd.grad(experts(*call), leaves, grad) for _ in range(2))
    for actual, again, exact in zip(first, second, expected, strict=True):
        assert_near(actual, exact, 0.015)
        assert_same_bits(again, actual)


@pytest.mark.parametrize("tokens", TOKENS)
def test_a_weight_that_requires_grad_is_refused_in_backward(tokens):
    y = make_experts("row").requires_grad_()(*inputs(tokens))
    with pytest.raises(RuntimeError, match="has no gradient"):
        y.sum().backward()


@pytest.mark.parametrize("tokens", TOKENS)
def test_autocast(device, tokens):
    experts, (x, *routing) = make_experts("row", device), inputs(tokens, device)
    expected = experts(x.to(BF16), *routing)
    with torch.autocast(device, BF16):
        assert_same_bits(experts(x, *routing), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:torch.searchsorted")
@pytest.mark.parametrize("tokens", TOKENS)
def test_vmap_gives_each_sample_its_own_routing(device, tokens):
    experts = make_experts("row", device)
    calls = [inputs(tokens, device, F32) for _ in range(2)]
    results = torch.vmap(experts)(*map(torch.stack, zip(*calls, strict=True)))
    for y, call in zip(results, calls, strict=True):
        assert_right(y, experts, call)


def test_vmap_still_checks_the_indices():
    x, index, weights = inputs(4, "cpu", F32)
    mapped = torch.vmap(make_experts("row", "cpu"), in_dims=(None, 0, None))
    with pytest.raises(RuntimeError, match="top_k_index must hold values"):
        mapped(x, torch.stack([index, index - E]), weights)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x.double(), "hidden_states must be bfloat16, float16 or float32"),
        (0, lambda x: x.to(torch.float8_e4m3fn), "got torch.float8_e4m3fn"),
        (0, lambda x: x[None], f"hidden_states must have shape [T, {H}], got [1, 4, {H}]"),
        (0, lambda x: x.to("meta"), "hidden_states must be on the device of the experts"),
        (1, lambda index: index.float(), "top_k_index must be int64 or int32"),
        (1, lambda index: index[1:], "top_k_index must have shape [4, top_k]"),
        (1, lambda index: index[:, :0], "with top_k above 0"),
        (1, lambda index: index + 256, f"top_k_index must hold values from -1 to {E}"),
        (1, lambda index: index - E, f"top_k_index must hold values from -1 to {E}"),
        (2, lambda weights: weights.T, f"top_k_weights must have shape [4, {TOP_K}]"),
    ],
)
def test_bad_calls(place, change, message):
    call = list(inputs(4))
    call[place] = change(call[place])
    with pytest.raises(RuntimeError, match=re.escape(message)):
        make_experts("row")(*call)


def test_bad_constructions():
    with pytest.raises(ValueError, match="intermediate_dim must be at least 1, got 0"):
        Fp8Experts(2, 8, 0)
    with pytest.raises(ValueError, match="recipe must be"):
        Fp8Experts(2, 8, 8, recipe="token")
    with pytest.raises(TypeError, match="activation must be callable, got 'silu'"):
        Fp8Experts(2, 8, 8, activation="silu")
    with pytest.raises(TypeError, match="this Linear has a forward of its own"):
        Fp8Experts.from_experts(nn.Linear(8, 8))


@every_recipe
def test_each_matrix_is_quantized_as_a_linear_layer_would_be(device, recipe):
    source = float_experts(device, BF16)
    experts = Fp8Experts.from_experts(source, recipe)
    block = RECIPES[recipe].w_block

    def rounded(matrix):
        q = reference.quantize(matrix.detach(), block, per_tensor=recipe == "tensor")
        return reference.dequantize(*q, block, dtype=F32)

    for name, rows in ("gate_up_proj", INTERMEDIATE), ("down_proj", H):
        expected = [
            rounded(matrix) for matrix in source.get_parameter(name).flatten(0, 1).split(rows)
        ]
        assert_same_bits(float_stack(experts, name).flatten(0, 1), torch.cat(expected))


@every_form
def test_casts_copies_and_pickles_keep_every_bit(device, form):
    experts = make_experts(form, device)
    state, call, file = snapshot(experts), inputs(4, device), io.BytesIO()
    torch.save(experts, file)
    with torch.serialization.safe_globals([Fp8Experts, type(experts.act_fn)]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    pickled = pickle.dumps(experts)
    assert b"mirgemm.nn" not in pickled
    for twin in copy.deepcopy(experts).half().cpu().to(device), pickle.loads(pickled), loaded:
        assert_same_state(twin.state_dict(), state)
        assert_same_bits(twin(*call), experts(*call))


def test_weights_and_scales_load_only_together():
    experts, state = make_experts("row"), make_experts("row").state_dict()
    before = snapshot(experts)
    del state["down_proj_scale"]
    with pytest.raises(RuntimeError, match="came without down_proj_scale;"):
        experts.load_state_dict(state, strict=False)
    assert_same_state(experts.state_dict(), before)


def test_load_state_dict_takes_its_like_and_nothing_else():
    source, experts = make_experts("block"), Fp8Experts(E, H, INTERMEDIATE, recipe="block")
    state = snapshot(experts)
    for other, message in (float_experts(), "must be torch.float8"), (make_experts("row"), "shape"):
        with pytest.raises(RuntimeError, match=message):
            experts.load_state_dict(other.state_dict(), strict=False)
        assert_same_state(experts.state_dict(), state)
    empty = Fp8Experts(E, H, INTERMEDIATE, "meta", recipe="block")
    assert empty(*(tensor.to("meta") for tensor in inputs(4))).shape == (4, H)
    empty.load_state_dict(source.state_dict(), assign=True)
    call = inputs(4)
    assert_same_bits(empty(*call), source(*call))


@every_recipe
def test_new_weights_go_into_the_same_storage(device, recipe):
    experts, source = make_experts(recipe, device), float_experts()
    tensors, state = experts.state_dict(), snapshot(experts)
    with pytest.raises(RuntimeError, match=rf"down_proj must have shape \[{E}, {H}, "):
        experts.requantize_(source.gate_up_proj, source.down_proj.mT)
    assert_same_state(tensors, state)
    assert experts.requantize_(source.gate_up_proj, source.down_proj) is experts
    assert_same_state(tensors, Fp8Experts.from_experts(source, recipe).state_dict())


@pytest.mark.cuda
@pytest.mark.parametrize("form", ["row", "block", "tensor", "weight_only", "static"])
@pytest.mark.parametrize("tokens", TOKENS)
def test_one_cuda_graph_serves_any_routing_and_new_weights(form, tokens):
    experts, call = make_experts(form, "cuda"), inputs(tokens, "cuda", BF16)
    experts(*call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # which any wait for the GPU would fail
        y = experts(*call)
    experts.requantize_(*float_experts().parameters())
    for tensor, new in zip(call, inputs(tokens, "cuda", BF16), strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_same_bits(y, experts(*call))


@pytest.mark.parametrize("form", ["row", "mx", "tensor", "static"])
def test_one_compiled_graph_serves_any_number_of_tokens(device, form, fresh_compiler):
    experts, counter = make_experts(form, device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(experts, backend=counter, fullgraph=True)
    for tokens in TOKENS[1:]:
        call = inputs(tokens, device, BF16)
        for tensor in call:
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_right(compiled(*call), experts, call)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("device", "dynamic"),
    [
        ("cpu", True),
        *(pytest.param("cuda", each, marks=pytest.mark.cuda) for each in (True, False)),
    ],
)
def test_inductor(device, dynamic, fresh_compiler):
    source = float_experts(device, moe_intermediate_size=128)
    experts = Fp8Experts.from_experts(source, "block")
    compiled = torch.compile(experts, fullgraph=True, dynamic=dynamic)
    for tokens in TOKENS[1:] if dynamic else TOKENS[:1]:
        call = inputs(tokens, device)
        assert_right(compiled(*call), experts, call)


def test_compiled_gradients(device, fresh_compiler):
    experts, (x, index, weights) = make_experts("row", device), inputs(20, device)
    leaves = x.requires_grad_(), weights.requires_grad_()
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    actual, expected = (
        torch.autograd.grad(run(x, index, weights).square().sum(), leaves)
        for run in (compiled, experts)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_an_exported_program_takes_any_number_of_tokens():
    experts, tokens = make_experts("block"), {0: torch.export.Dim("tokens")}
    program = torch.export.export(experts, inputs(7), dynamic_shapes=(tokens,) * 3)
    assert "mirgemm._" not in str(program.graph)
    x, *choices = inputs(350)
    exported, eager = (each(x.requires_grad_(), *choices) for each in (program.module(), experts))
    assert_near(exported, eager, 1e-6)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (exported, eager)), 1e-5)


@pytest.mark.parametrize("tokens", TOKENS)
def test_forward_mode_agrees_with_backward(device, tokens):
    experts = make_experts("row", device)
    x, *choices = inputs(tokens, device)
    tangent = torch.randn_like(x)
    _, change = torch.func.jvp(lambda x: experts(x, *choices), (x,), (tangent,))
    (gradient,) = torch.autograd.grad(experts(x.requires_grad_(), *choices), x, change)
    assert_near((gradient * tangent).sum(), change.square().sum(), 1e-2)


def test_an_activation_may_work_in_place(device):
    gradients = []
    for inplace in False, True:
        torch.manual_seed(0)
        experts = Fp8Experts(E, H, INTERMEDIATE, device, activation=nn.SiLU(inplace))
        x, *choices = inputs(7, device)
        gradients += torch.autograd.grad(experts(x.requires_grad_(), *choices).sum(), x)
    assert_same_bits(*gradients)
