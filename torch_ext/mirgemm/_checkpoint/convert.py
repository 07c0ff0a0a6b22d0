"""Quantizes a float checkpoint into a new one, without ever holding the model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import nn

from mirgemm._checkpoint import diffusers_models, experts, hf, linear
from mirgemm._checkpoint.contents import stored_of
from mirgemm._checkpoint.errors import fault, require
from mirgemm._checkpoint.export import Export
from mirgemm._checkpoint.files import CONFIG, Files, Stored, open_files
from mirgemm._checkpoint.formats.base import layer_of, member
from mirgemm._checkpoint.hub import Source, locate, side_files_in
from mirgemm._checkpoint.packing import Item
from mirgemm._checkpoint.plan import Plan, plan_for
from mirgemm._checkpoint.skeleton import skeleton_of
from mirgemm._checkpoint.swaps import Swap
from mirgemm._checkpoint.wrappers import plain_name
from mirgemm._checkpoint.writer import draft_for, is_temporary
from mirgemm.nn._float_experts import stacks_experts
from mirgemm.nn._report import ConversionReport, report_of
from mirgemm.nn._scheme import Recipe
from mirgemm.nn._survey import idle_globs
from mirgemm.nn._swapping import swap_layer

_CPU = torch.device("cpu")


def convert(
    source: Source,
    target: Path,
    recipe: Recipe,
    skip: Sequence[str] = (),
    include: Sequence[str] = (),
) -> ConversionReport:
    """Layers keep their names, which other engines go by, and each shard gives a shard.

    Stacked experts are taken a module at a time. The other files at the top of the folder are
    copied, but for hidden ones and weights in other formats, and so is a local folder's adapter. An
    interrupted run is cleaned up as a save is.
    """
    require("convert", "transformers", "safetensors", "tqdm")
    from tqdm import tqdm

    _check_vacant(target)
    with open_files(locate(source, side_files=True), source.variant) as files:
        # Only the model can tell a linear layer's weight from an embedding, or from a tied one.
        model = skeleton_of(files)
        plan = plan_for(model, files, recipe, skip, include, lenient=True)
        for option, globs in ("--skip", skip), ("--include", include):
            if idle := idle_globs(globs, plan.layers()):
                raise RuntimeError(f"mirgemm: {idle[0]!r} in {option} matches no layer")
        if not plan.swaps:
            raise fault(
                files.path, f"has no layer that can be quantized. {report_of({}, plan.left)}"
            )
        # The skeleton is converted likewise, which tells formats and sizes without any values.
        floats = {swap.name: model.get_submodule(swap.name) for swap in plan.swaps}
        swapped = {name: swap_layer(model, name, recipe) for name in floats}
        names = _stored_names(plan)
        quantized = {stored.name for swap in plan.swaps for stored in _tensors_of(swap)}
        export = Export(model, stored_names=names, other_floats=_float_layers(files, quantized))
        jobs: dict[str, Iterator[Item]] = {}
        for swap in plan.swaps:
            jobs |= _jobs(swap, floats[swap.name], export, recipe)
        renamed = {stored: export.name_of(name) for name, stored in names.items()}
        config = files.settings(CONFIG).values
        hf.ties.describe(model, config)
        side_files = side_files_in(files.folder)
        if source.is_local():
            side_files += hf.adapters.files_in(files.folder)

        def converted(tensors: Iterable[Stored]) -> Iterator[Item]:
            for stored in tensors:
                if stored.name in jobs:
                    yield from jobs[stored.name]
                else:
                    name = plain_name(stored.name)
                    yield renamed.get(name, name), stored.read()
                progress.update(stored.nbytes)

        total = sum(stored.nbytes for stored in files.tensors.values())
        with (
            draft_for(target) as draft,
            tqdm(desc="Quantizing", total=total, unit="B", unit_scale=True) as progress,
        ):
            for _, shard in groupby(files.tensors.values(), lambda stored: stored.file):
                export.dialect.write(converted(shard), draft)
            for name in side_files:
                draft.add_copy(name, files.folder / name)
            draft.add_json(CONFIG, export.dialect.described(config))
            draft.publish_folder(diffusers_models.stem_of(model), lambda: _check_vacant(target))
    return report_of(swapped, plan.left)


def _tensors_of(swap: Swap) -> list[Stored]:
    if isinstance(swap.source, linear.FloatWeight):
        return [swap.source.values]
    assert isinstance(swap.source, experts.StoredExperts)
    return [stored_of(piece.entry) for _, piece in swap.source.pieces]


def _stored_names(plan: Plan) -> dict[str, str]:
    """What the source calls each of the model's tensors, but for stacks of experts."""
    names = {
        fill.slot.names[0]: fill.source.name
        for fill in plan.fills
        if isinstance(fill.source, Stored) and len(fill.slot.names) == 1
    }
    for swap in plan.swaps:
        if isinstance(swap.source, linear.FloatWeight):
            names[member(swap.name, "weight")] = swap.source.values.name
    return {name: plain_name(stored) for name, stored in names.items()}


def _jobs(swap: Swap, old: nn.Module, export: Export, recipe: Recipe) -> dict[str, Iterator[Item]]:
    """What takes the place of each of a layer's stored weights. Nothing is read until asked for."""

    def matrix(stored: Stored) -> Iterator[Item]:
        layer = linear.FloatWeight(stored, False, recipe).quantize(None, _CPU)
        yield linear.pack(plain_name(stored.name).removesuffix(".weight"), layer, transposed=False)

    def whole() -> Iterator[Item]:
        yield from export.fp8_items(swap.name, swap.source.build(old, _CPU))

    tensors = _tensors_of(swap)
    if stacks_experts(old) and len(tensors[0].shape) == 2 and export.is_parted(swap.name):
        return {stored.name: matrix(stored) for stored in tensors}
    job = whole()  # the first of its tensors to come uses it up
    return {stored.name: job for stored in tensors}


def _check_vacant(target: Path) -> None:
    if os.path.lexists(target) and not (
        target.is_dir() and all(map(is_temporary, target.iterdir()))
    ):
        raise FileExistsError(f"mirgemm: {target} exists and is not an empty folder")


def _float_layers(files: Files, quantized: Iterable[str]) -> Iterator[str]:
    """By their stored names, and with those that only other engines use."""
    for name in files.tensors.keys() - quantized:
        if len(files.tensors[name].shape) == 2 and (layer := layer_of(name)):
            yield plain_name(layer)
