"""`from_pretrained` and `mirgemm convert`, from folders."""

import json
import signal
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import mirgemm
from mirgemm._checkpoint.writer import Draft
from mirgemm._cli import main
from support.checkpoints import assert_same_state, edited, file_bytes, refused, write_json
from support.data import BF16, F32
from support.language_models import (
    gpt2,
    llama,
    llava,
    logits,
    save_with_tokenizer,
    tied_llama,
    tokens,
)
from support.process import run_python

RECIPES = ("row", "block", "tensor", "weight_only")


@pytest.fixture
def source(tmp_path):
    model = tied_llama().to(BF16)
    model.generation_config.max_new_tokens = 5
    save_with_tokenizer(model, tmp_path / "source", max_shard_size="300KB")
    return tmp_path / "source"


def convert(*arguments):
    main(["convert", *map(str, arguments)])


def failure_of(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        convert(*arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("build", "recipe"), [*((llama, r) for r in RECIPES), (gpt2, "block"), (llava, "row")]
)
def test_every_route_gives_the_same_model(build, recipe, device, tmp_path):
    (expected := build()).save_pretrained(tmp_path / "float", max_shard_size="500KB")
    mirgemm.quantize_model(expected.to(device), recipe, skip="*.1.*")
    convert(tmp_path / "float", tmp_path / "fp8", "--recipe", recipe, "--skip", "*.1.*")
    for model in (
        mirgemm.from_pretrained(tmp_path / "float", device=device, recipe=recipe, skip="*.1.*"),
        mirgemm.from_pretrained(tmp_path / "fp8", device=device),
    ):
        assert type(model) is type(expected)
        assert_same_state(model, expected)
        assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("dtype", [None, F32])
def test_generates_as_its_generation_config_says(dtype, source, device):
    model = mirgemm.from_pretrained(str(source), device=device, recipe="row", dtype=dtype)
    assert (model.dtype, model.training, model.name_or_path) == (dtype or BF16, False, str(source))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    prompt = tokens(device)
    assert model.generate(prompt, min_new_tokens=5).shape[1] == prompt.shape[1] + 5


def test_a_checkpoint_as_older_transformers_wrote_it(tmp_path):
    """It has no prefix, no dtype and no generation config, and it stores attention masks."""
    (expected := gpt2().to(BF16)).transformer.save_pretrained(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)
    with edited(tmp_path / "config.json") as config:
        config |= {"architectures": ["GPT2LMHeadModel"], "dtype": None, "max_length": 9}
    model = mirgemm.from_pretrained(tmp_path, recipe="row")
    mirgemm.quantize_model(expected)
    assert_same_state(model, expected)
    assert model.generation_config.max_length == 9


def test_configs_with_a_byte_order_mark(source):
    for file in source.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert mirgemm.from_pretrained(source, recipe="row").generation_config.max_new_tokens == 5


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (
            "config.json",
            {"architectures": ["MyForTelepathy"]},
            "architectures must be a model class",
        ),
        (
            "config.json",
            {"architectures": ["pipeline"], "model_type": "bert"},
            "architectures must be a model class",
        ),
        ("config.json", {"hidden_size": "wide"}, "transformers cannot use it"),
        ("config.json", {"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}, "cannot use it"),
        ("generation_config.json", {"max_new_tokens": -1}, "transformers cannot use it"),
    ],
)
def test_a_bad_config_is_named(file, change, message, source):
    with edited(source / file) as config:
        config |= change
    with pytest.raises(RuntimeError, match=f"{source / file}: .*{message}"):
        mirgemm.from_pretrained(source, recipe="row")


def test_a_config_that_makes_a_buffer_nan_is_blamed(source):
    with edited(source / "config.json") as config:
        config["rope_parameters"]["rope_theta"] = -1.0
    with pytest.raises(RuntimeError, match=r"config makes model\.rotary_emb\.inv_freq NaN"):
        mirgemm.from_pretrained(source, recipe="row")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, RuntimeError, "has no FP8 layer: pass a recipe"),
        ({"recipe": "rows"}, ValueError, "recipe must be .*, got 'rows'"),
        ({"attn_implementation": "quick"}, RuntimeError, "with attn_implementation='quick'"),
        ({"skip": "lm_head"}, ValueError, "skip needs a recipe"),
        ({"recipe": "row", "dtype": torch.int8}, RuntimeError, "dtype must be"),
        ({"recipe": "row", "revision": "main"}, ValueError, "revision is for the hub"),
    ],
)
def test_bad_arguments(options, error, message, source):
    with pytest.raises(error, match=message):
        mirgemm.from_pretrained(source, **options)


@pytest.mark.parametrize(("skip", "message"), [("*.mpl.*", "matches no layer"), ("*", "no layer")])
def test_a_skip_that_matches_nothing_or_everything(skip, message, source, tmp_path, capsys):
    with pytest.warns(UserWarning, match=message):
        mirgemm.from_pretrained(source, recipe="row", skip=skip)
    with pytest.raises(SystemExit):
        convert(source, tmp_path / "fp8", "--skip", skip)
    assert message in capsys.readouterr().err


def test_whatever_is_dequantized_is_named(tmp_path):
    llama().save_pretrained(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        for name in "model.embed_tokens.weight", "lm_head.weight":
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    with pytest.warns(UserWarning, match=r"dequantized: model\.embed_tokens\.weight$") as caught:
        mirgemm.from_pretrained(tmp_path)
    assert caught[0].filename == __file__


def test_modules_that_the_class_lacks_are_passed_over(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, vocab_size=128, num_hidden_layers=1)
    transformers.BertForPreTraining(config).save_pretrained(source := tmp_path / "float")
    with edited(source / "config.json") as values:
        values["architectures"] = ["BertForMaskedLM"]
    expected = transformers.BertForMaskedLM.from_pretrained(source)
    with refused(expected, r"no place for bert\.pooler"):
        mirgemm.load_checkpoint(expected, source)
    mirgemm.quantize_model(expected)
    convert(source, tmp_path / "fp8")
    for folder, recipe in (source, "row"), (tmp_path / "fp8", None):
        with pytest.warns(UserWarning, match=r"does not use .*pooler.*seq_relationship"):
            assert_same_state(mirgemm.from_pretrained(folder, recipe=recipe), expected)
    before, after = (load_file(f / "model.safetensors") for f in (source, tmp_path / "fp8"))
    assert torch.equal(after["bert.pooler.dense.weight"], before["bert.pooler.dense.weight"])


@pytest.mark.parametrize("name", ["lm_head.bias", "lm_head.lora_A.weight", "stray"])
def test_a_tensor_too_many_in_a_module_that_is_used(name, tmp_path):
    llama().save_pretrained(tmp_path)
    with edited(tmp_path / "model.safetensors") as tensors:
        tensors[name] = torch.ones(128)
    with pytest.raises(RuntimeError, match=f"no place for {name}"):
        mirgemm.from_pretrained(tmp_path, recipe="row")


def test_a_tied_config_with_a_head_of_its_own(tmp_path):
    (expected := llama()).save_pretrained(source := tmp_path / "float")
    with edited(source / "config.json") as config:
        config["tie_word_embeddings"] = True
    mirgemm.quantize_model(expected)
    with pytest.warns(UserWarning, match=r"ties lm_head\.weight to model\.embed_tokens\.weight"):
        model = mirgemm.from_pretrained(source, recipe="row")
    model.tie_weights()
    assert_same_state(model, expected)
    convert(source, tmp_path / "fp8")
    assert not transformers.AutoConfig.from_pretrained(tmp_path / "fp8").tie_word_embeddings
    assert_same_state(mirgemm.from_pretrained(tmp_path / "fp8"), expected)


def test_parameters_that_transformers_computes_and_does_not_save(tmp_path):
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": 128}
    config = transformers.MarianConfig(
        **sizes, encoder_layers=1, decoder_layers=1, pad_token_id=0, decoder_start_token_id=0
    )
    (expected := transformers.MarianMTModel(config)).save_pretrained(source := tmp_path / "float")
    mirgemm.quantize_model(expected)
    assert_same_state(mirgemm.from_pretrained(source, recipe="row"), expected)
    convert(source, tmp_path / "fp8")
    mirgemm.load_checkpoint(model := transformers.MarianMTModel(config), tmp_path / "fp8")
    assert_same_state(model, expected)


@pytest.mark.parametrize(
    ("build", "names"), [(llama, ["LLaMAForCausalLM"]), (gpt2, ["MyForCausalLM"]), (llama, None)]
)
def test_the_model_type_stands_in_for_an_unknown_class(build, names, tmp_path):
    (expected := build()).save_pretrained(tmp_path)
    with edited(tmp_path / "config.json") as config:
        config["architectures"] = names
    with pytest.warns(UserWarning, match=f"taking it for {type(expected).__name__}"):
        assert type(mirgemm.from_pretrained(tmp_path, recipe="row")) is type(expected)


def test_a_subclass_comes_back_as_its_base(tmp_path):
    mirgemm.quantize_model(model := type("Mine", (transformers.GPT2Model,), {})(gpt2().config))
    mirgemm.save_checkpoint(model, tmp_path)
    with pytest.warns(UserWarning, match="names Mine, .* taking it for GPT2Model"):
        assert_same_state(mirgemm.from_pretrained(tmp_path), model)


def test_eager_attention_gives_its_weights(source):
    model = mirgemm.from_pretrained(source, recipe="row", attn_implementation="eager")
    assert len(model(tokens(), output_attentions=True).attentions) == 2


def test_nothing_is_quantized_twice(source, tmp_path, capsys):
    convert(source, tmp_path / "once")
    with pytest.raises(RuntimeError, match=r"proj\.weight is FP8 already"):
        mirgemm.from_pretrained(tmp_path / "once", recipe="block")
    assert "is FP8 already" in failure_of(capsys, tmp_path / "once", tmp_path / "twice")


@pytest.mark.parametrize("package", ["transformers", "safetensors", "huggingface_hub"])
def test_a_missing_package_is_named(package, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"needs {package}: pip install"):
        mirgemm.from_pretrained("some/model")
    assert f"needs {package}: pip install" in failure_of(capsys, "some/model", tmp_path)


def test_importing_mirgemm_needs_none_of_them():
    script = """
        import sys
        import torch

        for name in "huggingface_hub", "safetensors", "tqdm", "transformers":
            sys.modules[name] = None
        import mirgemm._cli

        print(mirgemm.from_pretrained.__name__)
    """
    assert run_python(script).stdout == "from_pretrained\n"


def test_convert_keeps_shards_and_side_files_but_no_other_weights(source, tmp_path, capsys):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    wanted = file_bytes(source)
    for name in "pytorch_model.bin", "pytorch_model.bin.index.json", ".gitattributes":
        (source / name).write_text("not wanted")
    (target := tmp_path / "empty").mkdir()
    convert(source, target)

    written = file_bytes(target)
    assert written.keys() == wanted.keys()
    changed = {name for name in wanted if written[name] != wanted[name]}
    assert {name for name in changed if not name.startswith("model")} == {"config.json"}
    config = json.loads(written["config.json"])
    assert config.pop("quantization_config")["quant_method"] == "compressed-tensors"
    assert config == json.loads(wanted["config.json"])
    output = capsys.readouterr()
    assert "Converted 14 of 15 layers" in output.out
    assert "Quantizing: 100%" in output.err


@pytest.mark.parametrize("target", ["source", "source/config.json", "."])
def test_convert_never_overwrites(target, source, tmp_path, capsys):
    before = file_bytes(tmp_path)
    assert "exists and is not an empty folder" in failure_of(capsys, source, tmp_path / target)
    assert file_bytes(tmp_path) == before


def after_each_shard(monkeypatch, action):
    add_shard = Draft.add_shard
    monkeypatch.setattr(Draft, "add_shard", lambda *arguments: (add_shard(*arguments), action()))


def test_convert_yields_to_a_folder_that_was_filled_meanwhile(
    source, tmp_path, monkeypatch, capsys
):
    (target := tmp_path / "fp8").mkdir()
    after_each_shard(monkeypatch, lambda: write_json(target / "config.json", {}))
    assert "not an empty folder" in failure_of(capsys, source, target)
    assert file_bytes(target) == {"config.json": b"{}"}


def test_a_terminated_convert_leaves_nothing_behind(source, tmp_path, monkeypatch):
    before = file_bytes(tmp_path)
    after_each_shard(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        convert(source, tmp_path / "fp8")
    assert file_bytes(tmp_path) == before


def test_convert_names_what_its_source_lacks(source, tmp_path, capsys):
    assert "no such folder" in failure_of(capsys, tmp_path / "absent", tmp_path / "fp8")
    (source / "config.json").unlink()
    assert "config.json: is missing" in failure_of(capsys, source, tmp_path / "fp8")


@pytest.mark.parametrize("recipe", RECIPES)
def test_converted_layers_take_at_most_051_of_bf16(recipe, tmp_path):
    """With SmolLM2-135M's sizes. Its rows are short, so its row scales weigh the most."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 1}
    original = llama(**sizes, num_attention_heads=9, num_key_value_heads=3).to(BF16)
    original.save_pretrained(tmp_path)
    model = mirgemm.from_pretrained(tmp_path, recipe=recipe)
    names = [name for name, m in model.named_modules() if isinstance(m, mirgemm.Fp8Linear)]
    after, before = (
        sum(
            tensor.untyped_storage().nbytes()
            for name in names
            for tensor in each.get_submodule(name).state_dict().values()
        )
        for each in (model, original)
    )
    assert len(names) == 7
    assert after <= 0.51 * before
