"""A save touches only its target, whatever else goes on, and leaves nothing behind."""

import errno
import fcntl
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import mirgemm
from mirgemm._checkpoint import packing
from mirgemm._checkpoint.convert import convert
from mirgemm._checkpoint.hub import Source
from mirgemm._checkpoint.writer import Draft
from mirgemm._cli import main
from support.checkpoints import Net, assert_same_state, file_bytes, loaded, quantized
from support.language_models import llama
from support.process import cpu_threads

FILES = {"config.json", "model.safetensors"}


def after_each_shard(monkeypatch, action):
    add_shard = Draft.add_shard
    monkeypatch.setattr(Draft, "add_shard", lambda *arguments: (add_shard(*arguments), action()))


@pytest.mark.parametrize("filled", [False, True])
def test_the_target_may_be_created_at_any_moment(filled, tmp_path, monkeypatch):
    mirgemm.save_checkpoint(Net(), tmp_path)
    original, model = file_bytes(tmp_path), quantized()
    calls, moment, target = 0, 0, tmp_path

    def interrupted(function):
        def call(*args, **kwargs):
            nonlocal calls
            calls += 1
            if calls == moment and not os.path.lexists(target):
                os.mkdir(target)  # noqa: PTH102
                if filled:
                    (target / "notes.txt").write_text("mine")
                    expected.add("notes.txt")
            return function(*args, **kwargs)

        return call

    for step in "is_dir", "exists", "resolve", "mkdir", "rename":
        monkeypatch.setattr(Path, step, interrupted(getattr(Path, step)))
    for moment in range(1, 20):
        calls, target, expected = 0, tmp_path / f"fp8-{moment}", set(FILES)
        mirgemm.save_checkpoint(model, target)
        last, calls = calls, moment
        assert set(file_bytes(target)) == expected
        assert_same_state(loaded(target), model)
    assert last < moment
    assert {k: v for k, v in file_bytes(tmp_path).items() if not k.startswith("fp8")} == original


@pytest.mark.parametrize("shard_bytes", [40_000, 10**9])
def test_saves_to_one_folder_leave_one_whole_checkpoint(shard_bytes, tmp_path, monkeypatch):
    """File locks treat threads as they do processes."""
    monkeypatch.setattr(packing, "SHARD_BYTES", shard_bytes)
    models = [quantized(recipe) for recipe in ("row", "block", "tensor", "weight_only")]
    configs = []
    for model in models:
        mirgemm.save_checkpoint(model, alone := tmp_path / "alone")
        configs.append((alone / "config.json").read_bytes())
    barrier, x = threading.Barrier(len(models), timeout=60), torch.randn(2, 200)
    publish = Draft.publish_folder
    monkeypatch.setattr(Draft, "publish_folder", lambda *a: (barrier.wait(), publish(*a)))
    for attempt in range(12):
        target = tmp_path / str(attempt // 3)
        with ThreadPoolExecutor(len(models)) as pool:
            list(pool.map(mirgemm.save_checkpoint, models, [target] * len(models)))
        files = file_bytes(target)
        assert len(files) == len(file_bytes(alone))
        assert torch.equal(loaded(target)(x), models[configs.index(files["config.json"])](x))
    assert not list(tmp_path.glob(".*"))


def test_a_running_save_keeps_its_draft(tmp_path, monkeypatch):
    others = [tmp_path / "fp8", tmp_path / "beside"]
    after_each_shard(monkeypatch, lambda: others and mirgemm.save_checkpoint(Net(), others.pop()))
    mirgemm.save_checkpoint(model := quantized(), tmp_path / "fp8")
    assert_same_state(loaded(tmp_path / "fp8"), model)


def test_a_file_system_without_locks_is_written_to(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    test_a_running_save_keeps_its_draft(tmp_path, monkeypatch)
    assert set(file_bytes(tmp_path / "fp8")) == FILES


def status_of(function):
    """Runs it in a child process, which a signal may end."""
    with cpu_threads(1):
        if (child := os.fork()) == 0:
            status = 1
            try:
                function()
                status = 0
            except SystemExit as stop:
                status = stop.code
            finally:
                os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


forks = pytest.mark.filterwarnings("ignore:.*use of fork")


@forks
@pytest.mark.parametrize("name", [".", "new", "one.safetensors"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_save_and_its_draft(number, name, tmp_path, monkeypatch):
    mirgemm.save_checkpoint(Net(), tmp_path)
    before, model = file_bytes(tmp_path), quantized()
    after_each_shard(monkeypatch, lambda: signal.raise_signal(number))

    def save(disposition):
        signal.signal(number, disposition)
        mirgemm.save_checkpoint(model, tmp_path / name)

    assert status_of(lambda: save(signal.SIG_DFL)) == -number
    assert file_bytes(tmp_path) == before
    assert status_of(lambda: save(signal.SIG_IGN)) == 0  # as under nohup
    assert_same_state(loaded(tmp_path / name), model)


@forks
def test_a_hangup_ends_convert_and_its_draft(tmp_path, monkeypatch):
    llama().save_pretrained(tmp_path / "float")
    before = file_bytes(tmp_path)
    after_each_shard(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))

    def run():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        main(["convert", str(tmp_path / "float"), str(tmp_path / "fp8")])

    assert status_of(run) == 128 + signal.SIGHUP
    assert file_bytes(tmp_path) == before


@forks
@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("writer", ["save_checkpoint", "convert"])
def test_the_next_save_removes_what_a_killed_one_left(writer, exists, tmp_path, monkeypatch):
    llama().save_pretrained(tmp_path / "float")
    model, target = quantized(), tmp_path / "fp8"
    if exists:
        target.mkdir()

    def write():
        if writer == "convert":
            convert(Source(tmp_path / "float"), target, "row")
        else:
            mirgemm.save_checkpoint(model, target)

    with monkeypatch.context() as patch:
        after_each_shard(patch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        for _ in range(3):
            assert status_of(write) == -signal.SIGKILL
            assert len(list(tmp_path.rglob(".mirgemm-*"))) == 1
    write()
    assert not list(tmp_path.rglob(".*"))


@forks
def test_shards_of_a_save_that_was_killed_as_it_moved_in_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SHARD_BYTES", 40_000)
    mirgemm.save_checkpoint(model := quantized(), tmp_path)
    count, replace = len(file_bytes(tmp_path)), Path.replace

    def move(path, target):
        if path.name.endswith("index.json"):
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", move)
        assert status_of(lambda: mirgemm.save_checkpoint(quantized(), tmp_path)) == -signal.SIGKILL
    assert_same_state(loaded(tmp_path), model)
    mirgemm.save_checkpoint(model, tmp_path)
    assert len(file_bytes(tmp_path)) == count
