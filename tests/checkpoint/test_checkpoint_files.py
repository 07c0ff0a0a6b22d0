"""Finding a checkpoint's files, and files that are missing or damaged."""

import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

import mirgemm
from support.checkpoints import FAMILIES, Net, assert_same_state, edited, refused
from support.checks import assert_same_bits

INDEX = "model.safetensors.index.json"
DEEPSEEK = FAMILIES["deepseek"]


def assert_loads(path, calls):
    mirgemm.load_checkpoint(model := Net(), path)
    assert_same_bits(model.down.weight_scale, calls["down"]["w_scale"])


@pytest.mark.parametrize(
    ("shards", "old", "new"),
    [(1, "model.safetensors", "flux.safetensors"), (2, INDEX, "unet.safetensors.index.json")],
)
def test_a_file_of_any_name_is_found_in_its_folder_or_by_itself(shards, old, new, tmp_path):
    calls = DEEPSEEK.write(tmp_path, shards=shards)
    (tmp_path / old).rename(tmp_path / new)
    (tmp_path / f"._{new}").write_text("what macOS leaves on other file systems")
    assert_loads(tmp_path, calls)
    assert_loads(str(tmp_path / new), calls)


def test_links_out_of_the_folder_work_as_in_the_hubs_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    calls = DEEPSEEK.write(blobs, shards=2)
    snapshot.mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../blobs/{number}")
    assert_loads(snapshot, calls)
    assert_loads(snapshot / INDEX, calls)


@pytest.mark.parametrize(
    "home",
    [
        "../other/part-0.safetensors",
        "a/../../other/part-0.safetensors",
        "{other}/part-0.safetensors",
        "pytorch_model.bin",
        "a\0.safetensors",
        "",
    ],
    ids=repr,
)
def test_an_index_names_only_safetensors_files_in_its_folder(home, tmp_path):
    for folder in "own", "other":
        DEEPSEEK.write(tmp_path / folder, shards=2)
    with edited(tmp_path / "own" / INDEX) as index:
        index["weight_map"]["down.weight"] = home.format(other=tmp_path / "other")
    with refused(model := Net(), rf"{INDEX}: weight_map\.down\.weight must be .* inside"):
        mirgemm.load_checkpoint(model, tmp_path / "own")


def cut_off(file):
    os.truncate(file, file.stat().st_size - 1)


def without_down(file):
    with edited(file) as tensors:
        del tensors["down.weight"]


def with_down(file):
    with edited(file) as tensors:
        tensors["down.weight"] = torch.ones(1)


def dangling(file):
    file.unlink()
    file.symlink_to("nowhere")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("part-1.safetensors", Path.unlink, "is missing"),
        ("part-1.safetensors", cut_off, "is cut off"),
        ("part-1.safetensors", lambda file: file.write_bytes(b""), "is cut off"),
        ("part-1.safetensors", lambda file: torch.save({}, file), ".*not a safetensors file"),
        ("part-0.safetensors", without_down, r"down\.weight is missing, though"),
        ("part-1.safetensors", with_down, r"down\.weight is in part-0\.safetensors too"),
        (INDEX, cut_off, "is not valid JSON"),
        (INDEX, lambda file: file.write_text("{}"), "weight_map must be an object"),
        ("config.json", cut_off, "is not valid JSON"),
        ("config.json", lambda file: file.write_text("[]"), "is not a JSON object"),
        ("config.json", lambda file: file.write_text("[" * 10**5), "is not valid JSON"),
        ("config.json", dangling, "cannot be read"),
    ],
)
def test_a_damaged_file_is_named(name, damage, message, tmp_path):
    DEEPSEEK.write(tmp_path, shards=2)
    damage(tmp_path / name)
    with refused(model := Net(), f"{tmp_path / name}: {message}"):
        mirgemm.load_checkpoint(model, tmp_path)


def test_a_folder_must_hold_one_checkpoint(tmp_path):
    model = Net()
    with refused(model, "absent", FileNotFoundError):
        mirgemm.load_checkpoint(model, tmp_path / "absent")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with refused(model, r"holds no \.safetensors file"):
        mirgemm.load_checkpoint(model, tmp_path)
    DEEPSEEK.write(tmp_path, shards=2)
    (tmp_path / INDEX).unlink()
    with refused(model, r"holds part-0\.safetensors, part-1\.safetensors, but no"):
        mirgemm.load_checkpoint(model, tmp_path)


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(3, 2))


def outcome(model, path):
    """The message if the load fails, and None if not."""
    try:
        mirgemm.load_checkpoint(model, path)
    except RuntimeError as error:
        return str(error)
    return None


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data())
def test_a_changed_or_cut_header_gives_a_message_or_the_same_model(data):
    model, expected = small_model(), small_model()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    raw = bytearray(save(expected.state_dict()))
    position = data.draw(st.integers(0, 7 + int.from_bytes(raw[:8], "little")))
    raw[position] = data.draw(st.sampled_from(b'019-",:[]{} FIe\0\xff'))
    length = data.draw(st.none() | st.integers(0, len(raw)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.safetensors").write_bytes(raw[:length])
        message = outcome(model, folder)
    assert message is None or message.startswith(f"mirgemm: {folder}/a.safetensors: ")
    assert_same_state(model, before if message else expected)


PIECES = st.sampled_from(["/", "..", ".", "a.safetensors", "own", "\\", "x" * 300, "\ud800"])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(PIECES, max_size=5).map("".join))
def test_no_name_in_an_index_reaches_the_file_outside(home):
    model, inside = small_model(), small_model()
    with tempfile.TemporaryDirectory() as parent:
        (folder := Path(parent, "own")).mkdir()
        Path(parent, "a.safetensors").write_bytes(save(small_model().state_dict()))
        (folder / "a.safetensors").write_bytes(save(inside.state_dict()))
        (folder / INDEX).write_text("{}")
        with edited(folder / INDEX) as index:
            index["weight_map"] = dict.fromkeys(inside.state_dict(), home)
        message = outcome(model, folder)
    if message is None:
        assert_same_state(model, inside)
    else:
        assert message.startswith(f"mirgemm: {folder}/")
