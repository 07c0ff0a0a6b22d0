"""quantize_model: what it swaps, what it leaves, and what it says."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import mirgemm
from mirgemm import Fp8Linear, quantize_model
from mirgemm.nn._scheme import RECIPES
from support.checks import assert_same_bits
from support.data import BF16
from support.layers import assert_same_state, snapshot


def linear():
    return nn.Linear(8, 8)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_are_swapped_in_place(device, recipe):
    model = nn.Sequential(nn.Linear(256, 384), nn.ModuleDict({"a": nn.Linear(384, 256, False)}))
    model.to(device, BF16).eval()
    expected = Fp8Linear.from_linear(model[0], recipe).state_dict()
    bias = model[0].bias

    report = quantize_model(model, recipe)
    assert (list(report.converted), report.left) == (["0", "1.a"], {})
    assert_same_state(model[0].state_dict(), expected)
    assert model[0].bias is bias
    assert not model[0].training
    assert report.bytes_before == 2 * 256 * 384 * 2
    assert report.bytes_after == sum(t.nbytes for t in model.state_dict().values()) - bias.nbytes
    assert report.bytes_after <= 0.51 * report.bytes_before


def test_each_float_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = nn.Sequential(*(linear() for _ in range(4)))
    weights, alive = [weakref.ref(layer.weight) for layer in model], []
    quantize = mirgemm._ops._quantize

    def counting(*args, **kwargs):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize(*args, **kwargs)

    monkeypatch.setattr(mirgemm._ops, "_quantize", counting)
    quantize_model(model)
    assert alive == [4, 3, 2, 1]


def test_skip_takes_globs_or_one_glob():
    def left(skip):
        block = nn.ModuleDict({"up": linear(), "down": linear()})
        return quantize_model(nn.ModuleDict({"mlp": block, "hat": linear()}), skip=skip).left

    assert left("hat") == {"hat": "it matches 'hat' in skip"}
    assert list(left(iter(["*.up", "h*"]))) == ["mlp.up", "hat"]
    with pytest.warns(UserWarning, match="'mlp' in skip matches no layer"):
        assert left(["mlp"]) == {}


def test_bad_arguments_change_nothing():
    model = nn.Sequential(linear())
    with pytest.raises(ValueError, match="recipe must be"):
        quantize_model(model, "int8")
    with pytest.raises(TypeError, match=r"model must be an nn.Module, got OrderedDict"):
        quantize_model(model.state_dict())
    assert type(model[0]) is nn.Linear


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def changed(change):
    layer = linear()
    change(layer)
    return layer


def tied(alias=lambda weight: weight):
    embedding, head = nn.Embedding(8, 8), linear()
    head.weight = alias(embedding.weight)
    return nn.Sequential(embedding, head)


UNSAFE = {
    "tied to it.0.weight": tied,
    "weight is tied": lambda: tied(lambda weight: nn.Parameter(weight.detach().T)),
    "also registered as it.1": lambda: nn.Sequential(*[linear()] * 2),
    "MultiheadAttention does not call it": lambda: nn.MultiheadAttention(8, 2),
    "this Doubled has a forward of its own": lambda: Doubled(8, 8),
    "this Linear has a forward of its own": lambda: changed(lambda m: vars(m).update(forward=abs)),
    "it has hooks": lambda: changed(lambda m: m.register_forward_hook(print)),
    "has hooks": lambda: changed(lambda m: m.register_full_backward_hook(print)),
    "parametrization": lambda: weight_norm(linear()),
    "also holds mask": lambda: changed(lambda m: m.register_buffer("mask", torch.ones(8))),
    "not initialized": lambda: nn.LazyLinear(8),
    "torch.float64": lambda: linear().double(),
    "meta device": lambda: linear().to("meta"),
    "FP8 already": lambda: Fp8Linear(8, 8),
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_an_unsafe_layer_is_left_with_its_reason(reason):
    model = nn.ModuleDict({"it": UNSAFE[reason](), "plain": linear()})
    before = list(model["it"].modules())
    report = quantize_model(model)
    assert list(report.converted) == ["plain"]
    (given,) = report.left.values()
    assert reason in given
    assert list(model["it"].modules()) == before


def test_a_model_that_is_itself_a_layer_is_left():
    report = quantize_model(linear())
    assert "(the model)  it has no parent to swap it in; use Fp8Linear.from_linear" in str(report)


def test_harmless_likenesses_are_swapped():
    class Initialized(nn.Linear):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    block, first, second = nn.Sequential(linear()), linear(), linear()
    first.weight, second.weight = map(nn.Parameter, torch.randn(2, 8, 8))
    second.bias = first.bias
    model = nn.Sequential(block, block, first, second, Initialized(8, 8))
    assert list(quantize_model(model).converted) == ["0.0", "2", "3", "4"]
    assert model[2].bias is model[3].bias


@torch.no_grad()
def test_pytorchs_transformer_still_runs_its_fast_path():
    model = nn.Transformer(32, 4, 1, 1, 64, batch_first=True).eval()
    x = torch.randn(2, 5, 32)
    expected = model(x, x)
    report = quantize_model(model)
    assert list(report.converted) == ["decoder.layers.0.linear1", "decoder.layers.0.linear2"]
    assert relative_error(model(x, x), expected) < 0.05


def test_a_model_on_the_meta_device_is_converted_for_loading():
    def build():
        return nn.Sequential(tied(), linear())

    source = build()
    with torch.device("meta"):
        model = build()
    assert quantize_model(model) == quantize_model(source)
    model.load_state_dict(snapshot(source), assign=True)
    assert_same_bits(model(torch.arange(8)), source(torch.arange(8)))


def test_the_report_folds_layers_that_differ_in_an_index():
    blocks = [nn.ModuleDict({"fc1": nn.Linear(500, 400), "fc2": linear()}) for _ in range(3)]
    model = nn.ModuleDict({"layers": nn.ModuleList(blocks), "ends": tied()})
    assert str(quantize_model(model, "block", skip="*.fc2")).splitlines() == [
        "Converted 3 of 7 layers, from 2.4 MB to 600.2 kB",
        "  layers.*.fc1 (3)  weight_scale=128x128, act_quant=group",
        "Left as they were",
        "  layers.*.fc2 (3)  it matches '*.fc2' in skip",
        "  ends.1            its weight is tied to ends.0.weight",
    ]


@pytest.mark.parametrize(
    ("family", "sizes", "left"),
    [
        ("gpt2", {"n_embd": 64, "n_layer": 1, "n_head": 2}, {"lm_head"}),
        (
            "llama",
            {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1},
            {"lm_head"},
        ),
        ("falcon", {"hidden_size": 284, "num_hidden_layers": 1}, {"lm_head"}),
        ("t5", {"d_model": 64, "d_ff": 96, "num_layers": 1}, {"lm_head"}),
    ],
)
@torch.no_grad()
def test_transformers_models(device, family, sizes, left):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, vocab_size=100, **sizes)
    tokens = torch.randint(100, (2, 12), device=device)
    if config.is_encoder_decoder:
        auto, inputs = transformers.AutoModelForSeq2SeqLM, {"decoder_input_ids": tokens}
    else:
        auto, inputs = transformers.AutoModelForCausalLM, {}
    original = auto.from_config(config).to(device).eval()
    model = copy.deepcopy(original)

    report = quantize_model(model)
    assert len(report.converted) >= 4
    assert {name.rpartition(".")[2] for name in report.left} == left
    assert (
        0 < relative_error(model(tokens, **inputs).logits, original(tokens, **inputs).logits) < 0.15
    )


def test_falcons_layer_is_plain_until_its_forward_is_overridden():
    falcon = pytest.importorskip("transformers.models.falcon.modeling_falcon")

    class Negated(falcon.FalconLinear):
        def forward(self, x):
            return -super().forward(x)

    layer, x = falcon.FalconLinear(8, 8), torch.randn(3, 8)
    torch.testing.assert_close(layer(x), nn.Linear.forward(layer, x))
    assert list(quantize_model(nn.Sequential(layer, Negated(8, 8))).converted) == ["0"]
