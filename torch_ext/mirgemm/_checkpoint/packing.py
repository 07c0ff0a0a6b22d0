"""Fills shards with FP8 layers, under the names and in the shapes that a published format has."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mirgemm._checkpoint.files import NAMED_WEIGHTS
from mirgemm._checkpoint.formats import fp8, own, without_quantization
from mirgemm._checkpoint.formats.base import Layout, member
from mirgemm._checkpoint.notes import Matrix, Notes, Outline, repeated
from mirgemm._checkpoint.writer import Draft
from mirgemm._fakes.checks import grid_shape
from mirgemm._ops import Block
from mirgemm.nn._scheme import RECIPE_FORMS, RECIPES

# A shard is all that has to be in the host's memory at one time.
SHARD_BYTES = 5 * 10**9
# safetensors takes a header of 100 MB at most, and base64 adds a third.
_NOTES_BYTES = 50 * 10**6


@dataclass(frozen=True)
class Packed:
    """An FP8 `[N, K]` weight to write, whose scale has no dimensions, or two."""

    layer: str
    weight: Tensor
    scale: Tensor | None
    input_scale: Tensor | None
    layout: Layout

    def recipe(self) -> str | None:
        """The recipe that makes such a weight, if there is one."""
        if self.weight.dtype != torch.float8_e4m3fn:
            return None
        if self.scale is None or self.scale.dtype == torch.float8_e8m0fnu:
            return None
        key = self.layout.form, self.layout.scheme
        return next((r for r, form in RECIPE_FORMS.items() if key == (form, RECIPES[r])), None)

    def even_block(self, block: Block) -> Block:
        """The largest block that divides this one, and cuts the weight into equal parts."""
        rows, cols = (
            side if size <= side else math.gcd(size, side)
            for size, side in zip(self.weight.shape, block, strict=True)
        )
        return rows, cols


@dataclass(frozen=True)
class AsFloats:
    """FP8 weights to write as the rows of one float tensor."""

    name: str
    outline: Outline
    weights: Sequence[Packed]
    is_turned: bool = False  # each matrix of the outline is written transposed


Item: TypeAlias = Packed | AsFloats | tuple[str, Tensor]


@dataclass
class _Shard:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    layouts: dict[str, Layout] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    tensor_bytes: int = 0
    notes_bytes: int = 0

    def has_room_for(self, other: "_Shard", limit: float) -> bool:
        return not self.tensors or (
            self.tensor_bytes + _bytes_in(other.tensors) <= limit
            and self.notes_bytes + _bytes_in(other.notes.tensors) <= _NOTES_BYTES
        )

    def add(self, other: "_Shard") -> None:
        self.tensors |= other.tensors
        self.layouts |= other.layouts
        self.notes.places |= other.notes.places
        self.notes.tensors |= other.notes.tensors
        self.tensor_bytes += _bytes_in(other.tensors)
        self.notes_bytes += _bytes_in(other.notes.tensors)

    def write(self, draft: Draft) -> None:
        record = own.metadata_for(self.layouts, has_notes=bool(self.notes.tensors))
        draft.add_shard(self.tensors, record | self.notes.metadata())


@dataclass(frozen=True)
class Dialect:
    """A published format: the config that other programs read, and the names that they expect."""

    config: dict[str, object] | None
    scale_name: str = fp8.SCALE
    input_scale_name: str = fp8.INPUT_SCALE
    single_scale_shape: tuple[int, ...] = ()
    # transformers finds a weight's block by dividing its shape by the scale's, so it misreads a
    # partial block. For it, scales are repeated over smaller blocks: all of this size, if given.
    evens_blocks: bool = False
    block: Block | None = None
    # The layers whose scale is stored in another dtype. The header then has the exact one.
    scale_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    # Sections of a model's config that are also read alone, each with the format for it.
    sections: Mapping[str, dict[str, object] | None] = field(default_factory=dict)

    def write(self, items: Iterable[Item], draft: Draft, shard_bytes: float | None = None) -> None:
        """Adds at least one shard, and only one if `shard_bytes` is infinite."""
        limit, shard = shard_bytes or SHARD_BYTES, _Shard()
        for part in map(self._part, items):  # a weight and its scales stay together
            if limit < math.inf and not shard.has_room_for(part, limit):
                shard.write(draft)
                shard = _Shard()
            shard.add(part)
        shard.write(draft)

    def described(self, model_config: dict[str, Any]) -> dict[str, Any]:
        """A model's config with this format in it, in place of any other."""
        plain = without_quantization(model_config)
        plain.pop(NAMED_WEIGHTS, None)  # the files have their usual names now
        parts = [(plain.get(key), config) for key, config in self.sections.items()]
        for part, config in (plain, self.config), *parts:
            if isinstance(part, dict) and config is not None:
                part["quantization_config"] = config
        return plain

    def _part(self, item: Item) -> _Shard:
        if isinstance(item, Packed):
            item = self._evened(item)
            matrix = self._matrix(item)
            part = _Shard(dict(matrix.tensors), {item.layer: item.layout})
            if matrix.scale and (dtype := self.scale_dtypes.get(item.layer)):
                exact = part.tensors[matrix.scale]
                part.tensors[matrix.scale] = exact.to(dtype)
                part.notes.keep({matrix.scale: exact})
            return part
        if isinstance(item, AsFloats):
            notes, layouts = Notes(), {packed.layer: packed.layout for packed in item.weights}
            matrices = map(self._matrix, item.weights)
            floats = notes.dequantize(item.name, item.outline, matrices, turned=item.is_turned)
            return _Shard({item.name: floats}, layouts, notes)
        return _Shard(dict([item]))

    def _evened(self, packed: Packed) -> Packed:
        block = packed.layout.scheme.w_block
        if not self.evens_blocks or block is None or packed.scale is None:
            return packed
        even = self.block or packed.even_block(block)
        if even == block:
            return packed
        times = block[0] // even[0], block[1] // even[1]
        scale = repeated(packed.scale, times, grid_shape(packed.weight.shape, list(even)))
        return replace(packed, scale=scale, layout=replace(packed.layout, stored_block=even))

    def _matrix(self, packed: Packed) -> Matrix:
        def stored(tensor: Tensor) -> Tensor:
            if tensor.dim() == 0:
                return tensor.reshape(self.single_scale_shape)
            return tensor.T if packed.layout.transposed else tensor

        weight, scale = member(packed.layer, "weight"), member(packed.layer, self.scale_name)
        tensors = {
            weight: packed.weight,
            scale: packed.scale,
            member(packed.layer, self.input_scale_name): packed.input_scale,
        }
        block = packed.layout.scheme.w_block
        return Matrix(
            {name: stored(tensor) for name, tensor in tensors.items() if tensor is not None},
            weight,
            None if packed.scale is None else scale,
            block[::-1] if block and packed.layout.transposed else block,
        )


def _bytes_in(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
