"""Whatever mirgemm writes, plain transformers loads as the same model, and mirgemm bit for bit."""

import copy
import warnings

import pytest
import torch
import transformers

import mirgemm
from mirgemm._checkpoint.convert import convert
from mirgemm._checkpoint.hub import Source
from support.architectures import ARCHITECTURES, build, result_of
from support.checkpoints import assert_same_state, dequantized, loaded_by_transformers
from support.data import BF16, F16, F32
from support.language_models import distance

pytest.importorskip("accelerate")
pytest.importorskip("compressed_tensors")

# Rounding activations to FP8 costs these models up to 0.1. A wrong scale costs far more.
ROUNDING = 0.15
# mirgemm refuses float checkpoints in which transformers has to split tensors as it loads them.
FUSED_WHEN_SAVED = ["NomicBertModel"]


@pytest.mark.parametrize(
    ("recipe", "include", "dtype"),
    [
        ("row", [], F32),
        ("block", [], F32),
        ("tensor", [], BF16),
        ("weight_only", [], BF16),
        ("row", ["*"], BF16),
        ("block", ["*"], BF16),
    ],
    ids=["row", "block", "tensor", "weight_only", "row-included", "block-included"],
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_saved_or_converted_model_stays_the_same(name, recipe, include, dtype, device, tmp_path):
    floats = build(name).to(dtype)
    floats.save_pretrained(tmp_path / "float", save_original_format=name not in FUSED_WHEN_SAVED)
    if dtype != F32:  # which keeps a few tensors in float32
        floats = type(floats).from_pretrained(tmp_path / "float")
    model = copy.deepcopy(floats)
    skip = [next(n for n, m in model.named_modules() if is_linear(m))] if include else []
    mirgemm.quantize_model(model, recipe, skip=skip, include=include)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mirgemm")
        mirgemm.save_checkpoint(model, tmp_path / "saved")
        convert(Source(tmp_path / "float"), tmp_path / "converted", recipe, skip, include)
    for folder in "saved", "converted":
        assert_stays_the_same(model, floats, tmp_path / folder, device)


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "LlavaForConditionalGeneration"])
@pytest.mark.parametrize("recipes", [("row", "tensor"), ("block", "row")], ids="+".join)
def test_a_mix_of_recipes_in_float16_stays_the_same(name, recipes, device, tmp_path):
    build(name).to(F16).save_pretrained(tmp_path / "float")
    floats = getattr(transformers, name).from_pretrained(tmp_path / "float")
    mirgemm.quantize_model(
        model := copy.deepcopy(floats), recipes[0], skip="*Dense*" if "T5" in name else "*.mlp.*"
    )
    mirgemm.quantize_model(model, recipes[1])
    mirgemm.save_checkpoint(model, tmp_path / "saved")
    assert_stays_the_same(model, floats, tmp_path / "saved", device)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers_own_loader_quantizes_alike(name, tmp_path):
    (floats := build(name).to(BF16)).save_pretrained(tmp_path)
    mirgemm.quantize_model(expected := type(floats).from_pretrained(tmp_path))
    model = type(floats).from_pretrained(tmp_path, quantization_config=mirgemm.MirgemmConfig())
    assert_same_state(model, expected)


def test_a_model_loads_without_its_head(tmp_path):
    floats = build("LlamaForCausalLM")
    mirgemm.quantize_model(model := copy.deepcopy(floats), skip="*.q_proj")
    mirgemm.save_checkpoint(model, tmp_path)
    theirs = transformers.AutoModel.from_pretrained(tmp_path)
    assert distance(result_of(theirs), result_of(dequantized(model, floats).model)) < ROUNDING


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_a_tower_loads_alone(recipe, tmp_path):
    (floats := build("CLIPModel")).save_pretrained(tmp_path / "float")
    mirgemm.quantize_model(model := copy.deepcopy(floats), recipe, skip="vision*.fc1")
    mirgemm.save_checkpoint(model, tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "saved")
    convert(Source(tmp_path / "float"), tmp_path / "converted", recipe, ["vision*.fc1"])
    twin = dequantized(model, floats)
    for folder in "saved", "converted":
        for tower in twin.text_model, twin.vision_model:
            theirs = type(tower).from_pretrained(tmp_path / folder)
            assert distance(result_of(theirs), result_of(tower)) < ROUNDING


def assert_stays_the_same(model, floats, folder, device):
    assert_same_state(mirgemm.from_pretrained(folder), model)
    twin = dequantized(model, floats).to(device)
    theirs = loaded_by_transformers(twin, folder, device)
    assert distance(result_of(theirs), result_of(twin)) < ROUNDING


def is_linear(module):
    return isinstance(module, torch.nn.Linear | transformers.pytorch_utils.Conv1D)
