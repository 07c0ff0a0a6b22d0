"""Quantizes a float checkpoint into a new one, without ever holding the model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch
from torch import nn

from mirgemm._checkpoint import experts, hf_names, linear, ties
from mirgemm._checkpoint.contents import stored_of
from mirgemm._checkpoint.errors import fault, listed, require
from mirgemm._checkpoint.files import CONFIG, Files, Stored, open_files
from mirgemm._checkpoint.formats.base import layer_of
from mirgemm._checkpoint.hf_models import skeleton_of
from mirgemm._checkpoint.hub import locate, side_files_in
from mirgemm._checkpoint.packing import Item, Packed, dialect_for, warn_of_partial_blocks
from mirgemm._checkpoint.plan import Plan, plan_for
from mirgemm._checkpoint.swaps import Swap
from mirgemm._checkpoint.wrappers import plain_name
from mirgemm._checkpoint.writer import DRAFT_NAME, draft_for
from mirgemm.nn._float_experts import STACKS, sizes_of, stacks_experts
from mirgemm.nn._float_layers import weight_of
from mirgemm.nn._quantize_model import swap_layer
from mirgemm.nn._report import ConversionReport, report_of
from mirgemm.nn._scheme import Recipe, scheme_of
from mirgemm.nn._survey import idle_globs

_CPU = torch.device("cpu")


def convert(
    source: str, target: Path, recipe: Recipe, skip: Sequence[str] = (), revision: str | None = None
) -> ConversionReport:
    """Layers keep their names, which other engines go by, and each shard gives a shard."""
    require("convert", "transformers", "safetensors", "tqdm")
    from tqdm import tqdm

    _check_vacant(target)
    with open_files(locate(source, revision, side_files=True)) as files:
        # Only the model can tell a linear layer's weight from an embedding, or from a tied one.
        model = skeleton_of(files)
        plan = plan_for(model, files, recipe, skip, lenient=True)
        if idle := idle_globs(skip, plan.left):
            raise RuntimeError(f"mirgemm: {idle[0]!r} in --skip matches no layer")
        if not plan.swaps:
            raise fault(
                files.path, f"has no layer that can be quantized. {report_of({}, plan.left)}"
            )
        jobs = _jobs(model, plan.swaps, recipe)
        dialect = dialect_for(
            dict.fromkeys(jobs, recipe),
            sorted({*plan.left, *_float_layers(files, jobs)}),
            has_conv1d=any(linear.is_conv1d(model.get_submodule(s.name)) for s in plan.swaps),
            has_tied=ties.still_ties(model, (swap.name for swap in plan.swaps)),
        )
        block = scheme_of(recipe).w_block
        warn_of_partial_blocks((s.name, _matrix_shape(model, s.name), block) for s in plan.swaps)
        experts.warn_of_unstacked(
            model, (s.name for s in plan.swaps if stacks_experts(model.get_submodule(s.name)))
        )
        config = files.settings(CONFIG).values
        ties.describe(model, config)
        side_files = side_files_in(files.path.parent)

        def converted(tensors: Iterable[Stored]) -> Iterator[Item]:
            for stored in tensors:
                if stored.name in jobs:
                    yield from (replace(p, layer=plain_name(p.layer)) for p in jobs[stored.name])
                else:
                    yield plain_name(stored.name), stored.read()
                progress.update(stored.nbytes)

        total = sum(stored.nbytes for stored in files.tensors.values())
        with (
            draft_for(target) as draft,
            tqdm(desc="Quantizing", total=total, unit="B", unit_scale=True) as progress,
        ):
            for _, shard in groupby(files.tensors.values(), lambda stored: stored.file):
                dialect.write(converted(shard), draft)
            for name in side_files:
                draft.add_copy(name, files.path.parent / name)
            draft.add_json(CONFIG, dialect.described(config))
            _check_vacant(target, but=draft.folder)
            draft.publish_folder()
    return _report(model, plan, recipe)


def _matrix_shape(model: nn.Module, name: str) -> Sequence[int]:
    layer = model.get_submodule(name)
    return sizes_of(layer)[1:] if stacks_experts(layer) else weight_of(layer).shape


def _jobs(model: nn.Module, swaps: Iterable[Swap], recipe: Recipe) -> dict[str, Iterator[Packed]]:
    """What takes the place of each stored weight. Nothing is read until it is asked for."""
    jobs, projections = {}, hf_names.projections_of(model)
    for swap in swaps:
        if isinstance(swap.source, linear.FloatWeight):
            jobs[swap.source.values.name] = _linear(swap.source, swap.name)
        elif isinstance(swap.source, experts.StoredExperts):
            tensors = [stored_of(piece.entry) for _, piece in swap.source.pieces]
            if all(len(stored.shape) == 2 for stored in tensors):
                for stored in tensors:
                    jobs[stored.name] = _linear(linear.FloatWeight(stored, False, recipe), "")
            else:  # the first to come uses the job up
                job = _stacks(
                    model, swap.name, swap.source, tensors[0].name, projections.get(swap.name)
                )
                jobs |= {stored.name: job for stored in tensors}
    return jobs


def _linear(weight: linear.FloatWeight, name: str) -> Iterator[Packed]:
    layer = weight.quantize(None, _CPU)
    yield linear.pack(layer_of(weight.values.name) or name, layer, transposed=weight.transposed)


def _stacks(
    model: nn.Module,
    name: str,
    source: experts.StoredExperts,
    stored_name: str,
    projections: Sequence[str] | None,
) -> Iterator[Packed]:
    prefix, _, stack = stored_name.rpartition(".")
    module = source.build(model.get_submodule(name), _CPU)
    yield from experts.pack(model, name, module, prefix if stack in STACKS else name, projections)


def _report(model: nn.Module, plan: Plan, recipe: Recipe) -> ConversionReport:
    """Converts the skeleton likewise, which counts bytes without holding any."""
    swapped = {swap.name: swap_layer(model, swap.name, recipe) for swap in plan.swaps}
    return report_of(swapped, plan.left)


def _check_vacant(target: Path, but: Path | None = None) -> None:
    if target.is_dir():
        found = sorted(path for path in target.resolve().iterdir() if path != but)
        taken = bool(found)
        if taken and all(path.match(DRAFT_NAME) for path in found):
            raise FileExistsError(
                f"mirgemm: {target} holds {listed([path.name for path in found])}, from a run that "
                "was killed or is still going: if none is running, delete that and try again"
            )
    else:
        taken = os.path.lexists(target)
    if taken:
        raise FileExistsError(f"mirgemm: {target} exists and is not an empty folder")


def _float_layers(files: Files, quantized: Iterable[str]) -> Iterator[str]:
    """By their stored names, and with those that only other engines use."""
    for name in files.tensors.keys() - quantized:
        if len(files.tensors[name].shape) == 2 and (layer := layer_of(name)):
            yield plain_name(layer)
