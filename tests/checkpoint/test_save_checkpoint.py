"""Round trips, the format that later releases must read, and saves that are cut short."""

import contextlib
import itertools
import json
import os
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import SafetensorError
from safetensors import torch as safetensors_torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mirgemm
from mirgemm._checkpoint import packing
from support import language_models
from support.checkpoints import (
    FAMILIES,
    Net,
    assert_same_state,
    edited,
    file_bytes,
    loaded,
    quantized,
    refused,
    write_json,
)
from support.data import BF16, E4M3, F32, normal
from support.layers import float_weight
from support.models import Layers

RECIPES = ("row", "block", "tensor", "weight_only")


@pytest.mark.parametrize("name", ["folder", "new/one.safetensors"])
@pytest.mark.parametrize("source", [*RECIPES, *FAMILIES])
def test_every_scheme_round_trips_bit_for_bit(source, name, device, tmp_path):
    if source in RECIPES:
        model = quantized(source, Net().to(device))
    else:
        FAMILIES[source].write(tmp_path)
        model = loaded(tmp_path, Net().to(device))
    mirgemm.save_checkpoint(model, tmp_path / name)
    restored = loaded(tmp_path / name, Net().to(device))
    assert_same_state(restored, model)
    assert restored.up._scheme == model.up._scheme
    x = normal((3, 200), F32, device)
    assert torch.equal(restored(x), model(x))


def unusual():
    """A block that is used twice, layers with one output or none, and views of one buffer."""
    block = nn.Sequential(nn.Linear(8, 8))
    model = nn.Sequential(block, block, nn.Linear(8, 1), nn.BatchNorm1d(1), nn.Linear(1, 0))
    model.register_buffer("whole", torch.randn(4, 6))
    model.register_buffer("part", model.whole[1:].T)
    model.register_buffer("mask", torch.rand(5) > 0.5)
    return model


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("recipe", RECIPES)
def test_unusual_models_round_trip(recipe, tmp_path):
    mirgemm.save_checkpoint(model := quantized(recipe, unusual()), tmp_path)
    assert_same_state(loaded(tmp_path, unusual()), model)
    assert_same_state(loaded(tmp_path, quantized("row", unusual())), model)


@pytest.mark.parametrize(
    "build", [Net, lambda: Layers("cpu"), lambda: mirgemm.Fp8Linear(8, 4), language_models.mixture]
)
def test_models_without_swapped_layers_round_trip(build, tmp_path):
    mirgemm.save_checkpoint(model := build(), tmp_path)
    assert_same_state(loaded(tmp_path, build()), model)


@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_that_were_conv1d_load_before_and_after_their_swap(recipe, tmp_path):
    mirgemm.save_checkpoint(model := quantized(recipe, language_models.gpt2()), tmp_path)
    assert_same_state(loaded(tmp_path, language_models.gpt2()), model)
    assert_same_state(loaded(tmp_path, quantized("row", language_models.gpt2())), model)


@pytest.mark.parametrize("base", ["GPT2LMHeadModel", "GPT2Model"])
def test_a_subclass_is_stored_as_its_base_is(base, tmp_path):
    pytest.importorskip("accelerate")
    base = getattr(transformers, base)
    model = quantized("row", type("Mine", (base,), {})(language_models.gpt2().config))
    mirgemm.save_checkpoint(model, tmp_path)
    ours, theirs = model.base_model.h[0], base.from_pretrained(tmp_path).base_model.h[0]
    for name in "attn.c_proj", "mlp.c_fc":
        layer = ours.get_submodule(name)
        expected = float_weight(layer).T
        torch.testing.assert_close(theirs.get_submodule(name).weight, expected)


def by_hand(model, *names):
    layer = mirgemm.Fp8Linear.from_linear(model.get_submodule(names[0]))
    for name in names:
        model.set_submodule(name, layer)
    return model


def bloom():
    config = transformers.BloomConfig(hidden_size=64, n_layer=1, n_head=2, vocab_size=128)
    return transformers.BloomForCausalLM(config).eval()


def twice():
    return nn.Sequential(layer := nn.Linear(8, 8), layer)


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (bloom, ["transformer.h.0.mlp.dense_4h_to_h"]),
        (language_models.tied_llama, ["lm_head"]),
        (twice, ["0", "1"]),
    ],
)
def test_layers_that_were_converted_by_hand_come_back(build, names, tmp_path):
    mirgemm.save_checkpoint(model := by_hand(build(), *names), tmp_path)
    assert_same_state(restored := loaded(tmp_path, build()), model)
    if build is not twice:
        restored.tie_weights()
        assert_same_state(restored, model)
        assert_same_state(mirgemm.from_pretrained(tmp_path), model)


def test_a_layer_keeps_its_hooks_though_it_was_saved_as_fp8(tmp_path):
    mirgemm.save_checkpoint(quantized(), tmp_path)
    model = Net()
    model.up.register_forward_hook(lambda *arguments: None)
    assert "dequantized" in mirgemm.load_checkpoint(model, tmp_path).left["up"]


@pytest.mark.parametrize("build", [language_models.tied_llama, language_models.gpt2])
def test_a_tie_that_is_gone_leaves_the_config(build, tmp_path):
    mirgemm.save_checkpoint(model := by_hand(build(), "lm_head"), tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings is False
    assert model.config.tie_word_embeddings
    with edited(tmp_path / "config.json") as config:
        config["tie_word_embeddings"] = True
    with pytest.warns(UserWarning, match="stay apart"):
        assert_same_state(mirgemm.from_pretrained(tmp_path), model)


def test_transformers_loads_a_converted_head_where_other_ties_hold(tmp_path):
    pytest.importorskip("accelerate")
    config = transformers.T5Config(d_model=32, d_ff=32, d_kv=4, num_layers=1, vocab_size=128)
    model = by_hand(transformers.T5ForConditionalGeneration(config), "lm_head")
    mirgemm.save_checkpoint(model, tmp_path)
    theirs, head = type(model).from_pretrained(tmp_path), model.lm_head
    expected = float_weight(head)
    torch.testing.assert_close(theirs.lm_head.weight, expected)
    assert torch.equal(theirs.decoder.embed_tokens.weight, model.shared.weight)
    assert theirs.config.scale_decoder_outputs


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = [compiled, checkpoint_wrapper, lambda module: compiled(checkpoint_wrapper(module))]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("build", [language_models.gpt2, language_models.mixture])
def test_wrappers_leave_no_trace_in_a_checkpoint(build, wrap, tmp_path):
    mirgemm.save_checkpoint(model := quantized("row", build()), tmp_path / "plain")
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers[0].mlp = wrap(layers[0].mlp)
    layers[0] = wrap(layers[0])
    modules = list(model.modules())
    mirgemm.save_checkpoint(wrap(nn.DataParallel(model)), tmp_path / "wrapped")
    assert list(model.modules()) == modules
    plain, wrapped = tmp_path / "plain", tmp_path / "wrapped"
    assert read_by_hand(wrapped / "model.safetensors") == read_by_hand(plain / "model.safetensors")
    assert (wrapped / "config.json").read_text() == (plain / "config.json").read_text()


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapper_runs_the_layer_that_was_loaded_into_it(wrap, tmp_path):
    mirgemm.save_checkpoint(saved := quantized(), tmp_path)
    model, x = Net(), torch.randn(2, 200)
    model.up = wrapper = wrap(model.up)
    assert loaded(tmp_path, model).up is wrapper
    with torch.no_grad():
        assert torch.equal(model(x), saved(x))


@pytest.mark.parametrize("prefix", ["_orig_mod", "module"])
def test_names_that_wrappers_left_in_a_file_still_load(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr("mirgemm._checkpoint.save.unwrapped", contextlib.nullcontext)
    saved = quantized()
    state = saved.state_dict()
    saved.up = compiled(saved.up)
    mirgemm.save_checkpoint(nn.ModuleDict({prefix: saved}), tmp_path)
    assert f"{prefix}.up._orig_mod.weight" in read_by_hand(tmp_path / "model.safetensors")[1]
    assert_same_state(loaded(tmp_path), state)


def test_the_configs_follow_the_model(tmp_path):
    model = quantized("block", language_models.tied_llama()).to(BF16)
    model.generation_config.max_new_tokens = 7
    mirgemm.save_checkpoint(model, tmp_path)
    restored = mirgemm.from_pretrained(tmp_path)
    assert_same_state(restored, model)
    assert restored.generation_config.max_new_tokens == 7
    assert "lm_head.weight" not in safetensors_torch.load_file(tmp_path / "model.safetensors")
    assert model.config.quantization_config["quant_method"] == "fp8"


# Version 1, as its first release wrote it. These values must never change: a new version gets its
# own beside them.
RECORDS = {
    "0": {"scale": "row", "act_quant": "token", "act_amax_limit": 3.0},
    "1": {
        "scale": "block",
        "act_quant": "group",
        "w_block": [2, 1],
        "x_block": [1, 2],
        "act_pow2": True,
    },
    "2": {"scale": "tensor", "act_quant": "static"},
    "3": {"scale": "none", "act_quant": "none"},
}
TENSORS = {
    "0.weight": ("F8_E4M3", [2, 2], "38404448"),
    "0.weight_scale_inv": ("F32", [2, 1], "0000003f00000040"),
    "1.weight": ("F8_E4M3", [2, 2], "38404448"),
    "1.weight_scale_inv": ("F8_E8M0", [1, 2], "7e80"),
    "2.weight": ("F8_E4M3", [2, 2], "38404448"),
    "2.weight_scale_inv": ("BF16", [], "0040"),
    "2.activation_scale": ("F32", [], "0000803e"),
    "3.weight": ("F8_E5M2", [2, 2], "3c404244"),
}


def write_by_hand(file, record):
    header, data = {"__metadata__": {"mirgemm": json.dumps(record)}}, b""
    for name, (dtype, shape, digits) in TENSORS.items():
        start, data = len(data), data + bytes.fromhex(digits)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_by_hand(file):
    raw = file.read_bytes()
    end = 8 + struct.unpack_from("<Q", raw)[0]
    header, data = json.loads(raw[8:end]), raw[end:]
    record = json.loads(header.pop("__metadata__")["mirgemm"])
    return record, {
        name: (entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])].hex())
        for name, entry in header.items()
    }


def four_layers():
    return nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(4)))


def test_version_1_is_read_and_written_as_it_always_was(tmp_path):
    old, new = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    write_by_hand(old, {"version": 1, "layers": RECORDS})
    model = loaded(old, four_layers())
    # Every weight is [[1, 2], [3, 4]]. The first layer's limit turns the 6 into 3.
    results = [layer(torch.tensor([3.0, 6.0])).tolist() for layer in model]
    expected = [[4.5, 42.0], [25.5, 52.5], [30.0, 66.0], [15.0, 33.0]]
    assert results == [pytest.approx(row) for row in expected]
    mirgemm.save_checkpoint(model, new)
    assert read_by_hand(new) == ({"version": 1, "layers": RECORDS}, TENSORS)


@pytest.mark.parametrize(
    ("recipe", "method", "scale", "record"),
    [
        ("row", "compressed-tensors", ("weight_scale", [2, 1]), ("row", "token")),
        ("block", "fp8", ("weight_scale_inv", [1, 1]), ("block", "group", [128, 128])),
        ("tensor", "compressed-tensors", ("weight_scale", [1]), ("tensor", "tensor")),
        ("weight_only", "compressed-tensors", ("weight_scale", [2, 1]), ("row", "none")),
    ],
)
def test_each_recipe_keeps_its_published_format(recipe, method, scale, record, tmp_path):
    mirgemm.save_checkpoint(quantized(recipe, four_layers()), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    header, tensors = read_by_hand(tmp_path / "model.safetensors")
    assert config["quantization_config"]["quant_method"] == method
    assert tensors[f"0.{scale[0]}"][:2] == ("F32", scale[1])
    assert tuple(header["layers"]["0"].values()) == record


@pytest.mark.parametrize(
    ("version", "change", "message"),
    [
        (3, {}, "is in version 3 of mirgemm's format: upgrade"),
        (1, {"3": RECORDS["3"] | {"rotation": 4}}, r"layers\.3\.rotation must be absent"),
        (1, {"2": RECORDS["2"] | {"act_pow2": True}}, r"2\.weight has a scheme that cannot be run"),
        (2, {"1": RECORDS["1"] | {"stored_block": [3, 1]}}, "must be a block that divides"),
        (1, {"4": RECORDS["3"]}, r"4\.weight is missing"),
    ],
)
def test_a_record_that_is_not_understood_is_refused(version, change, message, tmp_path):
    write_by_hand(tmp_path / "a.safetensors", {"version": version, "layers": RECORDS | change})
    with refused(model := four_layers(), rf"a\.safetensors: .*{message}"):
        mirgemm.load_checkpoint(model, tmp_path)


@pytest.fixture
def save(monkeypatch):
    def in_shards(model, path, sharded):
        monkeypatch.setattr(packing, "SHARD_BYTES", 40_000 if sharded else 10**9)
        mirgemm.save_checkpoint(model, path)

    return in_shards


@pytest.mark.parametrize(("was_sharded", "sharded"), list(itertools.product([0, 1], repeat=2)))
def test_saving_again_replaces_the_weights_and_nothing_else(was_sharded, sharded, save, tmp_path):
    others = {"tokenizer.json": b"{}", "adapter.safetensors": b"mine"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    write_json(tmp_path / "config.json", {"width": 200})
    save(quantized("row"), tmp_path, was_sharded)
    save(model := quantized("block"), tmp_path, sharded)

    assert_same_state(loaded(tmp_path), model)
    files = file_bytes(tmp_path)
    assert others.items() <= files.items()
    assert json.loads(files["config.json"])["width"] == 200
    assert len(files) == 3 + (3 if sharded else 1)


@pytest.mark.parametrize(("old_shards", "sharded"), list(itertools.product([1, 2], [0, 1])))
def test_a_reader_finds_the_old_model_or_the_new_or_an_error(
    old_shards, sharded, save, tmp_path, monkeypatch
):
    FAMILIES["fbgemm"].write(tmp_path, shards=old_shards)
    models, x = [loaded(tmp_path), quantized("block"), quantized("tensor")], torch.randn(2, 200)
    seen = []

    def then_read(step):
        def run(*args, **kwargs):
            result = step(*args, **kwargs)
            try:
                y = loaded(tmp_path)(x)
            except RuntimeError as error:
                if "has not finished" not in str(error):
                    raise
            else:
                seen.append([torch.equal(model(x), y) for model in models].index(True))
            return result

        return run

    for step in "replace", "rename", "unlink":
        monkeypatch.setattr(Path, step, then_read(getattr(Path, step)))
    for model in models[1:]:
        save(model, tmp_path, sharded)
    assert seen == sorted(seen)
    assert set(seen) >= {1, 2}


def before_moving(monkeypatch, name, action):
    """Runs `action` just before the new file of this name moves into place."""
    replace = Path.replace

    def move(path, target):
        if path.name == name:
            action()
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", move)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_save_that_is_killed_between_renames_is_refused(name, tmp_path, monkeypatch):
    def kill():
        raise Killed

    (model := language_models.llama()).save_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        before_moving(patch, name, kill)
        with pytest.raises(Killed):
            mirgemm.save_checkpoint(quantized("row", model), tmp_path)
    for cls in transformers.AutoModelForCausalLM, type(model):
        with pytest.raises(ValueError, match="quant_method"):
            cls.from_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"config\.json: a save .* has not finished"):
        mirgemm.from_pretrained(tmp_path)
    mirgemm.save_checkpoint(model, tmp_path)
    assert_same_state(mirgemm.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("family", ["fbgemm", "unscaled"])
def test_weights_that_cannot_be_replaced_keep_their_config(family, tmp_path, monkeypatch):
    def deny():
        raise PermissionError

    FAMILIES[family].write(tmp_path)
    before = file_bytes(tmp_path)
    before_moving(monkeypatch, "model.safetensors", deny)
    with pytest.raises(PermissionError):
        mirgemm.save_checkpoint(quantized(), tmp_path)
    assert file_bytes(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_waits_for_the_last_rename(number, tmp_path, monkeypatch):
    before_moving(monkeypatch, "config.json", lambda: signal.raise_signal(number))
    previous = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            mirgemm.save_checkpoint(quantized("block"), tmp_path)
    finally:
        signal.signal(number, previous)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "fp8"


def test_any_thread_can_save(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(mirgemm.save_checkpoint, model := quantized(), tmp_path).result()
    assert_same_state(loaded(tmp_path), model)


@pytest.mark.parametrize("name", ["old", "new", "old/model.safetensors", "new.safetensors"])
@pytest.mark.parametrize(
    ("failure", "error"),
    [(SafetensorError("No space"), OSError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_a_save_that_fails_leaves_no_trace(name, failure, error, tmp_path, monkeypatch):
    mirgemm.save_checkpoint(quantized(), tmp_path / "old")
    before = file_bytes(tmp_path)

    def fail(tensors, file, metadata):
        Path(file).write_bytes(b"the first few bytes")
        raise failure

    monkeypatch.setattr(safetensors_torch, "save_file", fail)
    with pytest.raises(error):
        mirgemm.save_checkpoint(quantized(), tmp_path / name)
    assert file_bytes(tmp_path) == before


@pytest.mark.parametrize(("old", "new"), [("row", "block"), (None, "row"), ("block", None)])
def test_a_single_file_is_kept_from_a_config_that_misdescribes_it(old, new, tmp_path):
    first, second = (
        quantized(recipe, language_models.llama()) if recipe else language_models.llama()
        for recipe in (old, new)
    )
    mirgemm.save_checkpoint(first, tmp_path)
    before = file_bytes(tmp_path)
    with pytest.raises(FileExistsError, match=r"config\.json describes weights in another format"):
        mirgemm.save_checkpoint(second, tmp_path / "model.safetensors")
    assert file_bytes(tmp_path) == before
    for model, name in (first, "model.safetensors"), (second, "other.safetensors"):
        mirgemm.save_checkpoint(model, tmp_path / name)
        assert_same_state(loaded(tmp_path / name, language_models.llama()), model)


def test_a_link_to_a_file_is_replaced_and_its_target_kept(tmp_path):
    (tmp_path / "blob").write_text("shared with other snapshots")
    (link := tmp_path / "model.safetensors").symlink_to("blob")
    mirgemm.save_checkpoint(model := quantized(), link)
    assert_same_state(loaded(link), model)
    assert (tmp_path / "blob").read_text() == "shared with other snapshots"


def test_a_parallelized_model_is_refused(tmp_path):
    from torch import distributed
    from torch.distributed.tensor import DeviceMesh, distribute_module

    mirgemm.save_checkpoint(model := Net(), tmp_path)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        distribute_module(model, DeviceMesh("cpu", [0]))
        for function in mirgemm.save_checkpoint, mirgemm.load_checkpoint:
            with pytest.raises(RuntimeError, match=r"norm\.weight is a DTensor"):
                function(model, tmp_path)
    finally:
        distributed.destroy_process_group()


def test_files_get_the_usual_permissions(tmp_path):
    previous = os.umask(0o027)
    try:
        mirgemm.save_checkpoint(quantized(), tmp_path / "new")
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "new").iterdir()} == {0o640}


class Stateful(nn.Module):
    def get_extra_state(self):
        return {"steps": 3}


def test_what_would_be_lost_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"meta tensors have no values to save: norm\.weight"):
        mirgemm.save_checkpoint(Net().to("meta"), tmp_path / "a")
    with pytest.raises(RuntimeError, match="_extra_state, which is neither a parameter nor"):
        mirgemm.save_checkpoint(Stateful(), tmp_path / "a")
    odd = nn.ParameterList([torch.ones(2).to(torch.complex128), torch.ones(2).to(E4M3)])
    with pytest.raises(RuntimeError, match=r"0 is torch\.complex128, which a checkpoint cannot"):
        mirgemm.save_checkpoint(odd, tmp_path / "a")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt is neither a folder nor"):
        mirgemm.save_checkpoint(Net(), tmp_path / "notes.txt")
    assert file_bytes(tmp_path) == {"notes.txt": b"mine"}
