"""Fp8Linear: its results, and that nothing done to a module spoils its state."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
from torch import nn

import mirgemm
from mirgemm import Fp8Linear
from mirgemm.nn._scheme import RECIPES
from support import reference
from support.checks import assert_accurate, assert_same_bits
from support.data import BF16, E4M3, E5M2, F16, F32, FLOATS, bits, normal
from support.layers import (
    FORMS,
    assert_same_state,
    exact_product,
    float_weight,
    make_layer,
    snapshot,
    stored,
)

every_form = pytest.mark.parametrize("form", FORMS)
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


@every_form
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_results(device, form, dtype):
    layer = make_layer(form, 200, 136, device, dtype)
    for shape in (200,), (0, 200), (3, 200), (2, 20, 200):
        x = normal(shape, dtype, device)
        y = layer(x).detach()
        assert y.dtype == dtype
        assert_accurate(y, exact_product(layer, x))


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("row", {}),
        ("block", {"block": (128, 128)}),
        ("tensor", {"per_tensor": True}),
        ("weight_only", {}),
    ],
)
def test_from_linear_quantizes_by_the_recipe(device, recipe, options):
    linear = nn.Linear(200, 136, device=device, dtype=BF16).eval()
    linear.bias.requires_grad_(False)
    layer = Fp8Linear.from_linear(linear, recipe)
    weight, scale = reference.quantize(linear.weight.detach(), **options)
    expected = {"weight": weight, "bias": linear.bias, "weight_scale": scale}
    assert_same_state(layer.state_dict(), expected)
    assert (layer.in_features, layer.out_features) == (200, 136)
    assert (layer.training, layer.bias.requires_grad) == (False, False)
    assert layer.bias.data_ptr() != linear.bias.data_ptr()


def test_a_new_layer_starts_as_nn_linear_does():
    layer = Fp8Linear(64, 32, bias=False, recipe="block")
    torch.manual_seed(0)
    expected = Fp8Linear.from_linear(nn.Linear(64, 32, bias=False), "block")
    assert_same_state(layer.state_dict(), expected.state_dict())
    assert list(layer.state_dict()) == ["weight", "weight_scale"]
    assert repr(layer) == (
        "Fp8Linear(in_features=64, out_features=32, bias=False, "
        "weight_scale=128x128, act_quant=group)"
    )


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"recipe must be 'row', .* 'weight_only', got 'rows'"):
        Fp8Linear(4, 4, recipe="rows")
    with pytest.raises(RuntimeError, match=r"dtype must be bfloat16, .* got torch.float8_e4m3fn"):
        Fp8Linear(4, 4, dtype=E4M3)
    with pytest.raises(TypeError, match=r"linear must be an nn.Linear .* got Conv1d"):
        Fp8Linear.from_linear(nn.Conv1d(4, 4, 1))
    with pytest.raises(RuntimeError, match=r"linear.weight must be .* got torch.float64"):
        Fp8Linear.from_linear(nn.Linear(4, 4).double())


@every_form
def test_an_fp8_input_is_refused(form):
    with pytest.raises(RuntimeError, match=r"input must be .* got torch.float8_e4m3fn"):
        make_layer(form, 32, 8)(torch.ones(32).to(E4M3))


@every_form
def test_casts_change_only_the_bias(device, form):
    model = nn.Sequential(make_layer(form, 200, 136, device))
    expected = snapshot(model)
    for cast, dtype in [
        (lambda: model.to(BF16), BF16),
        (model.half, F16),
        (model.double, torch.float64),
        (lambda: model.type(F16), F16),
        (lambda: model.to("cpu", BF16), BF16),
        (lambda: model.to(torch.ones(1, device=device)), F32),
    ]:
        cast()
        expected["0.bias"] = expected["0.bias"].to(dtype)
        assert_same_state(model.state_dict(), expected)
        assert len({tensor.device for tensor in model.state_dict().values()}) == 1
    assert model[0].weight.device.type == device


def test_a_move_with_a_cast_still_moves():
    layer = make_layer("static", 8, 8).to("meta", F16)
    assert [(t.device.type, t.dtype) for t in layer.state_dict().values()] == [
        ("meta", dtype) for dtype in (E4M3, F16, F32, F32)
    ]
    assert layer(torch.empty(3, 8, device="meta")).shape == (3, 8)


def through_torch_save(layer):
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([Fp8Linear]):
        return torch.load(file, weights_only=True)


def through_pickle(layer):
    return pickle.loads(pickle.dumps(layer))


@every_form
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save, through_pickle])
def test_a_copy_is_whole_and_its_own(device, form, duplicate):
    layer, x = make_layer(form, 200, 136, device), normal((3, 200), F32, device)
    expected, other = snapshot(layer), duplicate(layer)
    assert_same_state(other.state_dict(), expected)
    assert_same_bits(other(x), layer(x))
    assert [p.requires_grad for p in other.parameters()] == [False, True]
    bits(other.weight).zero_()
    assert_same_state(layer.state_dict(), expected)


def test_a_deep_copy_keeps_a_shared_weight_shared():
    model = nn.Sequential(Fp8Linear(8, 8), Fp8Linear(8, 8))
    model[1].weight = model[0].weight
    first, second = copy.deepcopy(model)
    assert first.weight is second.weight is not model[0].weight


def test_a_pickle_names_nothing_private_and_holds_plain_options():
    layer = make_layer("mx", 64, 8)
    report = mirgemm.quantize_model(nn.Sequential(nn.Linear(4, 4)))
    texts = {str(text) for _, text, _ in pickletools.genops(pickle.dumps((layer, report), 2))}
    assert {text for text in texts if "mirgemm" in text} == {
        "mirgemm Fp8Linear",
        "mirgemm ConversionReport",
    }
    # Stored pickles hold these, so they may never change.
    state = layer.__getstate__()
    assert state["_fp8_dtypes"] == {"weight": E4M3, "weight_scale": torch.float8_e8m0fnu}
    assert state["_scheme"] == {
        "w_block": (1, 32),
        "act_quant": "group",
        "x_block": None,
        "act_pow2": True,
        "act_amax_limit": None,
    }


@every_form
@pytest.mark.parametrize("way", ["copy", "assign", "to_empty"])
def test_a_state_dict_loads(device, form, way):
    source, layer = (make_layer(form, 200, 136, device) for _ in range(2))
    if way != "copy":
        layer.to("meta")
    if way == "to_empty":
        layer.to_empty(device=device)
    layer.load_state_dict(source.state_dict(), assign=way == "assign")
    assert_same_state(layer.state_dict(), source.state_dict())
    assert (layer.weight.data_ptr() == source.weight.data_ptr()) == (way == "assign")
    assert not layer.weight.requires_grad


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("weight", lambda t: t.to(BF16), "must be torch.float8_e4m3fn, got torch.bfloat16"),
        ("weight", lambda t: t.to(E5M2), "must be torch.float8_e4m3fn, got torch.float8_e5m2"),
        ("weight", lambda t: t[1:], r"must have shape \[8, 16\], got \[7, 16\]"),
        ("weight_scale", lambda t: t[0], r"must have shape \[8, 1\], got \[1\]"),
        ("weight_scale", lambda t: t.float(), "must be torch.bfloat16, got torch.float32"),
    ],
)
def test_a_tensor_that_does_not_fit_loads_nothing(name, spoil, message, options):
    model, source = (nn.Sequential(make_layer("capped", 16, 8)) for _ in range(2))
    before, state = snapshot(model), source.state_dict()
    state[f"0.{name}"] = spoil(state[f"0.{name}"])
    with pytest.raises(RuntimeError, match=f"mirgemm: 0.{name} {message}"):
        model.load_state_dict(state, **options)
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("absent", ["weight", "weight_scale", "input_scale"])
def test_weights_and_scales_load_only_together(absent, assign):
    layer, state = make_layer("static", 16, 8), make_layer("static", 16, 8).state_dict()
    before = snapshot(layer)
    del state[absent]
    with pytest.raises(RuntimeError, match=f"came without {absent};"):
        layer.load_state_dict(state, strict=False, assign=assign)
    assert_same_state(layer.state_dict(), before)


def test_a_scale_is_not_dropped_by_a_layer_that_has_none():
    layer = make_layer("unscaled", 16, 8)
    state = layer.state_dict() | {"weight_scale": torch.tensor(2.0)}
    with pytest.raises(RuntimeError, match="weight_scale would be dropped"):
        layer.load_state_dict(state, strict=False)


def test_shards_load_if_they_keep_a_layer_together_or_fill_a_meta_one():
    layer, state = Fp8Linear(16, 8), Fp8Linear(16, 8).state_dict()
    for shard in ["bias"], [], ["weight", "weight_scale"]:
        layer.load_state_dict({name: state[name] for name in shard}, strict=False)
    assert_same_state(layer.state_dict(), state)
    layer.to("meta")
    for name, tensor in state.items():
        layer.load_state_dict({name: tensor}, strict=False, assign=True)
    assert_same_state(layer.state_dict(), state)


def test_a_scale_may_be_widened_on_loading():
    layer, state = Fp8Linear(16, 8), make_layer("capped", 16, 8).state_dict()
    layer.load_state_dict(state)
    assert_same_bits(layer.weight_scale, state["weight_scale"].float())


@every_form
def test_requantizing_keeps_the_storage_and_the_form(device, form):
    layer, weight = make_layer(form, 200, 136, device), torch.randn(136, 200, requires_grad=True)

    def layout():
        return [(t.data_ptr(), t.shape, t.dtype) for t in layer.state_dict().values()]

    before = layout()
    assert layer.requantize_(weight) is layer
    assert layout() == before
    error = (float_weight(layer).cpu() - weight).norm() / weight.norm()
    assert error < (0.06 if stored(layer)[0].dtype == E5M2 else 0.03)


@every_recipe
def test_requantizing_gives_the_bits_of_a_new_layer(device, recipe):
    linear = nn.Linear(200, 136, bias=False, device=device)
    layer = Fp8Linear(200, 136, False, device, recipe=recipe).requantize_(linear.weight)
    assert_same_state(layer.state_dict(), Fp8Linear.from_linear(linear, recipe).state_dict())


def test_requantizing_zeros_leaves_no_zero_in_a_float16_scale():
    layer = make_layer("half_grid", 8, 8).requantize_(torch.zeros(8, 8))
    assert not float_weight(layer).any()


def test_a_bad_weight_is_not_requantized():
    layer = Fp8Linear(16, 8)
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=r"weight must have shape \[8, 16\], got \[1, 16\]"):
        layer.requantize_(torch.ones(1, 16))
    with pytest.raises(RuntimeError, match=r"weight must be bfloat16, .* got torch.float8_e4m3fn"):
        layer.requantize_(stored(layer)[0])
    assert_same_state(layer.state_dict(), before)
    with pytest.raises(RuntimeError, match="meta device has no storage"):
        layer.to("meta").requantize_(torch.ones(8, 16))


@pytest.mark.cuda
@torch.no_grad()
def test_a_captured_graph_sees_new_weights():
    layer, x = make_layer("block", 256, 128, "cuda", BF16), normal((4, 256), BF16, "cuda")
    old, graph = layer(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    layer.requantize_(torch.randn(128, 256))
    graph.replay()
    assert_same_bits(y, layer(x))
    assert not torch.equal(y, old)


@every_recipe
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_autocast_casts_the_input(device, recipe, dtype):
    layer, x = make_layer(recipe, 64, 32, device), normal((3, 64), F32, device).requires_grad_()
    with torch.autocast(device, dtype):
        y = layer(x)
    assert_same_bits(y, layer(x.to(dtype)))
    y.sum().backward()
    assert (x.grad.dtype, layer.bias.grad.dtype) == (F32, F32)


@every_form
def test_an_adapter_before_the_layer_gets_its_gradient(device, form):
    adapter, layer = nn.Linear(8, 200, device=device), make_layer(form, 200, 136, device)
    x, grad = normal((20, 8), F32, device), normal((20, 136), F32, device)
    layer(adapter(x)).backward(grad)
    expected = (grad @ float_weight(layer)).T @ x
    torch.testing.assert_close(adapter.weight.grad, expected, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(layer.bias.grad, grad.sum(0))
    assert layer.weight.grad is None


def test_an_unfrozen_weight_is_not_ignored():
    y = Fp8Linear(8, 8).requires_grad_()(torch.ones(8))
    with pytest.raises(RuntimeError, match="no gradient for w"):
        y.sum().backward()
