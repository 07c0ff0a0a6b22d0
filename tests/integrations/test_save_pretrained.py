"""`save_pretrained` of transformers and diffusers writes what `save_checkpoint` writes."""

import copy
import json
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import mirgemm
from support.checkpoints import assert_same_state, edited, file_bytes, loaded, quantized
from support.diffusion import diffusion_model
from support.language_models import llama, logits, model_with_its_own_code, qwen3_moe
from support.process import run_python


def whole():
    return quantized("row", llama(num_hidden_layers=1))


def linear_by_hand():
    model = llama(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = mirgemm.Fp8Linear.from_linear(mlp.up_proj)
    return model


def experts_by_hand():
    model = qwen3_moe(num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.experts = mirgemm.Fp8Experts.from_experts(mlp.experts)
    return model


@pytest.mark.parametrize("build", [whole, linear_by_hand, experts_by_hand])
def test_it_writes_the_same_checkpoint(build, tmp_path):
    mirgemm.save_checkpoint(original := build(), tmp_path / "expected")
    pickled = pickle.dumps(original)
    assert b"mirgemm.nn" not in pickled
    for model in original, copy.deepcopy(original), pickle.loads(pickled):
        for options in {}, {"state_dict": original.state_dict()}:
            model.save_pretrained(tmp_path / "saved", **options)
            assert_same_state(mirgemm.from_pretrained(tmp_path / "saved"), original)
            saved, expected = (file_bytes(tmp_path / name) for name in ("saved", "expected"))
            assert saved.keys() == expected.keys()
            assert saved["config.json"] == expected["config.json"]


def test_a_library_may_be_imported_after_the_layer_was_made(tmp_path):
    run_python(f"""
        import mirgemm

        layer = mirgemm.Fp8Linear(8, 8, bias=False)
        from transformers import LlamaConfig, LlamaModel

        sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
        model = LlamaModel(LlamaConfig(**sizes, intermediate_size=8, vocab_size=8))
        model.layers[0].mlp.up_proj = layer
        model.save_pretrained({str(tmp_path)!r})
    """)
    assert "quantization_config" in json.loads((tmp_path / "config.json").read_text())


def test_its_options_are_followed(tmp_path):
    (model := whole()).save_pretrained(tmp_path, is_main_process=False)
    assert not file_bytes(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="70KB")
    sizes = [file.stat().st_size for file in tmp_path.glob("*.safetensors")]
    assert 60_000 < max(sizes) < 72_000
    assert_same_state(mirgemm.from_pretrained(tmp_path), model)


def test_what_it_cannot_do_is_refused(tmp_path):
    model, other = whole(), whole().state_dict()
    model.push_to_hub = mock.Mock()
    for message, options in {
        "variant must be a word": {"variant": "../fp8"},
        "cannot be pushed": {"variant": "fp8", "push_to_hub": True},
        "max_shard_size must be": {"max_shard_size": "large"},
        r"differs .* in model\.layers\.0\.self_attn": {"state_dict": other},
        r"differs .* in lm_head\.bias": {"state_dict": other | {"lm_head.bias": torch.ones(1)}},
    }.items():
        with pytest.raises(ValueError, match=message):
            model.save_pretrained(tmp_path, **options)
    assert not file_bytes(tmp_path)


@pytest.mark.parametrize("sizes", [("70KB", "70KB"), ("70KB", "1GB"), ("1GB", "70KB")])
def test_a_variant_replaces_only_itself(sizes, tmp_path):
    main, variant = (quantized("weight_only", llama(num_hidden_layers=1)) for _ in range(2))
    main.save_pretrained(tmp_path, max_shard_size=sizes[0])
    before = file_bytes(tmp_path)
    for model, size in zip((main, variant), sizes, strict=True):
        model.save_pretrained(tmp_path, variant="ema", max_shard_size=size)
    after = file_bytes(tmp_path)
    assert {name: data for name, data in after.items() if "ema" not in name} == before
    index = json.loads(after.get("model.safetensors.index.ema.json", '{"weight_map": {}}'))
    shards = set(index["weight_map"].values()) or {"model.ema.safetensors"}
    assert {file.name for file in tmp_path.glob("model.ema*")} == shards
    assert_same_state(mirgemm.from_pretrained(tmp_path, variant="ema"), variant)
    pytest.importorskip("compressed_tensors")
    plain = type(main).from_pretrained(tmp_path, variant="ema")
    torch.testing.assert_close(logits(plain), logits(variant), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("old", "new"), [(None, "fp8"), ("fp16", None), ("fp16", "fp8")])
@pytest.mark.parametrize("size", ["70KB", "1GB"])
def test_a_variant_in_another_format_keeps_its_config(old, new, size, tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path, variant=old, max_shard_size=size)
    before = file_bytes(tmp_path)
    with pytest.raises(FileExistsError, match="all variants share one config"):
        whole().save_pretrained(tmp_path, variant=new)
    assert file_bytes(tmp_path) == before


def test_a_variant_that_is_alone_may_change_its_format(tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path, variant="ema", max_shard_size="70KB")
    (model := whole()).save_pretrained(tmp_path, variant="ema")
    assert [file.name for file in tmp_path.glob("model*")] == ["model.ema.safetensors"]
    assert_same_state(mirgemm.from_pretrained(tmp_path, variant="ema"), model)


def test_a_diffusers_model_takes_a_variant(tmp_path):
    (model := quantized("row", diffusion_model("Wan"))).save_pretrained(tmp_path, variant="fp8")
    assert set(file_bytes(tmp_path)) == {"config.json", "diffusion_pytorch_model.fp8.safetensors"}
    assert_same_state(mirgemm.from_pretrained(tmp_path, variant="fp8"), model)


@pytest.mark.parametrize("save", [mirgemm.save_checkpoint, lambda m, at: m.save_pretrained(at)])
def test_the_config_may_be_saved_again_by_itself(save, tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path)
    save(model := mirgemm.from_pretrained(tmp_path, recipe="block"), tmp_path)
    expected = logits(type(model).from_pretrained(tmp_path))
    for each in model, mirgemm.from_pretrained(tmp_path):
        each.config.save_pretrained(tmp_path)
        assert torch.equal(logits(type(model).from_pretrained(tmp_path)), expected)


def test_a_model_that_loads_as_floats_has_no_format(tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path)
    with edited(tmp_path / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8"}
    with edited(tmp_path / "model.safetensors") as tensors:
        name = "model.embed_tokens.weight"
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(())}
    with pytest.warns(UserWarning, match="mirgemm"):
        model = mirgemm.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in json.loads((tmp_path / "floats/config.json").read_text())


def test_a_state_dict_may_have_other_floats(tmp_path):
    state = (model := whole()).state_dict()
    state["model.norm.weight"] = state["model.norm.weight"] * 3
    model.save_pretrained(tmp_path, state_dict=state)
    assert_same_state(mirgemm.from_pretrained(tmp_path), state)


def test_it_pushes_to_the_hub_as_well(tmp_path):
    (model := whole()).push_to_hub = mock.Mock()
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="me/mine", private=True, token="t")
    model.push_to_hub.assert_called_once_with("me/mine", private=True, token="t")
    assert_same_state(mirgemm.from_pretrained(tmp_path), model)


def test_the_code_of_a_model_is_saved_with_it(tmp_path):
    cls = model_with_its_own_code(tmp_path)
    model = cls.from_pretrained(tmp_path, trust_remote_code=True)
    quantized("block", model).save_pretrained(tmp_path / "fp8")
    again = cls.from_pretrained(tmp_path / "fp8", trust_remote_code=True)
    assert torch.allclose(again.layer.weight, model.layer.weight.float(), rtol=1e-6, atol=0)


def test_a_float_model_is_saved_by_its_library(tmp_path):
    whole()
    (model := llama(num_hidden_layers=1)).save_pretrained(tmp_path, variant="mine")
    assert_same_state(type(model).from_pretrained(tmp_path, variant="mine"), model)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_may_build_modules():
    whole()
    layers, x = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), torch.randn(4)
    first = torch.compile(lambda x: layers[:1](x), backend="eager", fullgraph=True)
    assert torch.equal(first(x), x.relu())


@pytest.mark.parametrize("build", [whole, linear_by_hand])
def test_adapters_alone_are_saved(build, tmp_path):
    model = build()
    # What add_adapter leaves on a model, without needing peft.
    vars(model).update(
        _hf_peft_config_loaded=True,
        peft_config={"default": mock.Mock()},
        active_adapters=lambda: ["default"],
        get_adapter_state_dict=lambda state_dict: {"lora_A.weight": torch.ones(2)},
    )
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert list(saved) == ["base_model.model.lora_A.weight"]


@pytest.mark.parametrize("recipe", ["row", "block"])
@pytest.mark.parametrize("name", ["Flux", "SD3"])
def test_diffusers_keeps_the_scales_and_refuses_the_files(name, recipe, tmp_path):
    (model := diffusion_model(name)).save_pretrained(tmp_path, max_shard_size="100KB")
    cls, floats = type(model), copy.deepcopy(model)
    quantized(recipe, model.transformer_blocks[0])  # so that mirgemm has not seen the model
    for each in model, quantized(recipe, copy.deepcopy(floats)):
        each.save_pretrained(tmp_path)
        assert set(file_bytes(tmp_path)) == {"config.json", "diffusion_pytorch_model.safetensors"}
        with pytest.raises(ValueError, match="Unknown quantization type"):
            cls.from_pretrained(tmp_path)
        assert_same_state(loaded(tmp_path, cls.from_config(cls.load_config(tmp_path))), each)
    mirgemm.save_checkpoint(floats, tmp_path)
    assert_same_state(cls.from_pretrained(tmp_path), floats)


def test_a_pipeline_saves_its_converted_model(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = quantized("row", diffusion_model("Flux"))
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler, transformer=model, **absent).save_pretrained(tmp_path)
    assert_same_state(loaded(tmp_path / "transformer", diffusion_model("Flux")), model)
    with pytest.raises(ValueError, match="Unknown quantization type"):
        diffusers.FluxPipeline.from_pretrained(tmp_path, **absent)
