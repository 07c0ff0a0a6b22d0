"""Checkpoints that were changed at random: each loads rightly, or is refused with a message."""

import copy
import functools
import json
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

import mirgemm
from support.checkpoints import FAMILIES, Net, assert_same_state, write_weights
from support.data import F32, bits
from support.experts import float_stack
from support.language_models import qwen3_moe
from support.layers import float_weight, make_layer, snapshot

INDEX = "model.safetensors.index.json"


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True)


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict
    documents: dict  # the JSON of each file, and of each entry in the header, by name
    build: object  # makes a model for it

    @classmethod
    def read(cls, folder, build):
        documents = {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}
        with safe_open(folder / "model.safetensors", "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            header = {key: text for key, text in (file.metadata() or {}).items() if "{" in text}
        documents |= {key: json.loads(text) for key, text in header.items()}
        return cls(tensors, dict(sorted(documents.items())), build)

    def write(self, folder, shards=1):
        files = {name: values for name, values in self.documents.items() if name.endswith(".json")}
        header = {key: json.dumps(v) for key, v in self.documents.items() if key not in files}
        write_weights(folder, self.tensors, shards=shards, metadata=header or None)
        for name, values in files.items():
            (folder / name).write_text(json.dumps(values))

    def outcome(self, *, shards=1, respell=lambda file: None):
        """The loaded model, or None after a refusal that names a file and changes nothing."""
        before = snapshot(model := self.build())
        with tempfile.TemporaryDirectory() as folder:
            self.write(Path(folder), shards)
            for file in Path(folder).glob("*.json"):
                respell(file)
            try:
                mirgemm.load_checkpoint(model, folder)
            except RuntimeError as error:
                message = str(error)
            else:
                return model
        assert message.startswith(f"mirgemm: {folder}/")
        assert_same_state(model, before)
        return None


def mixed_net():
    model = Net()
    model.up, model.down = make_layer("mx", 200, 136), make_layer("static", 136, 264)
    model.down.bias = None
    return model


def small_mixture():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 2, "vocab_size": 8}
    return qwen3_moe(**sizes, num_hidden_layers=1)


def saved_mixture(recipe, folder):
    mirgemm.quantize_model(model := small_mixture(), recipe)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of partial blocks
        mirgemm.save_checkpoint(model, folder)


WRITERS = {
    **{name: (family.write, Net) for name, family in FAMILIES.items()},
    "own": (lambda folder: mirgemm.save_checkpoint(mixed_net(), folder), Net),
    "own-row-experts": (functools.partial(saved_mixture, "row"), small_mixture),
    "own-block-experts": (functools.partial(saved_mixture, "block"), small_mixture),
}


@functools.cache
def original(name):
    """A sound checkpoint, and the model that it gives."""
    write, build = WRITERS[name]
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        checkpoint = Checkpoint.read(Path(folder), build)
    return checkpoint, checkpoint.outcome()


def schemes(model):
    return {name: m._scheme for name, m in model.named_modules() if hasattr(m, "_scheme")}


def float_values(model):
    """What its parameters stand for, whether they are FP8 or not."""
    values = {name: tensor.detach().float() for name, tensor in model.named_parameters()}
    for name, module in model.named_modules():
        if isinstance(module, mirgemm.Fp8Linear):
            values[f"{name}.weight"] = float_weight(module)
        elif isinstance(module, mirgemm.Fp8Experts):
            values |= {f"{name}.{s}": float_stack(module, s).float() for s in module._WEIGHTS}
    return dict(sorted(values.items()))


def assert_runs(model):
    y = model(torch.ones(2, 200)) if isinstance(model, Net) else model(torch.eye(2).long()).logits
    assert len(y) == 2


NAMES = st.sampled_from(list(WRITERS))
WORDS = "fp8 modelopt static none tensor row token channel group block ue8m0 true 128 re:[ qwen3"
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 0, 1, 8, 32, 100, 128, 2**31, 10**400])
    | st.floats()
    | st.sampled_from(WORDS.split())
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def places(values):
    """Each container in a JSON value, with each of its keys."""
    for key in values if isinstance(values, dict) else range(len(values)):
        yield values, key
        if isinstance(values[key], dict | list):
            yield from places(values[key])


def change_a_value(documents, data, values=JSON):
    """Replaces or removes one. Returns whether it is now of another kind, such as a string."""
    container, key = data.draw(st.sampled_from(list(places(documents))))
    old, container[key] = container[key], (new := data.draw(values))
    if new is None and data.draw(st.booleans()):
        del container[key]
    kinds = {float if type(value) is int else type(value) for value in (old, new)}
    return len(kinds) == 2 and type(None) not in kinds


@examples(60)
@given(
    NAMES,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([None, 4, "\t"]),
    st.randoms(use_true_random=True),
)
def test_the_spelling_of_json_makes_no_difference(name, encoding, newline, indent, random):
    def respell(file):
        values = json.loads(
            file.read_text(), object_pairs_hook=lambda pairs: dict(random.sample(pairs, len(pairs)))
        )
        text = json.dumps(values | {"_note": "größer ≥ 1"}, indent=indent, ensure_ascii=False)
        file.write_text(f"\n{text}\n\n", encoding=encoding, newline=newline)

    checkpoint, expected = original(name)
    # mirgemm's own header lists the layers of its shard.
    model = checkpoint.outcome(shards=1 if name.startswith("own") else 2, respell=respell)
    assert_same_state(model, expected)
    assert schemes(model) == schemes(expected)


@examples(250)
@given(NAMES.filter(lambda name: original(name)[0].documents), st.data())
def test_a_changed_setting_is_refused_or_leaves_the_stored_tensors(name, data):
    checkpoint, expected = original(name)
    documents = copy.deepcopy(checkpoint.documents)
    is_mistyped = change_a_value(documents, data)
    if (model := replace(checkpoint, documents=documents).outcome()) is None:
        return
    assert_runs(model)
    for key in "up.weight", "up.weight_scale":
        if key in expected.state_dict():
            assert torch.equal(bits(model.state_dict()[key]), bits(expected.state_dict()[key]))
    if is_mistyped:  # and so it is one that has no bearing
        assert schemes(model) == schemes(expected)
        assert_same_state(model, expected)


@examples(60)
@given(st.data())
def test_a_changed_index_is_refused_or_gives_the_same_model(data):
    def respell(file):
        if file.name == INDEX:
            change_a_value(index := json.loads(file.read_text()), data)
            file.write_text(json.dumps(index))

    checkpoint, expected = original("deepseek")
    if (model := checkpoint.outcome(shards=3, respell=respell)) is not None:
        assert_same_state(model, expected)


# None of these gives a tensor other values in the same shape, which no reader could notice.
TENSOR_CHANGES = {
    "dropped": lambda tensor: None,
    "flat": torch.flatten,
    "a dimension in front": lambda tensor: tensor[None],
    "a dimension behind": lambda tensor: tensor[..., None],
    "turned": lambda t: t.T if t.dim() == 2 and len(t) != t.shape[1] else t,
    "shorter": lambda tensor: torch.atleast_1d(tensor)[:-1],
    "twice": lambda tensor: torch.stack([tensor, tensor]),
    "float32": lambda t: t.to(F32) if t.is_floating_point() else t,
    "float64": lambda t: t.double() if t.is_floating_point() else t,
    "int32": lambda tensor: tensor.float().int(),
    "bool": lambda tensor: tensor.float().bool(),
    "complex": lambda tensor: tensor.float().to(torch.complex64),
}


@examples(250)
@given(NAMES, st.sampled_from(list(TENSOR_CHANGES)), st.data())
def test_a_changed_tensor_is_refused_or_means_the_same(name, change, data):
    checkpoint, expected = original(name)
    tensors = dict(checkpoint.tensors)
    key = data.draw(st.sampled_from(sorted(tensors)))
    if (changed := TENSOR_CHANGES[change](tensors.pop(key))) is not None:
        tensors[key] = changed.contiguous()
    if (model := replace(checkpoint, tensors=tensors).outcome()) is not None:
        assert_runs(model)
        assert_same_state(float_values(model), float_values(expected))


@examples(60)
@given(st.data())
def test_from_pretrained_refuses_a_changed_config_or_keeps_the_weights(data):
    checkpoint, expected = original("own-row-experts")
    configs = {name: v for name, v in checkpoint.documents.items() if name.endswith(".json")}
    # transformers would set about building 2^31 layers.
    modest = JSON.filter(lambda value: type(value) is not int or value < 2**31)
    change_a_value(configs := copy.deepcopy(configs), data, modest)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        replace(checkpoint, documents=checkpoint.documents | configs).write(Path(folder))
        try:
            model = mirgemm.from_pretrained(folder, dtype=F32)
        except RuntimeError as error:
            message = str(error)
        else:
            if not any(str(warning.message).startswith("mirgemm: ") for warning in caught):
                assert_same_state(float_values(model), float_values(expected))
            return
    assert message.startswith((f"mirgemm: {folder}/", "mirgemm: the model's config "))
