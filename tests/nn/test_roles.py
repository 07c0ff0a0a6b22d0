"""Output heads, routers and gates stay float unless they are included."""

import copy
import io
import pickle

import pytest
import torch
import transformers
from torch import nn

import mirgemm
from mirgemm import Fp8Linear, quantize_model
from support import language_models
from support.checks import assert_same_bits
from support.layers import assert_same_state

HEAD, ROUTER = (
    f"it is {role}, and not in include" for role in ("an output head", "a router or gate")
)


def by_role(model):
    left = quantize_model(model).left
    return {name: reason for name, reason in left.items() if reason in (HEAD, ROUTER)}


def parts(**modules):
    return nn.ModuleDict(modules)


def mlp(gate="gate"):
    """Narrower inside than out, as an expert is."""
    return parts(**{gate: nn.Linear(32, 16)}, up=nn.Linear(32, 16), down=nn.Linear(16, 32))


def series(make=mlp, count=2):
    return nn.ModuleList(make() for _ in range(count))


class TopKGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.wg = nn.Linear(32, 4)


OWN_MODELS = {
    "named head": (lambda: parts(body=mlp(), head=nn.Linear(32, 100)), {"head": HEAD}),
    "head of several layers": (
        lambda: parts(classifier=nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 5))),
        {"classifier.2": HEAD},
    ),
    "several heads": (
        lambda: parts(lm_heads=series(lambda: nn.Linear(32, 64))),
        {"lm_heads.0": HEAD, "lm_heads.1": HEAD},
    ),
    "an output for each token": (
        lambda: nn.Sequential(
            nn.Embedding(100, 32), nn.Linear(32, 100), nn.Linear(100, 32), nn.Linear(32, 100)
        ),
        {"3": HEAD},
    ),
    "narrow layer after the blocks": (
        lambda: parts(fc=nn.Linear(8, 32), blocks=series(), readout=nn.Linear(32, 3)),
        {"readout": HEAD},
    ),
    "wide layer after the blocks": (
        lambda: parts(blocks=series(), fc=nn.Linear(32, 1000)),
        {"fc": HEAD},
    ),
    "an output for each expert": (
        lambda: parts(chooser=nn.Linear(32, 2), experts=series()),
        {"chooser": ROUTER},
    ),
    "named gate": (lambda: parts(gate=nn.Linear(32, 2), branches=series()), {"gate": ROUTER}),
    "gate of a class": (lambda: parts(pick=TopKGate(), branches=series()), {"pick.wg": ROUTER}),
    "router of several layers": (
        lambda: parts(router=nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 2)), branches=series()),
        {"router.0": ROUTER, "router.1": ROUTER},
    ),
    "gated MLPs": (
        lambda: parts(
            a=mlp(),
            b=mlp("gate_proj"),
            c=mlp("w_gate"),
            d=parts(gate_up=nn.Linear(32, 16), down=nn.Linear(8, 32)),
        ),
        {},
    ),
    "plain MLP": (lambda: parts(fc=nn.Linear(8, 32), proj_out=nn.Linear(32, 8)), {}),
    "attention's heads": (
        lambda: parts(blocks=series(lambda: parts(heads=series(), output=nn.Linear(32, 32)))),
        {},
    ),
}


@pytest.mark.parametrize("kind", OWN_MODELS)
def test_a_users_own_model(kind):
    build, expected = OWN_MODELS[kind]
    assert by_role(build()) == expected


@pytest.mark.parametrize(
    ("architecture", "heads", "routers"),
    [
        ("LlamaForCausalLM", ["lm_head"], []),
        ("LlamaForSequenceClassification", ["score"], []),
        ("BertForMaskedLM", ["cls.predictions.decoder"], []),
        ("BertForQuestionAnswering", ["qa_outputs"], []),
        ("RobertaForSequenceClassification", ["classifier.dense", "classifier.out_proj"], []),
        ("ViTForImageClassification", ["classifier"], []),
        ("Phi3ForCausalLM", ["lm_head"], []),
        ("Qwen2MoeForCausalLM", ["lm_head"], ["model.layers.0.mlp.shared_expert_gate"]),
        ("HunYuanMoEV1ForCausalLM", ["lm_head"], ["model.layers.0.mlp.gate.wg"]),
    ],
)
def test_transformers_models(architecture, heads, routers):
    cls = getattr(transformers, architecture)
    config = cls.config_class(num_hidden_layers=1, tie_word_embeddings=False, head_dim=128)
    with torch.device("meta"):
        model = cls(config)
    assert by_role(model) == dict.fromkeys(heads, HEAD) | dict.fromkeys(routers, ROUTER)


@pytest.mark.parametrize("family", ["Flux", "SD3", "PixArt"])
def test_diffusers_models(family):
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        model = getattr(diffusers, f"{family}Transformer2DModel")(num_layers=1)
    assert by_role(model) == {"proj_out": HEAD}


def mixture():
    return parts(router=nn.Linear(32, 2), experts=series(), head=nn.Linear(32, 100))


def test_include_converts_them_and_skip_wins():
    assert quantize_model(mixture(), include="head").left == {"router": ROUTER}
    report = quantize_model(mixture(), include=iter(["*"]), skip="head")
    assert report.left == {"head": "it matches 'head' in skip"}
    with pytest.warns(UserWarning, match="'heads' in include matches no layer"):
        quantize_model(mixture(), include="heads")


def test_include_does_not_untie_a_head():
    assert "tied" in quantize_model(language_models.tied_llama(), include="*").left["lm_head"]


def test_from_pretrained_takes_include(tmp_path):
    language_models.llama().save_pretrained(tmp_path)
    assert type(mirgemm.from_pretrained(tmp_path, recipe="row").lm_head) is nn.Linear
    model = mirgemm.from_pretrained(tmp_path, recipe="row", include="lm_head")
    assert type(model.lm_head) is Fp8Linear
    with pytest.warns(UserWarning, match="'head' in include matches no layer"):
        mirgemm.from_pretrained(tmp_path, recipe="row", include="head")
    with pytest.raises(ValueError, match="include needs a recipe"):
        mirgemm.from_pretrained(tmp_path, include="lm_head")


def converted(model, **options):
    quantize_model(model, "block", **options)
    return model


@pytest.mark.parametrize("options", [{}, {"assign": True}, {"strict": False}], ids=str)
@pytest.mark.parametrize("way", ["itself", "a copy", "inside another", "from_pretrained"])
def test_a_state_dict_with_other_layers_in_fp8_loads_exactly(way, options, tmp_path):
    source = converted(language_models.llama(), include="lm_head", skip="*.down_proj")
    model = language_models.llama()
    if way == "from_pretrained":
        model.save_pretrained(tmp_path)
        model = mirgemm.from_pretrained(tmp_path, recipe="block")
    else:
        model = copy.deepcopy(converted(model)) if way == "a copy" else converted(model)
    if way == "inside another":
        parts(it=model).load_state_dict(parts(it=source).state_dict(), **options)
    else:
        model.load_state_dict(source.state_dict(), **options)
    assert_same_state(model.state_dict(), source.state_dict())
    assert_same_bits(language_models.logits(model), language_models.logits(source))


def test_a_meta_model_shows_the_dtype_of_the_tensors_that_it_is_assigned():
    with torch.device("meta"):
        model = converted(mixture())
    model.load_state_dict(converted(mixture().bfloat16()).state_dict(), assign=True)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_a_conv1d_stays_float_where_its_weight_could_be_read_the_wrong_way_round():
    class Own(nn.ModuleDict):
        pass

    conv1d = transformers.pytorch_utils.Conv1D
    model = Own({"square": conv1d(8, 8), "wide": conv1d(16, 8)})
    assert list(quantize_model(model).left) == ["square"]
    assert list(quantize_model(model, include="square").converted) == ["square"]


def test_a_float_models_state_dict_is_still_refused():
    with pytest.raises(RuntimeError, match="load float weights before quantize_model"):
        converted(mixture()).load_state_dict(mixture().state_dict())


def test_fp8_codes_are_never_copied_into_a_layer_that_has_to_stay_float():
    model = mixture()
    model.head.register_forward_hook(print)
    before = converted(model).head.weight.clone()
    with pytest.raises(RuntimeError, match=r"head.weight is FP8, but .*: it has hooks"):
        model.load_state_dict(converted(mixture(), include="*").state_dict(), strict=False)
    assert_same_bits(model.head.weight, before)


def test_a_converted_model_pickles_without_private_names():
    model = converted(mixture())
    assert b"mirgemm." not in pickle.dumps(model)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([Fp8Linear, nn.Linear, nn.ModuleDict, nn.ModuleList]):
        assert_same_state(torch.load(file).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["RTDetrForObjectDetection", "RfDetrForObjectDetection"])
def test_a_detectors_classes_and_boxes_come_from_float_layers(name):
    cls = getattr(transformers, name)
    with torch.device("meta"):
        model = cls(cls.config_class())
    report = mirgemm.quantize_model(model)
    outputs = {model.get_submodule(layer).out_features for layer in report.converted}
    assert outputs
    assert outputs.isdisjoint([model.config.num_labels, 4])
