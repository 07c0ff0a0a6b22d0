"""Finds a model's folder, on this machine or on the Hugging Face hub."""

import os
from pathlib import Path

from mirgemm._checkpoint.errors import require
from mirgemm._checkpoint.files import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, read_index
from mirgemm._checkpoint.formats import modelopt

# Weights in any format, and their indexes. A repository often has the same ones in several.
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf"),
    *(".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite"),
)
_TEMPLATES = "additional_chat_templates"  # the only subfolder that transformers reads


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
        return _download(name, revision, side_files)
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise OSError(
            f"mirgemm: {name} is not a folder, and cannot be fetched from the hub: {reason}"
        ) from error


def side_files_in(folder: Path) -> list[Path]:
    """The tokenizer, the generation config, the licence and so on, relative to the folder."""
    paths = sorted([*folder.glob("*"), *folder.glob(f"{_TEMPLATES}/*")])
    return [
        path.relative_to(folder)
        for path in paths
        if path.is_file()
        and not (path.name.startswith(".") or path.name == CONFIG)
        and Path(path.name.removesuffix(".index.json")).suffix not in _WEIGHT_SUFFIXES
    ]


def _download(name: str, revision: str | None, side_files: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(allow: list[str] | None, ignore: list[str] | None = None) -> Path:
        found = snapshot_download(
            name, revision=revision, allow_patterns=allow, ignore_patterns=ignore
        )
        return Path(found)

    folder = fetch([CONFIG, GENERATION_CONFIG, modelopt.SIDE_FILE, WEIGHTS, INDEX])
    revision = folder.name  # the commit, in case the branch moves meanwhile
    if side_files:
        fetch(None, ["*/*", ".*", *(f"*{suffix}" for suffix in _WEIGHT_SUFFIXES)])
        fetch([CONFIG, f"{_TEMPLATES}/*"])  # patterns that match nothing would bring a warning
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        shards = set(read_index(folder / INDEX).values())
        return fetch([str(shard.relative_to(folder)) for shard in shards])
    return folder
