"""Finds a model's folder, on this machine or on the Hugging Face hub."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePath

from mirgemm._checkpoint.errors import require, warn
from mirgemm._checkpoint.files import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, read_index
from mirgemm._checkpoint.formats import modelopt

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


def locate(
    name_or_path: str | os.PathLike[str], revision: str | None, *, side_files: bool = False
) -> Path:
    """Downloads what is not in the hub's cache yet: configs, weights and, if asked, the rest."""
    name = os.fspath(name_or_path)
    if Path(name).exists():
        if revision is not None:
            raise ValueError(f"mirgemm: revision is for the hub, but {name} is on this machine")
        return Path(name)
    if not isinstance(name_or_path, str) or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"mirgemm: {name}: no such folder")
    require("loading from the hub", "huggingface_hub")
    try:
        snapshot = _Snapshot(name, revision)
        snapshot.fetch_model()
        if side_files:
            snapshot.fetch_side_files()
    except (OSError, ValueError) as error:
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
        and not (file.name.startswith(".") or file.name == CONFIG)
        and PurePath(file.name.removesuffix(".index.json")).suffix not in _WEIGHT_SUFFIXES
    )


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())


class _Snapshot:
    """One commit of a repository, in the hub's cache.

    Files are asked for by name. `snapshot_download` needs a listing of the commit, which not every
    mirror serves, and without one it passes off whatever is cached as the whole.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import hf_hub_download

        self.folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
        self._name = name
        self._revision = revision
        self._commit = self.folder.name  # in case the branch moves meanwhile

    def fetch_model(self) -> None:
        from huggingface_hub.errors import LocalEntryNotFoundError

        for file in GENERATION_CONFIG, modelopt.SIDE_FILE:
            with suppress(LocalEntryNotFoundError):
                self._fetch_if_present(file)
        try:
            if self._fetch_if_present(WEIGHTS):
                return
        except LocalEntryNotFoundError:
            if not self._fetch_if_present(INDEX):
                raise
        if self._fetch_if_present(INDEX):
            shards = sorted(set(read_index(self.folder / INDEX).values()))
            self._fetch_all(shard.relative_to(self.folder).as_posix() for shard in shards)

    def fetch_side_files(self) -> None:
        from huggingface_hub import list_repo_files
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            files = list_repo_files(self._name, revision=self._revision)
        except Exception as error:  # which HTTP library raises depends on the hub's version
            warn(
                f"the hub does not list the files of {self._name}, so those that it does not serve "
                f"under a usual name are copied only if they are cached: {_reason(error)}"
            )
            with suppress(LocalEntryNotFoundError):  # the hub cannot be reached at all
                for file in _USUAL_SIDE_FILES:
                    self._fetch_if_present(file)
        else:
            self._fetch_all(file for file in files if _is_side_file(PurePath(file)))

    def _fetch_if_present(self, file: str) -> bool:
        """Raises LocalEntryNotFoundError if the cache does not know and the hub does not say."""
        from huggingface_hub import try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        # The cache remembers absent files too, which saves the retries of an unreachable hub.
        if try_to_load_from_cache(self._name, file, revision=self._commit) is None:
            with suppress(RemoteEntryNotFoundError):
                self._fetch(file)
        return (self.folder / file).exists()

    def _fetch_all(self, files: Iterable[str]) -> None:
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(self._fetch, files))

    def _fetch(self, file: str) -> None:
        from huggingface_hub import hf_hub_download

        hf_hub_download(self._name, file, revision=self._commit)
