"""`MirgemmConfig` in transformers' own `from_pretrained`."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

import mirgemm
from support import language_models
from support.checkpoints import assert_same_state, edited
from support.language_models import llama, logits, model_with_its_own_code
from support.process import run_python


def load(model, folder, *arguments, **options):
    config = mirgemm.MirgemmConfig(*arguments)
    return type(model).from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.parametrize(
    ("build", "recipe", "skip", "include"),
    [
        ("llama", "row", (), ()),
        ("llama", "tensor", "*.mlp.*", "lm_head"),
        ("tied_llama", "weight_only", (), "lm_head"),
        ("gpt2", "block", (), ()),
        ("llava", "row", (), ()),
        ("mixture", "block", (), ()),
        ("deepseek_v3", "tensor", (), ()),
        ("granite_moe", "row", (), ()),
    ],
)
def test_it_gives_the_model_of_from_pretrained(build, recipe, skip, include, device, tmp_path):
    (floats := getattr(language_models, build)().bfloat16()).save_pretrained(tmp_path)
    model = load(floats, tmp_path, recipe, skip, include, device_map=device)
    expected = mirgemm.from_pretrained(
        tmp_path, device=device, recipe=recipe, skip=skip, include=include
    )
    assert_same_state(model, expected)
    assert torch.equal(logits(model), logits(expected))
    kinds = [
        {n: (p.dtype, p.requires_grad) for n, p in m.named_parameters()} for m in (model, expected)
    ]
    assert kinds[0] == kinds[1]
    model.save_pretrained(tmp_path / "fp8")
    assert_same_state(mirgemm.from_pretrained(tmp_path / "fp8", device=device), expected)


def test_an_automatic_map_counts_fp8_bytes(tmp_path):
    (floats := llama(num_hidden_layers=6)).save_pretrained(tmp_path)
    size = sum(parameter.nbytes for parameter in floats.parameters())
    model = load(floats, tmp_path, device_map="auto", max_memory={"cpu": size // 2})
    assert_same_state(model, mirgemm.from_pretrained(tmp_path, recipe="row"))


@pytest.mark.usefixtures("unfused")
def test_only_float_layers_may_go_to_the_disk(tmp_path):
    (floats := llama()).save_pretrained(tmp_path)
    for options in {"device_map": {"": "disk"}}, {"device_map": "auto", "max_memory": {"cpu": 1}}:
        with pytest.raises(ValueError, match=r"on the disk, .* mirgemm\.from_pretrained can"):
            load(floats, tmp_path, offload_folder=tmp_path / "offload", **options)
    model = load(floats, tmp_path, device_map={"model": "cpu", "lm_head": "disk"})
    assert torch.equal(logits(model), logits(mirgemm.from_pretrained(tmp_path, recipe="row")))


@pytest.mark.cuda
@pytest.mark.usefixtures("unfused")
def test_a_model_may_be_offloaded_to_the_cpu(tmp_path):
    (floats := llama()).save_pretrained(tmp_path)
    places = {"model.embed_tokens": 0, "model.layers": "cpu", "model.norm": 0, "lm_head": 0}
    model = load(floats, tmp_path, device_map=places | {"model.rotary_emb": 0})
    assert torch.equal(logits(model), logits(load(floats, tmp_path, device_map=0)))


def test_a_layer_that_is_not_stored_stays_float(tmp_path):
    (floats := llama()).save_pretrained(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        del tensors["model.layers.0.mlp.up_proj.weight"]
    model, notes = load(floats, tmp_path, output_loading_info=True)
    assert list(notes["missing_keys"]) == ["model.layers.0.mlp.up_proj.weight"]
    mlp = model.model.layers[0].mlp
    assert (type(mlp.up_proj), type(mlp.down_proj)) == (torch.nn.Linear, mirgemm.Fp8Linear)


def test_a_models_own_code_does_not_reset_its_weights(tmp_path):
    model = model_with_its_own_code(tmp_path).from_pretrained(
        tmp_path, trust_remote_code=True, quantization_config=mirgemm.MirgemmConfig()
    )
    expected = mirgemm.Fp8Linear(128, 128, bias=False)
    expected.requantize_(load_file(tmp_path / "model.safetensors")["layer.weight"])
    assert_same_state(model.layer, expected)


def test_fp8_in_a_format_that_transformers_passes_over_is_refused(tmp_path):
    mirgemm.quantize_model(model := llama())
    model.save_pretrained(tmp_path)
    with edited(tmp_path / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(RuntimeError, match=r"FP8 already: load it with mirgemm\.from_pretrained"):
        load(model, tmp_path)


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(ValueError, match="rows"):
        mirgemm.MirgemmConfig("rows")
    (floats := llama()).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="'head' in skip matches no layer"):
        load(floats, tmp_path, "row", "head")


def test_the_model_is_cast_and_pickled_like_any_converted_one(tmp_path):
    (floats := llama()).save_pretrained(tmp_path)
    model = load(floats, tmp_path)
    assert (model.half().dtype, model.float().dtype) == (torch.float16, torch.float32)
    (tmp_path / "pickle").write_bytes(pickled := pickle.dumps(model))
    assert b"mirgemm._" not in pickled
    script = f"import pickle; print(pickle.load(open('{tmp_path}/pickle', 'rb')).half().dtype)"
    assert run_python(script).stdout == "torch.float16\n"
