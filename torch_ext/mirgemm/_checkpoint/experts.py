"""Modules of stacked experts, on their way from a checkpoint and to one.

Their stacks are filled one stored tensor at a time, and saved as views of each expert's matrices.

A checkpoint may have a tensor for each matrix: `gate_proj`, `up_proj` and `down_proj`, or the names
that transformers stacks for the model, such as Mixtral's `w1`, `w3` and `w2`. Or it has stacks,
whose scales have E in front and names like `down_proj_scale_inv` or `down_proj_weight_scale`.
Stacks may be transposed where the model holds them so (gpt-oss, Llama 4) or transformers allows it
(Qwen3-VL-MoE).

No weight's scale is rounded. Scales that differ in dtype all become float32, and if a block of a
stored stack lies in both gate and up, both stacks get lower blocks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import nn

from mirgemm._checkpoint.contents import Fp8Weight, stored_of
from mirgemm._checkpoint.formats.base import Layout, member
from mirgemm._checkpoint.packing import Packed
from mirgemm._checkpoint.slots import Slot
from mirgemm._checkpoint.stacks import Piece, Stacked
from mirgemm._checkpoint.swaps import Swap, float_for_fp8, reason_to_leave, release, trying_out
from mirgemm._fakes.checks import FLOAT_TYPES, fail
from mirgemm.nn._experts import Fp8Experts, Storage
from mirgemm.nn._float_experts import sizes_of, stacks_of
from mirgemm.nn._scheme import Recipe
from mirgemm.nn._stack import Stack, cut_at


@dataclass(frozen=True)
class StoredExperts:
    """FP8 pieces, which are taken as they are, or float ones, which are quantized."""

    pieces: Sequence[tuple[str, Piece]]  # each with the name of its stack
    storage: Storage

    def empty(self, old: nn.Module, device: torch.device) -> Fp8Experts:
        return Fp8Experts._like(old, self.storage, device)

    def build(self, old: nn.Module, device: torch.device) -> Fp8Experts:
        module = self.empty(old, device)
        for name, piece in self.pieces:
            if isinstance(piece.entry, Fp8Weight):
                _copy(piece, piece.entry, module._stack(name))
            else:
                _quantize(piece, name, module)
        return module


def claim(
    model: nn.Module,
    stacks: dict[str, Stacked],
    slots: dict[str, Slot],
    obstacles: Mapping[str, str | None],
    recipe: Recipe | None,
) -> tuple[list[Swap], dict[str, str]]:
    """Takes the weights of modules that will be FP8 out of `stacks` and `slots`.

    Returns their swaps, and the reason for each module of experts that will stay float.
    """
    swaps, left = [], {}
    for name, obstacle in obstacles.items():
        own = stacks_of(model.get_submodule(name))
        keys = {stack: member(name, stack) for stack in own if member(name, stack) in stacks}
        pieces = [(stack, piece) for stack, key in keys.items() for piece in stacks[key].pieces]
        entries = [piece.entry for _, piece in pieces]
        fp8 = next((entry for entry in entries if isinstance(entry, Fp8Weight)), None)
        usable = obstacle is None and len(keys) == len(own)
        if usable and (source := _source(model.get_submodule(name), pieces, recipe)):
            swaps.append(Swap(name, source, release(model, name, Fp8Experts, slots)))
            for key in keys.values():
                del stacks[key]
        elif fp8 and name == "" and obstacle:
            raise fp8.values.fault("is FP8, and needs an Fp8Experts or a parent to hold one")
        elif fp8:
            obstacle = obstacle or "its matrices are not all stored in one way"
            left[name] = reason_to_leave(obstacle, fp8, recipe)
        else:
            left[name] = reason_to_leave(obstacle, next(iter(entries), None), recipe)
    return swaps, left


def pack(name: str, module: Fp8Experts, projections: Sequence[str]) -> Iterator[Packed]:
    """Views of each expert's gate, up and down, which are called as in `projections`."""
    scheme, form = module._scheme, module._form()
    layout = Layout(form, scheme, transposed=False)
    for (stack, expert, rows), label in zip(module._matrices(), cycle(projections)):
        tensors = module._stack(stack)
        weight, scale = tensors.read(expert, rows, scheme.w_block, per_tensor=form == "tensor")
        if scale is not None and form == "tensor":
            scale = scale.reshape(())
        input_scale = None if tensors.input_scale is None else tensors.input_scale[expert]
        yield Packed(member(name, f"{expert}.{label}"), weight, scale, input_scale, layout)


def _source(
    module: nn.Module, pieces: Sequence[tuple[str, Piece]], recipe: Recipe | None
) -> StoredExperts | None:
    """What a module's FP8 weights will come from, checked. None if it will stay float."""
    weights = [piece.entry for _, piece in pieces if isinstance(piece.entry, Fp8Weight)]
    floats = [piece.entry for _, piece in pieces if not isinstance(piece.entry, Fp8Weight)]
    odd = next((weight for weight in weights if _way(weight) != _way(weights[0])), None)
    if isinstance(module, Fp8Experts):
        if floats:
            raise float_for_fp8(floats[0])
        if odd:
            raise odd.values.fault(
                f"is not quantized like {weights[0].values.name}, as an Fp8Experts needs"
            )
    if not weights and recipe and all(stored.dtype in FLOAT_TYPES for stored in floats):
        return StoredExperts(pieces, Storage.of(recipe))
    if floats or odd:
        return None

    storage = _storage(weights)
    sizes = sizes_of(module)
    if any(len(sizes.parts_of(name)) > 1 and p.experts == slice(None) for name, p in pieces):
        # There a block can lie in both gate and up, and saving has to part them.
        storage = storage._replace(scheme=cut_at(storage.scheme, sizes.intermediate_dim))
    source = StoredExperts(pieces, storage)
    stack = source.empty(module, torch.device("meta"))._stack("down_proj")._replace(bias=None)
    count, _, k = stack.weight.shape
    with trying_out(weights[0]), torch.device("meta"):
        stack.times(torch.empty(1, k, dtype=torch.float32), torch.empty(count, dtype=torch.int32))
    return source


def _way(weight: Fp8Weight) -> object:
    return weight.layout.form, weight.layout.scheme, weight.values.dtype


def _storage(weights: Sequence[Fp8Weight]) -> Storage:
    """Checks the scales. Where their dtypes differ, float32 holds each of them exactly."""
    dtypes = set()
    for weight in weights:
        weight.read_input_scale()
        if (scale := weight.read_scale()) is not None:
            dtypes.add(scale.dtype)
    first = weights[0]
    scale_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    return Storage(first.layout.scheme, first.layout.form, first.values.dtype, scale_dtype)


def _copy(piece: Piece, weight: Fp8Weight, stack: Stack) -> None:
    piece.copy_into(stack.weight, weight.read_values())
    if (scale := weight.read_scale()) is not None:
        block = weight.layout.scheme.w_block
        stack.write_scale(piece.experts, piece.rows, torch.atleast_2d(scale), block)
    if stack.input_scale is not None and (scale := weight.read_input_scale()) is not None:
        # Gate and up take one input. If their scales differ, the larger one clips neither's range.
        own = stack.input_scale[piece.experts]
        own.copy_(own.maximum(scale.to(own)))


def _quantize(piece: Piece, name: str, module: Fp8Experts) -> None:
    values = stored_of(piece.entry).check_finite(piece.read_float())
    if values.dim() == 2:
        module._quantize(name, piece.experts.start, piece.rows, values)
        return
    for expert, matrix in enumerate(values):
        for rows in sizes_of(module).parts_of(name):
            module._quantize(name, expert, rows, matrix[rows.start : rows.stop])


def check_repeats(name: str, module: Fp8Experts) -> None:
    """A scale that is repeated over several cells is saved once, so they must still agree."""
    stack, block = module._stack(module._WEIGHTS[0]), module._scheme.w_block
    if stack.scale is None or sizes_of(module).layout != "halves":
        return
    repeated = stack.scale.clone(memory_format=torch.contiguous_format)
    for rows in sizes_of(module).parts_of("gate_up_proj"):
        _, scale = stack.read(slice(None), rows, block, per_tensor=module._form() == "tensor")
        stack._replace(scale=repeated).write_scale(slice(None), rows, scale, block)
    if not torch.equal(repeated.view(torch.uint8), stack.scale.contiguous().view(torch.uint8)):
        fail(
            f"{member(name, 'gate_up_proj_scale')} varies within a {module._form()} that has one "
            "scale, which a checkpoint cannot hold: use requantize_ to change weights"
        )
