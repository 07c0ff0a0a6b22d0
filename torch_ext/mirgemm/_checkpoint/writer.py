"""Puts a checkpoint on disk so that a reader finds all of it, the one before, or an error.

The draft is a hidden `.mirgemm-*.partial` folder, which a few renames move in. Saves to one folder
take turns by a file lock. An error, or SIGINT, SIGTERM or SIGHUP in the main thread, leaves no
draft, and the old checkpoint, or the new one if the renames had begun. A process that is killed
outright leaves its draft, which the next save to that path removes. If that is between the renames,
and the config was to change, it also leaves a config that loaders refuse.
"""

import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torch import Tensor

from mirgemm._checkpoint.files import (
    CONFIG,
    STEM,
    entry_points,
    named_weights,
    read_index,
    shard_name,
)
from mirgemm._checkpoint.formats import unfinished
from mirgemm._checkpoint.locks import locked
from mirgemm._checkpoint.settings import Settings
from mirgemm._checkpoint.signals import exiting_on_signals, signals_held

_DRAFT = ".mirgemm-*.partial"
# In a draft, it is held until its save ends. In a target, while a save moves its files in.
_LOCK = ".mirgemm.lock"
# The files from which transformers and diffusers start to read a variant, or the main weights.
_ENTRY_POINT = re.compile(
    r"(?:(?:diffusion_)?pytorch_)?model\."
    r"(?:(?:(.+)\.)?(?:safetensors|bin)|(?:safetensors|bin)\.index\.(?:(.+)\.)?json)"
)
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}\.")


class Draft:
    """A hidden folder in which a checkpoint is written, before it is renamed into place.

    Each way to publish takes a `check`, which may raise, and runs while no other save is moving in.
    """

    def __init__(self, folder: Path, target: Path, variant: str | None = None) -> None:
        self.folder = folder
        self._target = target
        self._variant = variant
        self._shards: list[Path] = []
        self._shard_of: dict[str, int] = {}
        self._bytes = 0

    def add_shard(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        file = self.folder / f"{len(self._shards)}.partial"
        try:
            save_file(_unshared(tensors), file, {**metadata, "format": "pt"})
        except SafetensorError as error:  # which is how it reports a full disk
            raise OSError(f"mirgemm: {self._target}: cannot be written: {error}") from None
        # safetensors makes files that only their owner can read. The folder's mode has the umask.
        file.chmod(self.folder.stat().st_mode & 0o666)
        self._shard_of |= dict.fromkeys(tensors, len(self._shards))
        self._bytes += sum(tensor.nbytes for tensor in tensors.values())
        self._shards.append(file)

    def add_json(self, name: str, values: Mapping[str, object]) -> None:
        text = json.dumps(values, indent=2, sort_keys=True)
        (self.folder / name).write_text(f"{text}\n", encoding="utf-8")

    def add_copy(self, name: Path, source: Path) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, self.folder / name)

    def publish_file(self, check: Callable[[], None]) -> None:
        (shard,) = self._shards
        _flush(shard)
        with locked(self._target.with_name(_LOCK)):
            check()
            shard.replace(self._target)
        _flush(self._target.parent)

    def publish_folder(self, stem: str = STEM, check: Callable[[], None] = lambda: None) -> None:
        """`stem` is what the model's library calls its weight files."""
        for path in self.folder.rglob("*"):
            _flush(path)
        if not os.path.lexists(self._target) and self._become_target(stem):
            return
        with locked(self._target / _LOCK), signals_held():
            check()
            self._move_in(self._name_shards(stem), stem)
        _flush(self._target)

    def _become_target(self, stem: str) -> bool:
        """False if another process has just made that folder, and put something into it."""
        self._name_shards(stem)
        _flush(self.folder)
        try:
            self.folder.rename(self._target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        _flush(self._target.parent)
        return True

    def _name_shards(self, stem: str) -> list[str]:
        """Returns the new weight files. The last is the one from which a reader starts."""
        count, (whole, index) = len(self._shards), entry_points(stem, self._variant)
        stem = whole.removesuffix(".safetensors")
        names = [shard_name(stem, i, count) for i in range(count)]
        if count == 1:
            names = [whole]
        elif any(os.path.lexists(self._target / name) for name in names):
            # An earlier checkpoint's shards must stay whole for as long as its index is in place.
            tag = secrets.token_hex(4)
            names = [name.replace(stem, f"{stem}-{tag}") for name in names]
        self._shards = [
            shard.rename(self.folder / name)
            for shard, name in zip(self._shards, names, strict=True)
        ]
        if count == 1:
            return names
        weight_map = {tensor: names[shard] for tensor, shard in self._shard_of.items()}
        self.add_json(index, {"metadata": {"total_size": self._bytes}, "weight_map": weight_map})
        _flush(self.folder / index)
        return [*names, index]

    def _move_in(self, weights: list[str], stem: str) -> None:
        """Replaces the checkpoint in a folder, which may hold other files that have to stay.

        The config comes last. Where it does not change, one step switches readers to the new
        weights: the last rename, or the removal of an old file from which they would start.
        """
        stems = dict.fromkeys((stem, STEM))  # mirgemm reads the second first, whatever the library
        outdated = {n for each in stems for n in _weight_files(self._target, each, self._variant)}
        starts = [name for each in stems for name in entry_points(each, self._variant)]
        others = sorted({path.name for path in self.folder.iterdir()} - {*weights, CONFIG})
        with self._config_suspended():
            for name in weights:
                (self.folder / name).replace(self._target / name)
            for name in starts:
                if name not in weights:
                    (self._target / name).unlink(missing_ok=True)
        for name in others:
            (self.folder / name).replace(self._target / name)
        _flush(self._target)
        (self.folder / CONFIG).replace(self._target / CONFIG)
        for name in outdated.difference(weights):
            (self._target / name).unlink(missing_ok=True)

    @contextmanager
    def _config_suspended(self) -> Iterator[None]:
        """Puts a config in place that readers refuse. If the block fails, the old one returns.

        transformers misreads either weights beside the other's config, and takes default values
        where there is none.
        """
        config, new = self._target / CONFIG, self.folder / CONFIG
        if config.is_file() and config.read_bytes() == new.read_bytes():
            yield
            return
        previous, interim = self.folder / f".old-{CONFIG}", self.folder / f".interim-{CONFIG}"
        if os.path.lexists(config):
            shutil.copy(config, previous, follow_symlinks=False)
        self.add_json(interim.name, unfinished(Settings.read(new).values))
        _flush(interim)
        interim.replace(config)
        try:
            _flush(self._target)
            yield
        except OSError:
            if os.path.lexists(previous):
                previous.replace(config)
            else:
                config.unlink()
            raise


@contextmanager
def draft_for(
    target: Path, *, single_file: bool = False, variant: str | None = None
) -> Iterator[Draft]:
    """Whatever has not been published by the end is removed, after an error or a signal too."""
    # A link to a file is replaced, and not followed: it may lead into the hub's cache.
    target = target.parent.resolve() / target.name if single_file else target.resolve()
    # Either way the draft is on the target's file system, which a rename cannot leave.
    home = target if not single_file and target.is_dir() else target.parent
    home.mkdir(parents=True, exist_ok=True)
    for folder in {home, target.parent}:
        _remove_dead_drafts(folder)
    with exiting_on_signals(resend=True), ExitStack() as stack:
        while True:
            folder = home / _DRAFT.replace("*", secrets.token_hex(8))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir()
            with suppress(FileNotFoundError):  # until it is locked, another save may remove it
                stack.enter_context(locked(folder / _LOCK))
                (folder / "files").mkdir()
                break
        yield Draft(folder / "files", target, variant)


def is_temporary(path: Path) -> bool:
    """Whether it is something that a save makes, and that it or the next one removes."""
    return path.match(_DRAFT) or path.name == _LOCK


def is_weight_file(file: Path, stem: str) -> bool:
    """Whether a reader of its folder would take it for the model's weights, or a part of them."""
    with suppress(RuntimeError):  # there may be no config, or no sound one
        if file.name == named_weights(Settings.read(file.with_name(CONFIG))):
            return True
    return file.name in _weight_files(file.parent, stem)


def other_variants(folder: Path, variant: str | None) -> list[str]:
    """The weights that a save of this variant leaves, and that are read by the same config."""
    names = (file.name for file in folder.glob("*"))
    matches = (_ENTRY_POINT.fullmatch(name) for name in names if not _SHARD_NUMBER.search(name))
    return sorted(found[0] for found in matches if found and (found[1] or found[2]) != variant)


def _remove_dead_drafts(folder: Path) -> None:
    """Those of saves that were killed, which no longer hold their locks."""
    for draft in folder.glob(_DRAFT):
        if not draft.is_symlink():
            with suppress(OSError), locked(draft / _LOCK, wait=False) as is_held:
                if is_held:
                    shutil.rmtree(draft, ignore_errors=True)


def _weight_files(folder: Path, stem: str, variant: str | None = None) -> set[str]:
    """With the shards that no index lists, which a save leaves if it is killed as it moves in."""
    whole, index = entry_points(stem, variant)
    start = re.escape(whole.removesuffix(".safetensors"))
    pattern = re.compile(rf"{start}(-[0-9a-f]{{8}})?-\d{{5}}-of-\d{{5}}\.safetensors")
    shards = {file for file in folder.glob(f"{stem}*") if pattern.fullmatch(file.name)}
    with suppress(RuntimeError):  # there may be no index, or no sound one
        shards.update(read_index(folder / index).values())
    return {whole, index, *(shard.name for shard in shards if shard.parent == folder)}


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only contiguous tensors, each with a storage of its own."""
    result, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        result[name] = tensor.clone() if address in storages else tensor
        storages.add(address)
    return result


def _flush(path: Path) -> None:
    """Without this, a power cut could leave the new name with none of its data."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
