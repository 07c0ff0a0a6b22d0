"""What an engine needs to load FP8 weights by itself, and to merge and shard them."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict, cast

import torch
from torch import Tensor
from typing_extensions import Self

from mirgemm._checkpoint.contents import Fp8Weight, contents_of, is_spare, stored_of
from mirgemm._checkpoint.errors import require
from mirgemm._checkpoint.files import NOT_FINITE, Stored, all_finite, open_files
from mirgemm._checkpoint.formats import own, recognise
from mirgemm._checkpoint.formats.base import Format, Layout
from mirgemm._checkpoint.hub import Source, locate
from mirgemm._checkpoint.notes import Recovered, repeated
from mirgemm._fakes.checks import fail
from mirgemm._ops import ActQuant, Block
from mirgemm.nn._scheme import RECIPE_FORMS, Recipe, ScaleForm, quantize_weight, scheme_of


class _Keywords(TypedDict):
    w_block: Block | None
    act_quant: ActQuant
    x_block: Block | None
    act_pow2: bool
    act_amax_limit: float | None


@dataclass(frozen=True)
class WeightFormat:
    """How an FP8 weight is scaled and run. Weights of equal formats can be merged into one.

    Make one with ``read_weight_formats`` or ``from_recipe``.

    Attributes:
        dtype: That of the FP8 values.
        recipe: What ``quantize`` follows. None for a weight that is stored as FP8.
        weight_name, scale_name, input_scale_name: The last parts of the stored tensors' names.
        unused_names: Those of other tensors that may lie beside them, and can be passed over.
    """

    __module__ = "mirgemm"

    _layout: Layout
    # mirgemm's files may repeat scales over smaller blocks, which differ between merged weights.
    _may_repeat: bool = False
    _scale_dtype: torch.dtype = torch.float32
    dtype: torch.dtype = torch.float8_e4m3fn
    recipe: Recipe | None = None
    weight_name: str = field(default="weight", compare=False)
    scale_name: str | None = field(default=None, compare=False)
    input_scale_name: str | None = field(default=None, compare=False)
    unused_names: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def from_recipe(cls, recipe: Recipe = "row") -> Self:
        """The format for a float weight that is quantized as it loads."""
        scheme = scheme_of(recipe)
        return cls(Layout(RECIPE_FORMS[recipe], scheme), recipe=recipe)

    @property
    def scale_form(self) -> ScaleForm:
        """What one scale covers."""
        return self._layout.form

    @property
    def block(self) -> Block | None:
        """The size of its blocks, if it has those."""
        return self._layout.scheme.w_block

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The FP8 values and the scale that ``from_pretrained`` makes of a float ``[N, K]``."""
        if self.recipe is None:
            fail("this format is that of a weight stored as FP8, which is never quantized again")
        _check_matrix("weight", weight.shape)
        if not all_finite(weight):
            fail(f"weight {NOT_FINITE}")
        return quantize_weight(weight, self.recipe)

    def expand_scale(
        self, scale: Tensor | None, shape: Sequence[int], shard_k: int | None = None
    ) -> Tensor:
        """Repeats a stored scale, so that it can be merged and sharded just as its weight is.

        Args:
            scale: As it is stored, or as ``quantize`` gave it. None if the format has no scale.
            shape: The whole weight's ``[N, K]``.
            shard_k: The K of each shard, if the weight will be split evenly along K.

        Returns:
            float32, with a row for each of the weight's, and as many columns for each shard.
        """
        _check_matrix("shape", shape)
        n, k = shape
        if shard_k is not None and (shard_k < 1 or k % shard_k):
            fail(f"shard_k must divide the weight's K of {k}, got {shard_k}")
        height, width = self.block or (1 if self.scale_form == "row" else n, k)
        narrower = math.gcd(width, shard_k or width)
        layout = self._layout_of(scale, shape)
        if layout.stored_block:  # keeps repeated rows, which an engine may have reordered
            height = layout.stored_block[0]
            layout = replace(layout, scheme=replace(layout.scheme, w_block=(height, width)))
        cells = n, -(-k // narrower)
        return repeated(_grid(scale, shape, layout), (height, width // narrower), cells)

    def compact_scale(
        self, rows: Tensor, shard_k: int | None = None
    ) -> tuple[Tensor | None, _Keywords]:
        """Drops the repeats from merged or sharded results of ``expand_scale``.

        No value changes: where a part or a shard ends within a block, the result has smaller
        blocks.

        Args:
            rows: ``[N, columns]``, or ``[E, N, columns]`` for experts.
            shard_k: As it was given to ``expand_scale``.

        Returns:
            ``w_scale``, and the keywords to pass with it to ``fp8_mm`` or ``fp8_grouped_mm``.
        """
        if rows.dim() not in (2, 3) or rows.dtype != torch.float32:
            fail(f"rows must be float32 with 2 or 3 dimensions, got {rows.dtype}{list(rows.shape)}")
        scheme = self._layout.scheme
        if self.block is None:
            return None if self.scale_form == "none" else rows, cast(_Keywords, scheme.keywords())

        height, width = self.block
        # Blocks may start wherever a scale changes, so they must divide each such row's number.
        changes = (rows.diff(dim=-2) != 0).any(-1).nonzero()[:, -1] + 1
        height = math.gcd(height, *changes.unique().tolist())
        narrower = math.gcd(width, shard_k or width)
        if scheme.act_quant == "group" and narrower != width:
            scheme = replace(scheme, x_block=scheme.x_block or (1, width))  # or they would shrink
        scale = rows[..., ::height, :].contiguous().to(self._scale_dtype)
        return scale, cast(_Keywords, replace(scheme, w_block=(height, narrower)).keywords())

    def _layout_of(self, scale: Tensor | None, shape: Sequence[int]) -> Layout:
        """Blocks of repeats divide both the weight and its own blocks, so the shapes tell them."""
        if not (self._may_repeat and self.block) or scale is None or scale.dim() != 2:
            return self._layout
        (n, k), (rows, cols) = shape, (scale.mT if self._layout.transposed else scale).shape
        if not scale.numel() or n % rows or k % cols:
            return self._layout
        part = n // rows, k // cols
        divides = self.block[0] % part[0] == self.block[1] % part[1] == 0
        return replace(self._layout, stored_block=part if divides else None)


def read_weight_formats(
    name_or_path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
) -> dict[str, WeightFormat | None]:
    """Reads a checkpoint's ``quantization_config`` and its files' headers, but no weight.

    The arguments are as for ``from_pretrained``.

    A model on the hub is downloaded first.

    Returns:
        For each stored matrix or stack of them, by its name: its format, or None if it is not FP8.
    """
    require("read_weight_formats", "safetensors")
    source = Source(name_or_path, revision, cache_dir=cache_dir, token=token)
    with open_files(locate(source)) as files:
        format = recognise(files)
        return {
            name: _format_of(entry, format) if isinstance(entry, Fp8Weight) else None
            for name, entry in contents_of(files, format).items()
            if len(stored_of(entry).shape) > 1 and not is_spare(name, format)
        }


def _format_of(weight: Fp8Weight, format: Format) -> WeightFormat | None:
    if isinstance(weight.values.reader, Recovered):  # the file holds the floats that it stands for
        return None
    input_name = _last_part(weight.input_scale)
    unused = {*format.spare_names, "output_scale", input_name}
    if weight.read_input_scale() is None:  # an e5m2 weight takes float inputs, whatever is stored
        input_name = None
    scale_dtype = weight.scale.dtype if weight.scale else torch.float32
    return WeightFormat(
        replace(weight.layout, stored_block=None),
        format.title == own.TITLE,
        torch.float8_e8m0fnu if scale_dtype == torch.uint8 else scale_dtype,
        weight.values.dtype,
        weight_name=weight.values.name.rpartition(".")[2],
        scale_name=_last_part(weight.scale),
        input_scale_name=input_name,
        unused_names=tuple(sorted(filter(None, unused - {input_name}))),
    )


def _grid(scale: Tensor | None, shape: Sequence[int], layout: Layout) -> Tensor:
    if (scale is None) != (layout.form == "none"):
        fail(f"scale must be {'a tensor' if scale is None else 'None'} for this format")
    if scale is None:
        return torch.ones(1, 1, dtype=torch.float32)
    grid, *others = layout.scale_shapes(shape)
    if scale.shape not in (grid, *others) and not scale.numel() == math.prod(grid) == 1:
        fail(
            f"scale must have shape {list(grid)} for a weight of shape {list(shape)}, "
            f"got {list(scale.shape)}"
        )
    scale = layout.decode(scale)
    if not (scale.is_floating_point() and all_finite(scale.float())):
        fail(f"scale must hold finite floats, got {scale.dtype} values that are not")
    return layout.arrange(scale.float().reshape(grid))


def _last_part(tensor: Stored | None) -> str | None:
    return None if tensor is None else tensor.name.rpartition(".")[2]


def _check_matrix(name: str, shape: Sequence[int]) -> None:
    if len(shape) != 2 or 0 in shape:
        fail(f"{name} must be [N, K] with both above 0, got {list(shape)}")
