"""The safetensors files of a checkpoint: which they are, and what their headers list."""

import errno
import fnmatch
import functools
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mirgemm._checkpoint.errors import check_not_pointer, fault, listed
from mirgemm._checkpoint.notes import Outline, Recovered
from mirgemm._checkpoint.settings import Settings
from mirgemm._fakes.checks import FLOAT_TYPES

if TYPE_CHECKING:
    from safetensors import safe_open

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
STEM = "model"
DIFFUSERS_STEM = "diffusion_pytorch_model"
NAMED_WEIGHTS = "transformers_weights"
PIPELINE = "model_index.json"  # what a diffusers pipeline has in place of a config

NOT_FINITE = "holds NaN or infinite values, so it cannot be quantized"

_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}\.safetensors")

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class Stored:
    """A tensor that is still in its file."""

    name: str
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    reader: "safe_open | Recovered" = field(repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        from safetensors import SafetensorError

        try:
            with torch.device("cpu"):  # whatever the caller's default device is
                tensor: Tensor = self.reader.get_tensor(self.name)
        except (OSError, SafetensorError) as error:
            raise self.fault(f"cannot be read: {error}") from None
        return tensor

    def check_finite(self, values: Tensor) -> Tensor:
        """Takes and returns its values. One that is not finite would spoil all under its scale."""
        if not all_finite(values):
            raise self.fault(NOT_FINITE)
        return values

    def check_shape(self, expected: tuple[int, ...]) -> None:
        if self.shape != expected:
            raise self.fault(f"has shape {list(self.shape)}, but the model needs {list(expected)}")

    def fault(self, text: str) -> RuntimeError:
        return fault(self.file, f"{self.name} {text}")


@dataclass(frozen=True)
class Files:
    """An open checkpoint."""

    path: Path  # its only file, its index, or else its first shard
    folder: Path  # where its configs are
    tensors: dict[str, Stored]
    metadata: dict[Path, dict[str, str]]  # from each file's header

    def settings(self, name: str) -> Settings:
        """A JSON file beside the weights, which is empty if there is none."""
        # transformers does without a generation config that is blank.
        return Settings.read_optional(self.folder / name, may_be_blank=name == GENERATION_CONFIG)


@contextmanager
def open_files(path: Path, variant: str | None = None) -> Iterator[Files]:
    """Keeps the files open, so that what was checked is what is read, even if they are replaced."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such checkpoint", str(path))
    folder, starts = (path, _weights_in(path, variant)) if path.is_dir() else (path.parent, [path])
    path = starts[0]
    homes = read_index(path) if path.suffix == ".json" else None
    files = Files(path, folder, {}, {})
    with ExitStack() as stack:
        for file in starts if homes is None else sorted(set(homes.values())):
            reader = stack.enter_context(_open(file))
            files.metadata[file] = reader.metadata() or {}
            for name in reader.offset_keys():
                if name in files.tensors:
                    raise fault(file, f"{name} is in {files.tensors[name].file.name} too")
                files.tensors[name] = _describe(name, file, reader)
        for name, file in (homes or {}).items():
            if name not in files.tensors or files.tensors[name].file != file:
                raise fault(file, f"{name} is missing, though {path.name} says that it is here")
        _recover_fp8(files)
        yield files


def largest_dtype(tensors: Iterable[Stored]) -> torch.dtype:
    """That of the largest float tensor, which is not a scale."""
    floats = [tensor for tensor in tensors if tensor.dtype in FLOAT_TYPES]
    largest = max(floats, key=lambda tensor: tensor.nbytes, default=None)
    return torch.bfloat16 if largest is None else largest.dtype


def all_finite(values: Tensor) -> bool:
    """Needs no copy, as the least and the greatest value are NaN if any is."""
    return not values.numel() or all(bound.isfinite() for bound in values.aminmax())


def read_index(index: Path) -> dict[str, Path]:
    """The file of each tensor."""
    weight_map = Settings.read(index).section("weight_map")
    return {name: index.parent / _file_in(weight_map, name) for name in weight_map.values}


def entry_points(stem: str, variant: str | None = None) -> tuple[str, str]:
    """The name of a checkpoint's only weight file, and that of its index of shards."""
    word = f"{variant}." if variant else ""
    return f"{stem}.{word}safetensors", f"{stem}.safetensors.index.{word}json"


def shard_name(stem: str, index: int, count: int) -> str:
    return f"{stem}-{index + 1:05}-of-{count:05}.safetensors"


def named_weights(config: Settings) -> str | None:
    """The file or the index that a config names, in place of the usual ones."""
    if NAMED_WEIGHTS not in config:
        return None
    return _file_in(config, NAMED_WEIGHTS, ".safetensors.index.json")


def pipeline_fault(folder: Path) -> RuntimeError:
    return fault(folder, "is a diffusers pipeline: name one of its models as the subfolder")


def _file_in(settings: Settings, key: str, *other_suffixes: str) -> str:
    # The name is judged, and not where it leads: in the hub's cache, each file is a link out.
    file = PurePosixPath(name := settings.get(key, str))
    inside = not file.is_absolute() and ".." not in file.parts
    if not (inside and name.endswith((".safetensors", *other_suffixes)) and name.isprintable()):
        raise settings.wrong(key, "a .safetensors file inside this file's folder")
    return name


def _recover_fp8(files: Files) -> None:
    """Puts FP8 weights and exact scales in the place of what was written for other programs."""
    stored = dict(files.tensors)
    outlines = {name: Outline(each.dtype, each.shape) for name, each in stored.items()}
    # A stack of experts is asked for once for each of its matrices.
    read = functools.lru_cache(maxsize=1)(lambda name: stored[name].read())
    for file, metadata in files.metadata.items():
        reader = Recovered(file, metadata, outlines, read)
        for name in reader.replaced:
            files.tensors.pop(name, None)
        for name, outline in reader.outlines.items():
            files.tensors[name] = Stored(name, file, *outline, reader)


def _weights_in(folder: Path, variant: str | None) -> list[Path]:
    """One file, one index, or the shards of a checkpoint that has lost its index."""
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    if PIPELINE in names and CONFIG not in names:
        raise pipeline_fault(folder)
    try:
        config = Settings.read_optional(folder / CONFIG)
    except RuntimeError:  # a file that describes itself needs no config, and others ask again
        config = Settings({}, folder / CONFIG)
    if named := named_weights(config):
        return [folder / named]
    for stem in STEM, DIFFUSERS_STEM, "*":
        # Of other names, an index comes first, as its shards would match too.
        for pattern in entry_points(stem, variant)[:: -1 if stem == "*" else 1]:
            found = fnmatch.filter(names, pattern)
            if len(found) > 1 and not _are_all_shards(found):
                raise fault(folder, f"holds {listed(found)}, but no index: name the file to load")
            if found:
                return [folder / name for name in found]
    kind = f" of the variant {variant!r}" if variant else ""
    raise fault(folder, f"holds no .safetensors file{kind}, and no other kind is read")


def _are_all_shards(names: list[str]) -> bool:
    """Whether sorted names are those of one checkpoint's shards, with none missing."""
    first = _SHARD.fullmatch(names[0])
    count = len(names)
    return first is not None and names == [shard_name(first[1], i, count) for i in range(count)]


def _open(file: Path) -> "safe_open":
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise fault(file, "is missing, or is not a file")
    try:
        with file.open("rb") as stream:  # safetensors calls a file that it may not read missing
            check_not_pointer(file, stream.read(64))
    except OSError as error:
        raise fault(file, f"cannot be read: {error.strerror}") from None
    try:
        # Mapped pages would count against the process until the file is closed: a second copy.
        return safe_open(file, framework="pt", backend="pread")
    except (OSError, SafetensorError) as error:
        raise fault(file, f"is cut off, damaged or not a safetensors file: {error}") from None


def _describe(name: str, file: Path, reader: "safe_open") -> Stored:
    header = reader.get_slice(name)
    if header.get_dtype() not in DTYPES:
        raise fault(file, f"{name} has the dtype {header.get_dtype()}, which is not supported")
    return Stored(name, file, DTYPES[header.get_dtype()], tuple(header.get_shape()), reader)
