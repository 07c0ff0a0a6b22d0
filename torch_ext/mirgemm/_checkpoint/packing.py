"""Chooses the published format in which FP8 layers are written, and fills shards with them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mirgemm._checkpoint.errors import listed, warn
from mirgemm._checkpoint.formats import compressed_tensors, fp8, own, without_quantization
from mirgemm._checkpoint.formats.base import Layout, beside_stack, member
from mirgemm._checkpoint.writer import Draft
from mirgemm._ops import Block
from mirgemm.nn._scheme import RECIPE_FORMS, RECIPES

# A shard is all that has to be in the host's memory at one time.
SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Packed:
    """An FP8 `[N, K]` weight to write, whose scale has no dimensions, or two. Or a stack."""

    layer: str
    weight: Tensor
    scale: Tensor | None
    input_scale: Tensor | None
    layout: Layout

    def name_of(self, attribute: str) -> str:
        if self.weight.dim() == 2:
            return member(self.layer, attribute)
        return self.layer if attribute == "weight" else beside_stack(self.layer, attribute)

    def recipe(self) -> str | None:
        """The recipe that makes such a weight, if there is one."""
        if self.weight.dtype != torch.float8_e4m3fn:
            return None
        if self.scale is None or self.scale.dtype == torch.float8_e8m0fnu:
            return None
        key = self.layout.form, self.layout.scheme
        return next((r for r, form in RECIPE_FORMS.items() if key == (form, RECIPES[r])), None)


Item: TypeAlias = Packed | tuple[str, Tensor]


@dataclass(frozen=True)
class Dialect:
    """A published format: the config that other programs read, and the names that they expect."""

    config: dict[str, object] | None
    scale_name: str = fp8.SCALE
    input_scale_name: str = fp8.INPUT_SCALE
    single_scale_shape: tuple[int, ...] = ()

    def write(self, items: Iterable[Item], draft: Draft, *, sharded: bool = True) -> None:
        """Adds at least one shard. A weight and its scales stay together."""
        tensors: dict[str, Tensor] = {}
        layouts: dict[str, Layout] = {}
        size = 0
        for item in items:
            added = self._tensors(item) if isinstance(item, Packed) else dict([item])
            added_size = sum(tensor.nbytes for tensor in added.values())
            if sharded and tensors and size + added_size > SHARD_BYTES:
                draft.add_shard(tensors, own.metadata_for(layouts))
                tensors, layouts, size = {}, {}, 0
            tensors |= added
            size += added_size
            if isinstance(item, Packed):
                layouts[item.layer] = item.layout
        draft.add_shard(tensors, own.metadata_for(layouts))

    def described(self, model_config: dict[str, Any]) -> dict[str, Any]:
        """A model's config with this format in it, in place of any other."""
        plain = without_quantization(model_config)
        return plain if self.config is None else {**plain, "quantization_config": self.config}

    def _tensors(self, packed: Packed) -> dict[str, Tensor]:
        def stored(tensor: Tensor) -> Tensor:
            if tensor.dim() == 0:
                return tensor.reshape(self.single_scale_shape)
            return tensor.T if packed.layout.transposed else tensor

        tensors = {
            "weight": packed.weight,
            self.scale_name: packed.scale,
            self.input_scale_name: packed.input_scale,
        }
        return {packed.name_of(key): stored(t) for key, t in tensors.items() if t is not None}


def dialect_for(
    recipes: Mapping[str, str | None],
    float_layers: Sequence[str],
    *,
    has_conv1d: bool,
    has_tied: bool,
    has_block_experts: bool = False,
) -> Dialect:
    """`recipes` has each FP8 layer's recipe, or None where its scheme is not that of a recipe.

    `has_tied` is for a layer that the config ties, whose weight transformers compares as a float.
    """
    if not recipes:
        return Dialect(None)
    named = {layer: recipe for layer, recipe in recipes.items() if recipe is not None}
    only_blocks = set(recipes.values()) == {"block"}
    config = fp8.config_for(RECIPES["block"].w_block if only_blocks else None, float_layers)
    # In compressed-tensors' format, transformers cannot apply a grid of scales to an expert.
    if has_conv1d or has_tied or named != recipes or (has_block_experts and not only_blocks):
        # transformers has no FP8 layer for these. Told to, it multiplies any scale into its weight.
        return Dialect({**config, "dequantize": True})
    if only_blocks:
        return Dialect(config)
    config = compressed_tensors.config_for(named, float_layers)
    return Dialect(config, compressed_tensors.SCALE, compressed_tensors.INPUT_SCALE, (1,))


def warn_of_partial_blocks(weights: Iterable[tuple[str, Sequence[int], Block | None]]) -> None:
    """Takes each weight's name, shape and block.

    transformers finds the block by dividing shapes, which is right also where there is only one.
    """
    names = [
        name
        for name, shape, block in weights
        if block and any(n > side and n % side for n, side in zip(shape[-2:], block, strict=True))
    ]
    if names:
        warn(
            f"the weights of {listed(names)} end in partial blocks. mirgemm reads them, but "
            "transformers refuses or misreads them when it dequantizes, as it does without an FP8 "
            'GPU. The recipe "row" has no such limit'
        )
