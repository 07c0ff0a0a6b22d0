"""Notes in a file's header, from which mirgemm recovers what was changed for other programs.

An FP8 weight may be stored as the floats that it stands for. The notes then have its scale.
Dividing by that and rounding gives the FP8 codes back, and the notes list the few for which it does
not, as where float16 underflows. A scale may be stored rounded, and the notes then have it exactly.
Every later release must read such files as this does.
"""

import base64
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mirgemm._checkpoint.errors import fault
from mirgemm._checkpoint.settings import Settings
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES
from mirgemm._ops import Block

# A JSON object that says where each matrix lies, and a safetensors file in base64.
_PLACES, _TENSORS = "mirgemm_as_floats", "mirgemm_scales"
# After a matrix's name: the flat indices of the codes that rounding misses, and those codes.
_INDICES, _CODES = ":indices", ":codes"
_E8M0 = torch.float8_e8m0fnu


class Matrix(NamedTuple):
    """The tensors that a file would hold for an FP8 layer, and the names of two of them."""

    tensors: Mapping[str, Tensor]
    weight: str
    scale: str | None
    block: Block | None


class Outline(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass
class Notes:
    """Those of a file that is being written."""

    places: dict[str, dict[str, object]] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def keep(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()

    def dequantize(
        self, name: str, outline: Outline, matrices: Iterable[Matrix], *, turned: bool = False
    ) -> Tensor:
        """Returns the tensor to store as `name`. Its rows are those of the matrices, in order.

        With `turned`, it is a stack that is then transposed, and the matrices lie in its columns.
        """
        floats = torch.empty(outline.shape, dtype=outline.dtype, device="cpu")
        start = 0
        for tensors, weight_name, scale_name, block in matrices:
            weight = tensors[weight_name].detach().cpu().contiguous()
            self.keep({key: tensor for key, tensor in tensors.items() if key != weight_name})
            factors = _factors(self.tensors.get(scale_name or ""), block, weight.shape)
            rows = floats.flatten(0, -2)[start : start + len(weight)]
            rows.copy_(weight.float() * factors)
            codes = weight.view(torch.uint8).flatten()
            indices = (_codes(rows, factors, weight.dtype) != codes).nonzero().flatten()
            self.tensors[weight_name + _INDICES] = indices
            self.tensors[weight_name + _CODES] = codes[indices].view(weight.dtype)
            place = {"in": name, "start": start, "rows": len(weight)} | (
                {"turned": True} if turned else {}
            )
            self.places[weight_name] = place | {"scale": scale_name, "block": block}
            start += len(weight)
        return floats.mT.contiguous() if turned else floats

    def metadata(self) -> dict[str, str]:
        from safetensors.torch import save

        if not self.tensors:
            return {}
        # safetensors reads no exponents from memory. No other tensor here has the dtype of bytes.
        data = base64.b64encode(save(_viewed(self.tensors, _E8M0, torch.uint8))).decode()
        return {_PLACES: json.dumps(self.places, separators=(",", ":")), _TENSORS: data}


class _Place(NamedTuple):
    floats: str
    rows: slice
    scale: Tensor | None
    block: Block | None
    indices: Tensor
    codes: Tensor
    turned: bool

    def rows_in(self, floats: Tensor) -> Tensor:
        if not self.turned:
            return floats.flatten(0, -2)[self.rows]
        matrix, first = divmod(self.rows.start, floats.shape[-1])
        return floats[matrix].T[first : first + self.rows.stop - self.rows.start].contiguous()


class Recovered:
    """Reads the FP8 tensors and scales that a file with notes stands for.

    Attributes:
        outlines: Those tensors, by their names.
        replaced: The names of the floats.
    """

    def __init__(
        self,
        file: Path,
        metadata: Mapping[str, str],
        stored: Mapping[str, Outline],
        read: Callable[[str], Tensor],
    ) -> None:
        self._read = read
        self._places: dict[str, _Place] = {}
        self._tensors: dict[str, Tensor] = {}
        self.outlines: dict[str, Outline] = {}
        if _PLACES in metadata:
            self._tensors = _decoded(file, metadata.get(_TENSORS, ""))
            places = Settings.parse(metadata[_PLACES], file, _PLACES)
            for name in places.values:
                self._add(name, places.section(name), stored)
        self.outlines |= {n: Outline(t.dtype, tuple(t.shape)) for n, t in self._tensors.items()}
        self.replaced = {place.floats for place in self._places.values()}

    def get_tensor(self, name: str) -> Tensor:
        if name in self._tensors:
            return self._tensors[name].clone()
        place = self._places[name]
        rows = place.rows_in(self._read(place.floats))
        codes = _codes(rows, _factors(place.scale, place.block, rows.shape), place.codes.dtype)
        codes[place.indices] = place.codes.view(torch.uint8)
        return codes.view(place.codes.dtype).view(rows.shape)

    def _add(self, name: str, record: Settings, stored: Mapping[str, Outline]) -> None:
        floats, start, rows = record.get("in", str), record.get("start", int), record.size("rows")
        dtype, shape = stored.get(floats, (None, ()))
        if turned := record.get("turned", bool, False):
            fits = len(shape) == 3 and shape[2] > 0 and start % shape[2] + rows <= shape[2]
            shape = (shape[0], shape[2], shape[1]) if fits else ()
        if dtype not in FLOAT_TYPES or not 0 <= start <= math.prod(shape[:-1]) - rows or not shape:
            raise record.wrong("in", "a float tensor of this file that has such rows")
        indices, codes = (self._tensors.pop(name + part, None) for part in (_INDICES, _CODES))
        scale = self._tensors.get(record.get("scale", str, ""))
        if (
            indices is None
            or codes is None
            or (indices.dtype, indices.shape) != (torch.int64, codes.shape)
            or codes.dtype not in FP8_TYPES
            or not ((indices >= 0) & (indices < rows * shape[-1])).all()
            or (scale is None and "scale" in record)
        ):
            raise fault(record.file, f"{_TENSORS} in its header is damaged at {name}")
        block = record.block("block") if "block" in record else None
        self._places[name] = _Place(
            floats, slice(start, start + rows), scale, block, indices, codes, turned
        )
        self.outlines[name] = Outline(codes.dtype, (rows, shape[-1]))


def repeated(scale: Tensor, times: Block, shape: Iterable[int]) -> Tensor:
    """A grid of this shape, in which each scale fills that many rows and columns."""
    for dim, (count, size) in enumerate(zip(times, shape, strict=True)):
        scale = scale.index_select(dim, torch.arange(size, device=scale.device) // count)
    return scale


def _factors(scale: Tensor | None, block: Block | None, shape: Iterable[int]) -> Tensor | float:
    if scale is None:
        return 1.0
    return scale.float() if block is None else repeated(scale.float(), block, shape)


def _codes(floats: Tensor, factors: Tensor | float, dtype: torch.dtype) -> Tensor:
    """As flat bytes. Versions of PyTorch differ in how they cast what FP8 cannot hold."""
    largest = torch.finfo(dtype).max
    values = (floats.float() / factors).nan_to_num_().clamp_(-largest, largest)
    return values.to(dtype).view(torch.uint8).flatten()


def _viewed(tensors: Mapping[str, Tensor], old: torch.dtype, new: torch.dtype) -> dict[str, Tensor]:
    return {name: t.view(new) if t.dtype == old else t for name, t in tensors.items()}


def _decoded(file: Path, text: str) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        with torch.device("cpu"):
            return _viewed(load(base64.b64decode(text)), torch.uint8, _E8M0)
    except (KeyError, ValueError, SafetensorError) as error:
        raise fault(file, f"{_TENSORS} in its header is damaged: {error}") from None
