"""Finds a model's folder, on this machine or on the Hugging Face hub."""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

from mirgemm._checkpoint import diffusers_models, hf
from mirgemm._checkpoint.errors import require, warn
from mirgemm._checkpoint.files import (
    CONFIG,
    DIFFUSERS_STEM,
    GENERATION_CONFIG,
    PIPELINE,
    STEM,
    entry_points,
    named_weights,
    pipeline_fault,
    read_index,
)
from mirgemm._checkpoint.formats import modelopt
from mirgemm._checkpoint.settings import Settings

# Weights in any format, and their indexes. A repository often has the same ones in several.
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf"),
    *(".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite"),
)
_TEMPLATES = "additional_chat_templates"  # the only subfolder that transformers reads
# What transformers' tokenizers and processors read.
_USUAL_SIDE_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)
_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class Source:
    """A model's folder or name, with the arguments of transformers' `from_pretrained` for it."""

    name_or_path: str | os.PathLike[str]
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False

    def is_local(self) -> bool:
        return Path(self.name_or_path).exists()


def locate(source: Source, *, side_files: bool = False) -> Path:
    """Downloads what is not in the hub's cache yet: configs, weights and, if asked, the rest."""
    name = os.fspath(source.name_or_path)
    if source.is_local():
        if source.revision is not None:
            raise ValueError(f"mirgemm: revision is for the hub, but {name} is on this machine")
        return Path(name, source.subfolder or "")
    if not isinstance(source.name_or_path, str) or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"mirgemm: {name}: no such folder")
    require("loading from the hub", "huggingface_hub")
    try:
        snapshot = _Snapshot(source)
        snapshot.fetch_model()
        if side_files:
            snapshot.fetch_side_files()
    except OSError as error:
        raise OSError(
            f"mirgemm: {name} is not a folder, and cannot be fetched from the hub: {_reason(error)}"
        ) from error
    return snapshot.folder


def side_files_in(folder: Path) -> list[Path]:
    """The tokenizer, the generation config, the licence and so on, relative to the folder."""
    paths = sorted([*folder.glob("*"), *folder.glob(f"{_TEMPLATES}/*")])
    files = (path.relative_to(folder) for path in paths if path.is_file())
    return list(filter(_is_side_file, files))


def _is_side_file(file: PurePath) -> bool:
    return (
        str(file.parent) in (".", _TEMPLATES)
        and not (file.name.startswith(".") or file.name in (CONFIG, hf.adapters.CONFIG))
        and PurePath(re.sub(r"\.index(\.\w+)?\.json$", "", file.name)).suffix
        not in _WEIGHT_SUFFIXES
    )


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())


class _Snapshot:
    """One commit of a repository, in the hub's cache.

    Files are asked for by name. `snapshot_download` needs a listing of the commit, which not every
    mirror serves, and without one it passes off whatever is cached as the whole.
    """

    def __init__(self, source: Source) -> None:
        from huggingface_hub.errors import RemoteEntryNotFoundError

        self._source, self._name = source, os.fspath(source.name_or_path)
        self._subfolder = PurePosixPath(source.subfolder or "")
        self._cache = None if source.cache_dir is None else Path(source.cache_dir).expanduser()
        self._revision = source.revision
        try:
            self.folder = self._fetch(CONFIG).parent
        except RemoteEntryNotFoundError:
            with suppress(OSError):
                raise pipeline_fault(self._fetch(PIPELINE).parent) from None
            raise
        # From now on the commit, in case the branch moves meanwhile.
        self._revision = self.folder.parts[-1 - len(self._subfolder.parts)]

    def fetch_model(self) -> None:
        from huggingface_hub.errors import LocalEntryNotFoundError

        config = Settings.read(self.folder / CONFIG)
        stem = DIFFUSERS_STEM if diffusers_models.describes(config) else STEM
        named = named_weights(config)
        starts = [named] if named else entry_points(stem, self._source.variant)
        cached = [file for file in starts if (self.folder / file).exists()]
        unknown = [
            file for file in (GENERATION_CONFIG, modelopt.SIDE_FILE) if not self._is_known(file)
        ]
        # The client retries for half a minute if the hub is down. A cached model does without.
        if unknown and (not cached or self._hub_answers()):
            for file in unknown:
                with suppress(LocalEntryNotFoundError):
                    self._fetch_if_present(file)
        start = next(filter(self._fetch_if_present, cached or starts), "")
        if start.endswith(".json"):
            shards = sorted(set(read_index(self.folder / start).values()))
            self._fetch_all(shard.relative_to(self.folder).as_posix() for shard in shards)

    def fetch_side_files(self) -> None:
        from huggingface_hub import list_repo_files
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            names = list_repo_files(self._name, revision=self._revision, token=self._source.token)
        except Exception as error:  # which HTTP library raises depends on the hub's version
            warn(
                f"the hub does not list the files of {self._name}, so those that it does not serve "
                f"under a usual name are copied only if they are cached: {_reason(error)}"
            )
            with suppress(LocalEntryNotFoundError):
                for file in _USUAL_SIDE_FILES if self._hub_answers() else ():
                    self._fetch_if_present(file)
        else:
            inside = (p for p in map(PurePosixPath, names) if p.is_relative_to(self._subfolder))
            files = (path.relative_to(self._subfolder) for path in inside)
            self._fetch_all(map(str, filter(_is_side_file, files)))

    def _hub_answers(self) -> bool:
        """Asks once, with no retries."""
        from huggingface_hub import file_exists

        if self._source.local_files_only:
            return False
        try:
            config = str(self._subfolder / CONFIG)
            return file_exists(
                self._name, config, revision=self._revision, token=self._source.token
            )
        except Exception:
            return False

    def _is_known(self, file: str) -> bool:
        """The cache remembers absent files too."""
        from huggingface_hub import try_to_load_from_cache

        path = str(self._subfolder / file)
        return try_to_load_from_cache(self._name, path, self._cache, self._revision) is not None

    def _fetch_if_present(self, file: str) -> bool:
        """Raises LocalEntryNotFoundError if the cache does not know and the hub does not say."""
        from huggingface_hub.errors import RemoteEntryNotFoundError

        if not self._is_known(file):
            with suppress(RemoteEntryNotFoundError):
                self._fetch(file)
        return (self.folder / file).exists()

    def _fetch_all(self, files: Iterable[str]) -> None:
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(self._fetch, files))

    def _fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            path = hf_hub_download(
                self._name,
                str(self._subfolder / file),
                revision=self._revision,
                cache_dir=self._cache,
                token=self._source.token,
                local_files_only=self._source.local_files_only,
            )
        except OSError:
            raise
        except Exception as error:  # as the HTTP library and Xet raise for a download that is cut
            raise OSError(f"{file}: {type(error).__name__}: {error}") from error
        return Path(path)
