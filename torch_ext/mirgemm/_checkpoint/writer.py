"""Puts a checkpoint on disk so that a reader finds all of it, the one before, or an error."""

import errno
import json
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from mirgemm._checkpoint.files import CONFIG, INDEX, WEIGHTS, read_index
from mirgemm._checkpoint.formats import unfinished
from mirgemm._checkpoint.settings import Settings

DRAFT_NAME = ".mirgemm-*.partial"


class Draft:
    """A hidden folder in which a checkpoint is written, before it is renamed into place."""

    def __init__(self, folder: Path, target: Path) -> None:
        self.folder = folder
        self._target = target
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

    def publish_file(self) -> None:
        (shard,) = self._shards
        _flush(shard)
        shard.replace(self._target)
        _flush(self._target.parent)

    def publish_folder(self) -> None:
        shards = self._name_shards()
        for path in (*self.folder.rglob("*"), self.folder):
            _flush(path)
        if self.folder.parent == self._target:
            with _signals_held():
                self._move_in(shards)
        else:
            self.folder.rename(self._target)  # fails if a folder with files has come meanwhile
        _flush(self.folder.parent)

    def _name_shards(self) -> list[str]:
        """Returns the new weight files. The last is the one from which a reader starts."""
        count = len(self._shards)
        if count == 1:
            self._shards[0].rename(self.folder / WEIGHTS)
            return [WEIGHTS]
        names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        # An earlier checkpoint's shards must stay whole for as long as its index is in place.
        if any(os.path.lexists(self._target / name) for name in names):
            tag = secrets.token_hex(4)
            names = [name.replace("model", f"model-{tag}") for name in names]
        for shard, name in zip(self._shards, names, strict=True):
            shard.rename(self.folder / name)
        weight_map = {tensor: names[shard] for tensor, shard in self._shard_of.items()}
        self.add_json(INDEX, {"metadata": {"total_size": self._bytes}, "weight_map": weight_map})
        return [*names, INDEX]

    def _move_in(self, weights: list[str]) -> None:
        """Replaces the checkpoint in a folder, which may hold other files that have to stay.

        One step switches readers to the new weights: the last rename or, where shards replace a
        single file, its removal. The config comes last.
        """
        outdated = [name for name in _weight_files(self._target) if name not in weights]
        others = sorted({path.name for path in self.folder.iterdir()} - {*weights, CONFIG})
        with self._config_suspended():
            for name in weights:
                (self.folder / name).replace(self._target / name)
            if WEIGHTS not in weights:
                (self._target / WEIGHTS).unlink(missing_ok=True)
        for name in others:
            (self.folder / name).replace(self._target / name)
        _flush(self._target)
        (self.folder / CONFIG).replace(self._target / CONFIG)
        for name in outdated:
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
def draft_for(target: Path) -> Iterator[Draft]:
    """Whatever has not been published by the end is removed, also after an error."""
    # Either way it is on the target's file system, which a rename cannot leave. A link to a file is
    # replaced, and not followed: it may lead into the hub's cache.
    home = target.resolve() if target.is_dir() else target.parent.resolve()
    target = home if target.is_dir() else home / target.name
    home.mkdir(parents=True, exist_ok=True)
    folder = home / DRAFT_NAME.replace("*", secrets.token_hex(4))
    folder.mkdir()
    try:
        yield Draft(folder, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Puts off requests to stop. A mask would not do: any other thread could take the signal."""
    came: list[int] = []
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGHUP, signal.SIGTERM, signal.SIGINT:
                if signal.getsignal(number) is not None:  # None is a handler that C code set
                    handlers[number] = signal.signal(number, lambda sent, _: came.append(sent))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for sent in came:
            signal.raise_signal(sent)


def is_weight_file(file: Path) -> bool:
    """Whether a reader of its folder would take it for the model's weights, or a part of them."""
    return file.name in (WEIGHTS, *_weight_files(file.parent))


def _weight_files(folder: Path) -> list[str]:
    shards: set[Path] = set()
    with suppress(RuntimeError):  # without a sound index, no file is known to be a shard
        shards = set(read_index(folder / INDEX).values())
    return [INDEX, *(shard.name for shard in shards if shard.parent == folder)]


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
