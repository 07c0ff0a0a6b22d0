"""The safetensors files of a checkpoint: which they are, and what their headers list."""

import errno
import fnmatch
import functools
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mirgemm._checkpoint.errors import fault, listed
from mirgemm._checkpoint.notes import Outline, Recovered
from mirgemm._checkpoint.settings import Settings

if TYPE_CHECKING:
    from safetensors import safe_open

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
STEM = "model"
WEIGHTS = f"{STEM}.safetensors"
INDEX = f"{WEIGHTS}.index.json"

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

    def check_shape(self, expected: tuple[int, ...]) -> None:
        if self.shape != expected:
            raise self.fault(f"has shape {list(self.shape)}, but the model needs {list(expected)}")

    def fault(self, text: str) -> RuntimeError:
        return fault(self.file, f"{self.name} {text}")


@dataclass(frozen=True)
class Files:
    """An open checkpoint."""

    path: Path  # its only file, or its index
    tensors: dict[str, Stored]
    metadata: dict[Path, dict[str, str]]  # from each file's header

    def settings(self, name: str) -> Settings:
        """A JSON file beside the weights, which is empty if there is none."""
        return Settings.read_optional(self.path.with_name(name))


@contextmanager
def open_files(path: Path) -> Iterator[Files]:
    """Keeps the files open, so that what was checked is what is read, even if they are replaced."""
    path = _entry_point(path)
    homes = read_index(path) if path.suffix == ".json" else None
    files = Files(path, {}, {})
    with ExitStack() as stack:
        for file in [path] if homes is None else sorted(set(homes.values())):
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


def read_index(index: Path) -> dict[str, Path]:
    """The file of each tensor."""
    weight_map = Settings.read(index).section("weight_map")
    homes = {}
    for name in weight_map.values:
        # The name is judged, and not where it leads: in the hub's cache, each file is a link out.
        shard = PurePosixPath(weight_map.get(name, str))
        inside = not shard.is_absolute() and ".." not in shard.parts
        if not (inside and shard.suffix == ".safetensors" and str(shard).isprintable()):
            raise weight_map.wrong(name, "a .safetensors file inside the index's folder")
        homes[name] = index.parent / shard
    return homes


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


def _entry_point(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such checkpoint", str(path))
    if not path.is_dir():
        return path
    names = sorted(file.name for file in path.iterdir() if not file.name.startswith("."))
    # transformers' order, and then what other libraries call their files.
    for pattern in (WEIGHTS, INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = fnmatch.filter(names, pattern)
        if len(found) > 1:
            raise fault(path, f"holds {listed(found)}, but no {INDEX}: name the file to load")
        if found:
            return path / found[0]
    raise fault(path, "holds no .safetensors file, and no other kind is read")


def _open(file: Path) -> "safe_open":
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise fault(file, "is missing, or is not a file")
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
