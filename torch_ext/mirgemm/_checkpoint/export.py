"""Decides how a model is written, so that transformers, vLLM and SGLang read it as mirgemm does.

Recipes are written in the formats that servers run as FP8. Where transformers would misread that,
the whole model takes the format in which it multiplies any scale into its weight. A layer that
would be misread in that too is stored as floats, from which mirgemm recovers every bit.

The second format is `quant_method: fp8` with no `weight_block_size`. It takes "block" sizes above
128 that are no multiple of 32, and schemes that are no recipe. It takes a mix with "block" if those
layers are experts, have partial blocks or lie in an encoder-decoder, and the other recipes for
GPT-2's Conv1D, Llama 4, BART and their like.

Every config has `dequantize: true`, unless it mixes "block" with other recipes in
compressed-tensors' format. A tower such as `CLIPVisionModel` can also be loaded alone.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from mirgemm._checkpoint import experts, hf, linear
from mirgemm._checkpoint.formats import ADAPTED, compressed_tensors, fp8
from mirgemm._checkpoint.formats.base import layer_of, member
from mirgemm._checkpoint.ignore_list import float_layers_of
from mirgemm._checkpoint.naming import PROJECTIONS
from mirgemm._checkpoint.notes import Outline
from mirgemm._checkpoint.packing import AsFloats, Dialect, Item, Packed
from mirgemm._experts_op import GateLayout
from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm._ops import Block
from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._float_experts import ANY_STACK, sizes_of
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._origins import is_transformers
from mirgemm.nn._peft import without_adapters
from mirgemm.nn._roles import roles_in

# The blocks that a config may name. Servers take the height for the width of activations' groups.
_BLOCKS = ((128, 128), (64, 64), (32, 32))


class Export:
    """The format of one model's checkpoint, and what is stored for each of its parts.

    Args:
        model: It may be on the meta device, as no value is read.
        for_others: False for a file that only mirgemm will read, which needs none of this care.
        stored_names: What the checkpoint that is being converted calls the model's tensors.
        other_floats: That checkpoint's float layers, of which the model may lack some.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        for_others: bool = True,
        stored_names: Mapping[str, str] | None = None,
        other_floats: Iterable[str] = (),
    ) -> None:
        self._model = model
        self._is_published = for_others and is_transformers(model)
        self._labels = hf.names.expert_labels(model)
        self._towers = hf.models.towers_of(model)
        self._twins = dict(hf.models.float_twins(model))
        state = model.state_dict(keep_vars=True)
        self._dtype = _main_dtype(state.values())
        layers = {n: m for n, m in model.named_modules() if isinstance(m, Fp8Module)}
        weights = {name: self._pack(name, layer) for name, layer in layers.items()}

        head = _head_of(model) if self._is_published else None
        heads = [name for name, layer in layers.items() if layer is head]
        self._as_floats = set(self._misread_as_fp8(weights, heads) if self._is_published else ())
        self._names = self._published_names(state, weights, stored_names or {})
        in_groups = self._fits_groups(self._kept(weights))
        if not in_groups:  # only that format can tell a server that its head is FP8
            self._as_floats.update(heads)

        as_fp8 = {layer for name, layer in layers.items() if name not in self._as_floats}
        float_layers = sorted({*float_layers_of(model, as_fp8, self._projections), *other_floats})
        if in_groups:
            self.dialect = self._grouped_dialect(self._kept(weights), float_layers, heads)
        else:
            self.dialect = self._fp8_dialect(self._kept(weights), float_layers)
        if without_adapters(model) is not model:
            # Others would find no weights under the wrapped layers' names, and make random ones.
            refusals = dict.fromkeys(self._towers, ADAPTED)
            self.dialect = replace(self.dialect, config=ADAPTED, sections=refusals)

    def fp8_items(self, name: str, layer: Fp8Module) -> list[Item]:
        """Takes one of the model's FP8 layers, or one like it that has values."""
        if isinstance(layer, Fp8Experts):
            experts.check_repeats(name, layer)
        weights = self._pack(name, layer)
        if name not in self._as_floats:
            return [replace(packed, layer=self._layer_name(packed.layer)) for packed in weights]
        if isinstance(layer, Fp8Experts):
            return [
                AsFloats(
                    self.name_of(member(name, stack)),
                    Outline(self._dtype, sizes_of(layer).shape_of(stack)),
                    [p for p, at in zip(weights, layer._matrices(), strict=True) if at[0] == stack],
                    is_turned=layer._was_transposed,
                )
                for stack in layer._WEIGHTS
            ]
        (packed,) = weights
        shape = tuple((packed.weight.T if packed.layout.transposed else packed.weight).shape)
        return [
            AsFloats(self.name_of(member(name, "weight")), Outline(self._dtype, shape), weights)
        ]

    def float_items(self, name: str, tensor: Tensor) -> Iterator[Item]:
        """Takes any other tensor. Stacked experts are parted where `save_pretrained` parts them."""
        if not (self._is_published and name in self._labels):
            yield self.name_of(name), tensor
            return
        parts = (part for matrix in tensor for part in matrix.chunk(len(self._labels[name])))
        yield from zip(map(self.name_of, self._matrices_in(name, len(tensor))), parts, strict=True)

    def name_of(self, tensor: str) -> str:
        return self._names.get(tensor, tensor)

    def is_parted(self, name: str) -> bool:
        """Whether a module of FP8 experts is stored as an FP8 tensor for each matrix."""
        return name not in self._as_floats

    def _layer_name(self, layer: str) -> str:
        return layer_of(self.name_of(member(layer, "weight"))) or layer

    def _pack(self, name: str, layer: Fp8Module) -> list[Packed]:
        if isinstance(layer, Fp8Experts):
            return list(experts.pack(name, layer, self._projections(name, sizes_of(layer).layout)))
        if not isinstance(layer, Fp8Linear):  # or its scheme would be lost without a word
            raise RuntimeError(f"mirgemm: {name} is a {type(layer).__name__}, which has no format")
        # An Fp8Linear does not know if it was a Conv1D, whose weight transformers wants as [K, N].
        was_conv1d = name in self._twins and linear.is_conv1d(self._twins[name])
        return [linear.pack(name, layer, transposed=was_conv1d)]

    def _projections(self, module: str, layout: GateLayout = "halves") -> list[str]:
        """What transformers calls an expert's matrices here, or else their usual names."""
        stacks = (member(module, stack) for stack in ANY_STACK)
        labels = [label for stack in stacks for label in self._labels.get(stack, ())]
        return labels or list(PROJECTIONS[layout])

    def _matrices_in(self, stack: str, count: int) -> list[str]:
        module, labels = stack.rpartition(".")[0], self._labels[stack]
        return [member(module, f"{e}.{label}.weight") for e in range(count) for label in labels]

    def _kept(self, weights: Mapping[str, list[Packed]]) -> list[Packed]:
        return [each for name in weights if name not in self._as_floats for each in weights[name]]

    def _misread_as_fp8(
        self, weights: Mapping[str, list[Packed]], heads: Collection[str]
    ) -> Iterator[str]:
        if hf.names.splits_weights(self._model):
            yield from weights
            return
        roles = roles_in(self._twins[""]) if "" in self._twins else {}
        has_tied = hf.ties.still_ties(self._model, weights)
        for name, (first, *others) in weights.items():
            if (
                # transformers applies an expert's scales only as it stacks the matrices.
                (others and member(name, "down_proj") not in self._labels)
                # It compares tied weights as floats, and casts only weights that have a scale.
                or (has_tied and hf.ties.still_ties(self._model, [name]))
                or first.scale is None
                or hf.names.is_mistakable(name)
                # Servers build routers and classifiers as float layers, whatever the config says.
                or (self._twins.get(name) in roles and name not in heads)
            ):
                yield name

    def _published_names(
        self,
        state: Mapping[str, Tensor],
        weights: Mapping[str, list[Packed]],
        stored_names: Mapping[str, str],
    ) -> dict[str, str]:
        if not self._is_published:
            return {}
        stacks = [stack for stack in self._labels if stack in state]
        matrices = [name for s in stacks for name in self._matrices_in(s, len(state[s]))]
        scaled = {member(name, "weight") for name in weights if name not in self._as_floats}
        return hf.names.published_names(self._model, state, matrices, scaled, stored_names)

    def _fits_groups(self, weights: Sequence[Packed]) -> bool:
        """Whether to write compressed-tensors' format. Blocks alone have a more usual one."""
        recipes = {packed.recipe() for packed in weights}
        if None in recipes or recipes <= {"block"} or any(p.layout.transposed for p in weights):
            return False
        as_built = self._twins.get("", self._model)
        if hf.names.fails_on_compressed_tensors(as_built, has_blocks="block" in recipes):
            return False
        # There transformers applies a grid of scales neither to an expert nor to a partial block.
        modules = dict(self._model.named_modules())
        return all(
            packed.layer in modules and not any(size % 128 for size in packed.weight.shape)
            for packed in weights
            if packed.recipe() == "block"
        )

    def _grouped_dialect(
        self, weights: Sequence[Packed], float_layers: Sequence[str], heads: Collection[str]
    ) -> Dialect:
        stored = {packed.layer: self._layer_name(packed.layer) for packed in weights}
        recipes = {
            name: recipe
            for packed in weights
            if (recipe := packed.recipe())
            for name in (packed.layer, stored[packed.layer])
        }
        head_names = [name for head in heads for name in (head, stored.get(head, head))]
        # transformers 5.17 gives a weight its scale's dtype, and casts no scale that it renames.
        renamed = [stored[name] for name in self._twins if stored.get(name, name) != name]

        def config_without(prefix: str) -> dict[str, object]:
            """A tower that is loaded alone may lose its prefix, so both names are listed."""
            fp8_layers = recipes | {n.removeprefix(prefix): r for n, r in recipes.items()}
            floats = {*float_layers, *(name.removeprefix(prefix) for name in float_layers)}
            return compressed_tensors.config_for(fp8_layers, sorted(floats), head_names)

        return Dialect(
            compressed_tensors.config_for(recipes, float_layers, head_names),
            compressed_tensors.SCALE,
            compressed_tensors.INPUT_SCALE,
            single_scale_shape=(1,),
            scale_dtypes=dict.fromkeys(renamed, self._dtype) if self._dtype.itemsize < 4 else {},
            sections={key: config_without(f"{name}.") for key, name in self._towers.items()},
        )

    def _fp8_dialect(self, weights: Sequence[Packed], float_layers: Sequence[str]) -> Dialect:
        block = self._common_block(weights)
        config = fp8.config_for(block, float_layers) if weights else None
        sections = dict.fromkeys(self._towers, config)
        return Dialect(config, evens_blocks=self._is_published, block=block, sections=sections)

    def _common_block(self, weights: Sequence[Packed]) -> Block | None:
        """The block for the config to name. Without one, servers refuse the scales."""
        if any(packed.recipe() != "block" for packed in weights):
            return None
        for block in _BLOCKS:
            if not self._is_published or all(p.even_block(block) == block for p in weights):
                return block
        return None


def _head_of(model: nn.Module) -> nn.Module | None:
    with suppress(AttributeError, NotImplementedError):  # as some of transformers' models raise
        return model.get_output_embeddings() if is_transformers(model) else None
    return None


def _main_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """That of the model's largest float parameter, as a few small ones may be kept in float32."""
    floats = [t for t in tensors if isinstance(t, nn.Parameter) and t.dtype in FLOAT_TYPES]
    return max(floats, key=Tensor.numel).dtype if floats else torch.float32
