"""What code outside a layer gets of its weight and scale: the values, or an exception."""

import copy
import gc
import io
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mirgemm
from mirgemm import Fp8Linear
from support.checks import assert_same_bits
from support.data import BF16, E4M3, F16, F32, bits, normal
from support.experts import float_stack, make_experts
from support.layers import FORMS, assert_same_state, float_weight, make_layer, snapshot, stored

K, N = 200, 136

every_form = pytest.mark.parametrize("form", FORMS)
every_mode = pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])


def layer_of(form="block", device="cpu", dtype=F32):
    return make_layer(form, K, N, device, dtype)


def ones(w, *shape):
    return torch.ones(shape, device=w.device)


READS = {
    "a cast": lambda w: w.to(torch.float64),
    "a cast to its own dtype": lambda w: w.float(),
    "type_as": lambda w: w.type_as(ones(w).half()),
    "linear": lambda w: F.linear(ones(w, 3, K), w.to(F32)),
    "a transpose": lambda w: ones(w, 3, K) @ w.T,
    "einsum": lambda w: torch.einsum("nk,mk->mn", w, ones(w, 3, K)),
    "embedding": lambda w: F.embedding(ones(w, 2).long(), w),
    "data": lambda w: w.data + 1,
    "a clone": lambda w: w.detach().clone(),
    "slices": lambda w: w[5:, 3::2][1:].t().contiguous(),
    "chunks": lambda w: w.chunk(2)[1].reshape(-1, 8)[3],
    "an element": lambda w: torch.tensor(w[130, 150].item()),
    "a list": lambda w: torch.cat([w, w]),
    "a keyword": lambda w: torch.add(ones(w), other=w),
    "a norm": lambda w: w.norm(dim=1),
    "a move": lambda w: w.cpu(),
    "a move of a view": lambda w: w[7].cpu(),
    "as_tensor": lambda w: torch.as_tensor(w, dtype=torch.float64),
    "a copy into another": lambda w: ones(w, N, K).copy_(w),
    "a new parameter": lambda w: nn.Parameter(w, requires_grad=False),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "zeros_like": torch.zeros_like,
    "new_ones": lambda w: w.new_ones(3),
    "quantize": lambda w: mirgemm.quantize(w)[1],
    "tiled_mm": lambda w: mirgemm.tiled_mm(ones(w, 3, K), w),
}


@every_mode
@pytest.mark.parametrize("read", READS)
def test_a_read_gives_the_values(device, read, mode):
    layer = layer_of("block", device)
    with mode():
        actual, expected = READS[read](layer.weight), READS[read](float_weight(layer))
        assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
        assert torch.equal(actual, expected)


@every_form
def test_every_form_of_scale_is_applied(device, form):
    layer, experts = layer_of(form, device, BF16), make_experts(form, device)
    assert_same_bits(layer.weight.float(), float_weight(layer))
    assert_same_bits(layer.weight.clone(), float_weight(layer).to(BF16))
    for name, stack in experts.named_parameters():
        assert_same_bits(stack[2].clone(), float_stack(experts, name)[2])


def test_codes_with_other_strides_read_right():
    layer = layer_of()
    state, expected = snapshot(layer), float_weight(layer)
    state["weight"] = torch.cat([state["weight"].T] * 2)[K:].T
    layer.load_state_dict(state, assign=True)
    assert torch.equal(layer.weight.T.view(-1)[7:], expected.T.reshape(-1)[7:])


def test_every_way_to_the_weight_gives_one_frozen_parameter():
    model = nn.Sequential(layer_of(dtype=BF16))
    weight = model[0].weight
    assert weight is next(model.parameters()) is model.get_parameter("0.weight")
    assert model[0].weight_scale is next(model.buffers())
    assert isinstance(weight, nn.Parameter)
    assert (weight.dtype, weight.shape, weight.requires_grad) == (BF16, (N, K), False)
    assert (weight.itemsize, weight.element_size(), weight.nbytes) == (1, 1, N * K)


def test_the_shown_dtype_follows_casts(device):
    layer = layer_of()
    weight, values = layer.weight, float_weight(layer)
    layer.to(device, F16)
    assert (weight.dtype, weight.device.type) == (F16, device)
    assert layer.weight is weight
    assert torch.equal(weight.float().cpu(), values)
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.to(E4M3):
        assert other.weight.dtype == F16


@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_state_dict_holds_plain_tensors(keep_vars):
    for module in layer_of(), make_experts("block"):
        state = module.state_dict(keep_vars=keep_vars)
        assert {type(tensor) for tensor in state.values()} <= {torch.Tensor, nn.Parameter}
        assert {tensor.dtype for tensor in state.values()} == {E4M3, F32}


def test_a_layer_is_freed_at_once():
    layer = layer_of()
    layer.weight.sum(), layer.weight_scale.sum()
    codes = weakref.ref(layer.state_dict(keep_vars=True)["weight"])
    gc.disable()
    try:
        del layer
        assert codes() is None
    finally:
        gc.enable()


def test_a_gradient_crosses_a_weight_that_was_first_read_in_inference_mode():
    layer, x = layer_of(), torch.ones(K, requires_grad=True)
    with torch.inference_mode():
        layer.weight.sum()
    F.linear(x, layer.weight).sum().backward()
    torch.testing.assert_close(x.grad, float_weight(layer).sum(0))


def repeated(scale):
    return scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N, :K]


def through_a_file(tensor):
    torch.save(tensor, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


TWICE = {
    "after a cast": ("row", lambda w, s: w.float() * s),
    "before a cast": ("row", lambda w, s: s * w.to(F16)),
    "with no cast": ("row", lambda w, s: w * s),
    "both cast": ("row", lambda w, s: w.to(BF16) * s.to(BF16).view(-1, 1)),
    "in place": ("row", lambda w, s: w.clone().mul_(s)),
    "a division": ("row", lambda w, s: w.double() / (1 / s)),
    "after the product": ("row", lambda w, s: (ones(w, 3, K) @ w.T) * s.T),
    "einsum": ("row", lambda w, s: torch.einsum("nk,n->nk", w, s[:, 0])),
    "a diagonal": ("row", lambda w, s: torch.diag(s.flatten()) @ w),
    "copies": ("row", lambda w, s: w.data.clone().cpu() * copy.deepcopy(s).data.clone().cpu()),
    "a file": ("row", lambda w, s: through_a_file(w) * through_a_file(s)),
    "repeated blocks": ("block", lambda w, s: w.float() * repeated(s)),
    "kron": ("block", lambda w, s: w * torch.kron(s, ones(w, 128, 128))[:N, :K]),
    "one block": ("block", lambda w, s: w[:128, :128].float() * s[0, 0]),
    "a number": ("tensor", lambda w, s: w.float() * s.item()),
    "float": ("tensor", lambda w, s: w.float() * float(s)),
    "numpy": ("row", lambda w, s: w.cpu().numpy() * s.cpu().numpy()),
    "e8m0": ("mx", lambda w, s: w.float() * s.float().repeat_interleave(32, 1)[:, :K]),
}


@every_mode
@pytest.mark.parametrize("spelling", TWICE)
def test_a_weight_is_never_scaled_twice(device, spelling, mode):
    form, product = TWICE[spelling]
    layer = layer_of(form, device)
    with mode(), pytest.raises(RuntimeError, match=r"scaled already.*layer.state_dict\(\)"):
        product(layer.weight, layer.weight_scale)


def test_nor_are_experts():
    experts = make_experts("row")
    with pytest.raises(RuntimeError, match="scaled already"):
        experts.down_proj[1].float() * dict(experts.named_buffers())["down_proj_scale"][1]


def test_a_scale_can_be_inspected_and_changed():
    layer = layer_of("row")
    scale, values = stored(layer)[1].clone(), float_weight(layer)
    torch.testing.assert_close(layer.weight_scale, scale, rtol=0, atol=0)
    assert layer.weight_scale.max().item() == scale.max().item()
    assert repr(layer.weight_scale) == repr(scale)
    layer.weight_scale *= 2
    layer.weight_scale.data = layer.weight_scale.data * 2
    layer.weight_scale = layer.weight_scale * 2
    assert torch.equal(layer.weight, 8 * values)
    assert type(stored(layer)[1]) is torch.Tensor


def offsets(x):
    return torch.tensor([1, 1, 2, 3, 3], dtype=torch.int32, device=x.device)


def scaled_mm(x, w, s):
    q, scale = mirgemm.quantize(x[:, :128])
    return mirgemm.scaled_mm(q, w[:128, :128].t(), scale, s[:128].T, out_dtype=BF16)


OPERATORS = {
    "fp8_mm": lambda x, w, s: mirgemm.fp8_mm(x, w, w_scale=s),
    "torch.ops": lambda x, w, s: torch.ops.mirgemm.fp8_mm(x, w, w_scale=s),
    "keywords": lambda x, w, s: torch.ops.mirgemm.fp8_mm.default(x=x, w=w, w_scale=s),
    "slices": lambda x, w, s: mirgemm.fp8_mm(x, w[8:40], None, s[8:40]),
    "dequantize": lambda x, w, s: mirgemm.dequantize(w, s),
    "scaled_mm": scaled_mm,
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_operators_take_the_stored_tensors(device, operator):
    layer, x, call = layer_of("row", device), normal((3, K), F32, device), OPERATORS[operator]
    actual = call(x, layer.weight, layer.weight_scale)
    assert type(actual) is torch.Tensor
    assert_same_bits(actual, call(x, *stored(layer)))


def test_so_do_explain_and_the_grouped_product(device):
    layer, x = layer_of("row", device), normal((3, K), F32, device)
    shown, plain = (layer.weight, layer.weight_scale), stored(layer)
    plans = [mirgemm.explain(mirgemm.fp8_mm, x, w, w_scale=s) for w, s in (shown, plain)]
    assert plans[0] == plans[1]

    experts = make_experts("row", device)
    pairs = (experts.gate_up_proj, experts.gate_up_proj_scale), experts._stack("gate_up_proj")[:2]
    assert_same_bits(*(mirgemm.fp8_grouped_mm(x, w, offsets(x), None, s) for w, s in pairs))
    assert_same_bits(*(mirgemm.fp8_mm(x, w[1], None, s[1]) for w, s in pairs))


def test_so_does_pytorchs_scaled_product(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    layer = make_layer("tensor", 128, 64, device)  # cuBLAS takes only multiples of 16
    q, scale = mirgemm.quantize(normal((16, 128), F32, device), per_tensor=True)
    pairs = (layer.weight, layer.weight_scale), stored(layer)
    assert_same_bits(*(torch._scaled_mm(q, w.T, scale, s, out_dtype=BF16) for w, s in pairs))


def test_gradients_cross_an_operator():
    layer, x = layer_of("row"), torch.ones(K, requires_grad=True)
    mirgemm.fp8_mm(x, layer.weight, w_scale=layer.weight_scale).sum().backward()
    torch.testing.assert_close(x.grad, float_weight(layer).sum(0))


REFUSED = {
    "came without its scale": lambda w, q: mirgemm.dequantize(w),
    "without its scale": lambda w, q: mirgemm.fp8_mm(torch.ones(K), w),
    "positional argument": lambda w, q: torch.ops.mirgemm.quantize(w, None, None, True),
    "would round": lambda w, q: w.to(E4M3),
    "would mix": lambda w, q: q.copy_(w),
    "no bits to view": lambda w, q: w.view(torch.int32),
    "cannot change the shape": lambda w, q: w.t_(),
    "keep its shape": lambda w, q: setattr(w, "data", torch.ones(2, K)),
    "no memory to share": lambda w, q: torch.from_dlpack(w),
    "apart from its layer": lambda w, q: copy.deepcopy(w).zero_(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_right_result_is_refused(message):
    layer = layer_of("row")
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=message):
        REFUSED[message](layer.weight, stored(layer)[0])
    assert_same_state(layer.state_dict(), before)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a build of PyTorch with CUDA")
def test_a_tensor_that_takes_a_weight_as_its_data_raises():
    linear = nn.Linear(K, N)
    linear.weight.data = layer_of().weight.data
    with pytest.raises(
        RuntimeError, match=r"no memory to share.*weight.clone\(\) gives the values"
    ):
        linear(torch.ones(K))


def test_a_float_tensor_cannot_take_the_weights_place():
    layer = layer_of("row")
    for weight in torch.eye(N, K), layer.weight[:]:
        with pytest.raises(RuntimeError, match="pass float values to requantize_"):
            layer.weight = nn.Parameter(weight, requires_grad=False)
    with pytest.raises(RuntimeError, match="pass float values to requantize_"):
        torch.func.functional_call(layer, {"weight": torch.eye(N, K)}, torch.ones(K))


def add_to_data(w, other):
    w.data += other


WRITES = {
    "copy_": lambda w, other: w.copy_(other),
    "add_": lambda w, other: w.add_(other, alpha=3),
    "data +=": add_to_data,
    "data =": lambda w, other: setattr(w, "data", other),
    "an index": lambda w, other: w.__setitem__(1, other[1] * 9),
    "a mask": lambda w, other: w.__setitem__(other > 0, 0),
    "a view": lambda w, other: w.data.mT[..., 3:90, :].zero_(),
    "out": lambda w, other: torch.add(w, other, out=w),
    "foreach": lambda w, other: torch._foreach_add_([w], [other]),
    "init": lambda w, other: nn.init.constant_(w, 5.0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("recipe", ["row", "block", "tensor"])
def test_a_write_is_quantized_into_the_layer(device, recipe, write):
    layer, experts = layer_of(recipe, device), make_experts(recipe, device)
    twin, twins = copy.deepcopy(layer), copy.deepcopy(experts)
    for weight, requantize_ in [
        (layer.weight, twin.requantize_),
        (experts.gate_up_proj, lambda values: twins.requantize_(values, twins.down_proj)),
    ]:
        values, other = weight.clone(), normal(weight.shape, F32, device, 0.1)
        WRITES[write](weight, other)
        WRITES[write](values, other)
        requantize_(values)
        assert (weight - values).norm() < 0.03 * values.norm()
    # A part that was only zeroed keeps its scale, where requantize_ may find a smaller one.
    assert (float_weight(layer) - float_weight(twin)).norm() < 0.04 * float_weight(twin).norm()
    actual, expected = (float_stack(each, "gate_up_proj") for each in (experts, twins))
    assert (actual - expected).norm() < 0.04 * expected.norm()


@every_form
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_its_own_values_leave_a_weight_as_it_was(device, form, dtype):
    for module in layer_of(form, device), make_experts(form, device):
        before, weight = snapshot(module.to(dtype)), next(module.parameters())
        weight.copy_(weight.clone())
        weight.data = weight.data.float()
        assert weight.dtype == next(module.parameters()).dtype == F32
        assert_same_state(module.state_dict(), before)


def test_data_that_was_put_aside_can_be_put_back():
    layer = layer_of()
    before, kept = snapshot(layer), layer.weight.data
    layer.weight.data = torch.randn(N, K)
    assert not torch.equal(layer.weight, kept)
    layer.weight.data = kept
    assert_same_state(layer.state_dict(), before)


@pytest.mark.parametrize(
    "take",
    [
        lambda a, b: a.weight.copy_(b.weight),
        lambda a, b: (a.weight.copy_(b.weight), a.weight_scale.copy_(b.weight_scale)),
        lambda a, b: (a.weight.copy_(stored(b)[0]), a.weight_scale.copy_(stored(b)[1])),
        lambda a, b: (bits(a.weight).copy_(bits(b.weight)), a.weight_scale.copy_(b.weight_scale)),
        lambda a, b: setattr(a, "weight", b.weight),
        lambda a, b: a.load_state_dict(dict([*b.named_parameters(), *b.named_buffers()])),
    ],
)
def test_one_layer_takes_anothers_weight_exactly(take):
    layer, source = (Fp8Linear(K, N, bias=False) for _ in range(2))
    take(layer, source)
    assert_same_state(layer.state_dict(), source.state_dict())


def test_values_cannot_be_followed_by_a_scale_that_is_not_theirs():
    layer, source = Fp8Linear(K, N), Fp8Linear(K, N)
    layer.weight.copy_(source.weight.to(BF16))
    layer.weight_scale.copy_(source.weight_scale)
    assert torch.equal(layer.weight, source.weight)
    with pytest.raises(RuntimeError, match="another would change them"):
        layer.weight_scale.detach().copy_(2 * source.weight_scale)


def test_functional_call_takes_a_state_dict_or_the_listed_tensors():
    layer, other, x = layer_of(), layer_of(), torch.randn(3, K)
    before = snapshot(layer)
    for state in other.state_dict(), dict([*other.named_parameters(), *other.named_buffers()]):
        assert_same_bits(torch.func.functional_call(layer, state, x), other(x))
    assert_same_state(layer.state_dict(), before)


def test_the_forward_pass_meets_no_facade(monkeypatch):
    def refuse(*args):
        raise AssertionError

    layer, experts = layer_of(), make_experts("row")
    monkeypatch.setattr(mirgemm.nn._module.Fp8Module, "_shown", refuse)
    x = torch.ones(1, K)
    layer(x), experts(x, torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1))


class Reads(nn.Module):
    def __init__(self, use, device):
        super().__init__()
        self.use, self.fc = use, layer_of("row", device)

    def forward(self, x):
        return self.use(self.fc, x)


def written_into_another(fc, x):
    y = x.clone()
    y[0] = fc.weight[1]
    return y.add_(fc.weight[2])


TRACED = {
    "written into another": written_into_another,
    "dtype": lambda fc, x: fc(x.half().to(fc.weight.dtype)),
    "parameters": lambda fc, x: fc(x.half().to(next(fc.parameters()).dtype)),
    "values": lambda fc, x: F.linear(x, fc.weight.to(x.dtype)),
    "a view": lambda fc, x: x @ fc.weight.detach()[5:].T,
    **{
        name: lambda fc, x, name=name: OPERATORS[name](x, fc.weight, fc.weight_scale)
        for name in ("fp8_mm", "torch.ops", "scaled_mm")
    },
}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("use", TRACED)
@pytest.mark.parametrize("tracer", ["aot_eager", "export", "strict export"])
def test_traced_code_gets_the_same(device, tracer, use):
    model, x = Reads(TRACED[use], device), normal((3, K), F32, device)
    if tracer == "aot_eager":
        traced = torch.compile(model, backend=tracer, fullgraph=True)
    else:
        program = torch.export.export(model, (x,), strict=tracer != "export")
        assert_same_state(program.state_dict, model.state_dict())
        assert {type(t) for t in program.state_dict.values()} <= {torch.Tensor, nn.Parameter}
        traced = program.module()
    torch.testing.assert_close(traced(x), model(x))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_layer_takes_plain_static_inputs():
    inputs = []

    def backend(graph, examples):
        inputs.extend(
            node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")
        )
        assert {type(t) for t in examples if torch.is_tensor(t)} == {torch.Tensor, nn.Parameter}
        return graph

    torch.compile(layer_of("row"), backend=backend, fullgraph=True, dynamic=True)(torch.ones(3, K))
    shapes = {t.shape for t in inputs if torch.is_tensor(t) and type(t.shape[0]) is int}
    assert shapes == {(N, K), (N, 1), (N,)}


@pytest.mark.usefixtures("fresh_compiler")
def test_a_facade_crosses_a_graph_break():
    def use(fc, x):
        part = fc.weight[5:]
        torch._dynamo.graph_break()
        return x @ part.T

    model, x = Reads(use, "cpu"), torch.randn(3, K)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), model(x))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda fc, x: fc.weight.float() * fc.weight_scale + x, "scaled already"),
        (lambda fc, x: fc.weight.add_(x), "cannot be changed in (compiled|exported) code"),
    ],
)
def test_traced_code_is_refused_likewise(use, message):
    with pytest.raises(RuntimeError, match=message):
        torch.export.export(Reads(use, "cpu"), (torch.ones(K),))
    with pytest.raises(RuntimeError, match=message):
        torch.compile(Reads(use, "cpu"), backend="aot_eager", fullgraph=True)(torch.ones(K))
