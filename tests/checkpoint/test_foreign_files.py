"""Checkpoints as other tools write them, and as they end up on users' disks."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

import mirgemm
from mirgemm._cli import main
from support.checkpoints import FAMILIES, Net, assert_same_state, edited, loaded, refused
from support.data import E4M3
from support.language_models import distance, llama, logits, mixture

FOREIGN = Path(__file__).parents[1] / "data/foreign"
MODELOPT = ["blocks_of_64", "float_inputs", "kv_bias", "mixed", "mxfp8", "per_token"]
TORCHAO = ["blocks", "row", "tensor", "weight_only"]


@pytest.mark.parametrize(
    "name", [*(f"modelopt_{name}" for name in MODELOPT), *(f"torchao_{name}" for name in TORCHAO)]
)
def test_a_checkpoint_gives_the_logits_of_the_library_that_wrote_it(name, tmp_path):
    model, tokens = mirgemm.from_pretrained(FOREIGN / name), torch.arange(16)[None]
    assert sum(isinstance(module, mirgemm.Fp8Linear) for module in model.modules()) == 7
    # Rounding the activations to FP8, or failing to, moves them by several percent.
    assert distance(model(tokens).logits, torch.load(FOREIGN / name / "logits.pt")) < 1e-3
    model.save_pretrained(tmp_path)
    assert_same_state(mirgemm.from_pretrained(tmp_path), model)


def test_modelopts_own_file_is_enough(tmp_path):
    folder = shutil.copytree(FOREIGN / "modelopt_mixed", tmp_path / "model")
    with edited(folder / "config.json") as config:
        del config["quantization_config"]
    assert_same_state(*map(mirgemm.from_pretrained, (folder, FOREIGN / "modelopt_mixed")))
    with edited(folder / "hf_quant_config.json") as config:
        next(iter(config["quantization"]["quantized_layers"].values()))["quant_algo"] = "NVFP4"
    with pytest.raises(RuntimeError, match=r"q_proj\.quant_algo must be .* got 'NVFP4'"):
        mirgemm.from_pretrained(folder)


def test_torchaos_other_tensors_are_refused(tmp_path):
    folder = shutil.copytree(FOREIGN / "torchao_row", tmp_path / "model")
    with safe_open(FOREIGN / "torchao_row/model.safetensors", "pt") as file:
        header = {
            k: text.replace("Float8Tensor", "Int4Tensor") for k, text in file.metadata().items()
        }
        save_file(
            {name: file.get_tensor(name) for name in file.offset_keys()},
            folder / "model.safetensors",
            header,
        )
    with pytest.raises(RuntimeError, match="got 'Int4Tensor'"):
        mirgemm.from_pretrained(folder)


def test_comfyuis_other_formats_are_refused(tmp_path):
    FAMILIES["comfy-records"].write(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors["up.comfy_quant"] = torch.tensor(list(b'{"format": "mxfp8"}'), dtype=torch.uint8)
    with refused(model := Net(), r"up\.comfy_quant\.format must be .* got 'mxfp8'"):
        mirgemm.load_checkpoint(model, tmp_path)


def test_an_embedding_has_one_scale_in_a_block_checkpoint(tmp_path):
    config = transformers.FineGrainedFP8Config(modules_to_convert=["embed_tokens"]).to_dict()
    mirgemm.quantize_model(model := llama(), "block")
    model.save_pretrained(tmp_path)
    codes = (model.model.embed_tokens.weight.detach() * 1024).to(E4M3)
    model.model.embed_tokens.weight.data = codes.float() / 1024
    with edited(tmp_path / "config.json") as values, edited(tmp_path / "model.safetensors") as held:
        values["quantization_config"] = config
        held["model.embed_tokens.weight"] = codes
        held["model.embed_tokens.weight_scale"] = torch.tensor([1 / 1024])
    with pytest.warns(UserWarning, match=r"dequantized: model\.embed_tokens"):
        assert_same_state(mirgemm.from_pretrained(tmp_path), model)


@pytest.fixture
def folder(tmp_path):
    llama().save_pretrained(tmp_path / "model", max_shard_size="600KB")
    return tmp_path / "model"


def load(folder):
    return mirgemm.from_pretrained(folder, recipe="row")


def name_the_weights(folder):
    (folder / "model.safetensors.index.json").rename(folder / "mine.safetensors.index.json")
    llama().save_pretrained(folder / "other")
    (folder / "other/model.safetensors").rename(folder / "model.safetensors")
    with edited(folder / "config.json") as config:
        config["transformers_weights"] = "mine.safetensors.index.json"


def blank_the_generation_config(folder):
    (folder / "generation_config.json").write_text("")


def lose_the_index(folder):
    (folder / "model.safetensors.index.json").unlink()


@pytest.mark.parametrize("change", [name_the_weights, blank_the_generation_config, lose_the_index])
def test_an_unusual_folder_loads_and_converts(change, folder, tmp_path):
    expected = load(folder)
    change(folder)
    assert_same_state(load(folder), expected)
    main(["convert", str(folder), str(tmp_path / "fp8")])
    assert torch.equal(logits(mirgemm.from_pretrained(tmp_path / "fp8")), logits(expected))


def test_the_file_that_a_float_config_names_is_not_saved_over(folder):
    model = load(folder)
    with edited(folder / "config.json") as config:
        config["transformers_weights"] = "mine.safetensors"
    with pytest.raises(FileExistsError, match="would be misread"):
        mirgemm.save_checkpoint(model, folder / "mine.safetensors")


def test_a_config_names_no_file_outside_its_folder(folder):
    with edited(folder / "config.json") as config:
        config["transformers_weights"] = "../model.safetensors"
    with pytest.raises(RuntimeError, match=r"transformers_weights must be .* inside"):
        load(folder)


def test_shards_without_an_index_must_all_be_there(folder):
    lose_the_index(folder)
    min(folder.glob("*.safetensors")).unlink()
    with pytest.raises(RuntimeError, match="but no index"):
        load(folder)


@pytest.mark.parametrize("pattern", ["model-00002-*", "*.index.json", "config.json"])
def test_a_git_lfs_pointer_is_named(pattern, folder):
    (file,) = folder.glob(pattern)
    file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(RuntimeError, match=f"{file.name}: is a Git LFS pointer"):
        load(folder)


def test_a_file_that_may_not_be_read_is_named(tmp_path, monkeypatch):
    mirgemm.save_checkpoint(Net(), file := tmp_path / "net.safetensors")
    # File modes do not stop root, as whom tests may run.
    monkeypatch.setattr(Path, "open", Mock(side_effect=PermissionError(13, "Permission denied")))
    with pytest.raises(RuntimeError, match=r"net\.safetensors: cannot be read: Permission denied"):
        loaded(file)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("layer", ["self_attn.k_proj", "block_sparse_moe.experts.1.w2"])
def test_weights_that_are_not_finite_are_refused(layer, value, tmp_path, capsys):
    mixture().save_pretrained(source := tmp_path / "source")
    with edited(source / "model.safetensors") as tensors:
        tensors[name := f"model.layers.1.{layer}.weight"][3, 5] = value
    with pytest.raises(RuntimeError, match=f"{name} holds NaN or infinite"):
        load(source)
    with pytest.raises(SystemExit):
        main(["convert", str(source), str(tmp_path / "fp8")])
    assert f"{name} holds NaN or infinite" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 10**6}, {"text_config": {"n_layer": 10**12}}], ids=json.dumps
)
def test_more_layers_than_are_stored_are_never_built(change, folder):
    with edited(folder / "config.json") as config:
        config |= change
    with pytest.raises(RuntimeError, match="must be a count of layers that 21 stored tensors"):
        load(folder)
