"""`from_pretrained` over several devices and the disk."""

import copy
import gc

import pytest
import torch

import mirgemm
from support import language_models
from support.checkpoints import assert_same_state, quantized
from support.language_models import llama, logits, tokens


def on_disk(model):
    return [name for name, place in model.hf_device_map.items() if place == "disk"]


@pytest.mark.parametrize("stored", ["float", "fp8"])
@pytest.mark.parametrize(
    ("build", "recipe"), [("tied_llama", "row"), ("gpt2", "block"), ("mixture", "block")]
)
def test_a_model_on_the_disk_runs_and_saves_as_one_in_memory(build, recipe, stored, tmp_path):
    getattr(language_models, build)().bfloat16().save_pretrained(folder := tmp_path / "model")
    expected = mirgemm.from_pretrained(folder, recipe=recipe)
    if stored == "fp8":
        expected.save_pretrained(folder)
        recipe = None
    model = mirgemm.from_pretrained(folder, recipe=recipe, device_map={"": "disk"})
    assert all(parameter.is_meta for parameter in model.parameters())
    for _ in range(2):
        model.save_pretrained(tmp_path / "again")
        assert torch.equal(logits(mirgemm.from_pretrained(tmp_path / "again")), logits(expected))
        assert torch.equal(model(tokens()).logits, expected(tokens()).logits)


@pytest.mark.usefixtures("unfused")
def test_an_automatic_map_counts_fp8_bytes(tmp_path):
    llama(num_hidden_layers=6).save_pretrained(tmp_path)
    expected = mirgemm.from_pretrained(tmp_path, recipe="row")
    size = sum(tensor.nbytes for tensor in expected.state_dict().values())

    def load(room):
        memory = {"cpu": int(room * size)}
        return mirgemm.from_pretrained(tmp_path, recipe="row", device_map="auto", max_memory=memory)

    assert_same_state(load(1.5), expected)
    assert "model.layers.5" in on_disk(model := load(0.7))
    assert "model.layers.0" not in on_disk(model)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(tokens(), **options), expected.generate(tokens(), **options))


@pytest.mark.cuda
@pytest.mark.parametrize("build", ["tied_llama", "mixture"])
@pytest.mark.parametrize("place", ["cpu", "disk", 1])
@pytest.mark.usefixtures("unfused")
def test_a_model_spans_a_gpu_and_another_place(place, build, tmp_path):
    if place == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    mirgemm.quantize_model(original := getattr(language_models, build)().cuda(), "block")
    original.save_pretrained(tmp_path)
    names = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(names, 0) | {"model.layers.1": place}
    model = mirgemm.from_pretrained(tmp_path, device_map=places)
    expected = logits(mirgemm.from_pretrained(tmp_path, device_map="auto", max_memory={0: "1GB"}))
    assert torch.equal(logits(model), expected)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(mirgemm.from_pretrained(tmp_path / "again", device=0)), expected)


def test_models_share_an_offload_folder_and_leave_it_empty(tmp_path):
    options = {"recipe": "row", "device_map": {"": "disk"}, "offload_folder": tmp_path / "offload"}
    for name in "ab":
        llama().save_pretrained(tmp_path / name)
    first = copy.deepcopy(mirgemm.from_pretrained(tmp_path / "a", **options))
    mirgemm.from_pretrained(tmp_path / "b", **options)
    gc.collect()
    expected = mirgemm.from_pretrained(tmp_path / "a", recipe="row")
    assert torch.equal(first(tokens()).logits, expected(tokens()).logits)
    del first
    gc.collect()
    assert not list((tmp_path / "offload").iterdir())


def test_the_other_arguments_of_transformers_are_taken(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "inner", variant="small", max_shard_size="300KB")
    options = {"recipe": "row", "subfolder": "inner", "variant": "small", "device_map": "cpu"}
    assert mirgemm.from_pretrained(tmp_path, dtype="auto", **options).dtype == torch.bfloat16
    assert mirgemm.from_pretrained(tmp_path, dtype="float16", **options).dtype == torch.float16


def test_a_bad_map_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    for message, options in {
        "device or device_map": {"device": "cpu", "device_map": "auto"},
        r"no device for lm_head\.weight": {"device_map": {"model": "cpu"}},
        "dtype must be one of auto": {"dtype": "half"},
    }.items():
        with pytest.raises(ValueError, match=message):
            mirgemm.from_pretrained(tmp_path, recipe="row", **options)


@pytest.mark.parametrize("recipe", [None, "row"])
def test_an_offloaded_model_is_not_loaded_into(recipe, tmp_path):
    (floats := llama()).save_pretrained(tmp_path / "float")
    mirgemm.save_checkpoint(quantized("row", llama()), tmp_path / "other")
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "offload"}
    model = type(floats).from_pretrained(tmp_path / "float", **options)
    if recipe:
        mirgemm.quantize_model(model, recipe)
    with pytest.raises(RuntimeError, match="the model is offloaded"):
        mirgemm.load_checkpoint(model, tmp_path / "other")
