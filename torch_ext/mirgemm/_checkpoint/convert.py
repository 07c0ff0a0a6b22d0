"""Quantizes a float checkpoint into a new one, without ever holding the model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import torch

from mirgemm._checkpoint import linear
from mirgemm._checkpoint.errors import fault, require
from mirgemm._checkpoint.files import CONFIG, Files, Stored, open_files
from mirgemm._checkpoint.formats.base import layer_of
from mirgemm._checkpoint.hf_models import skeleton_of
from mirgemm._checkpoint.hub import locate, side_files_in
from mirgemm._checkpoint.packing import Item, dialect_for, stacked_modules
from mirgemm._checkpoint.plan import plan_for, report_of
from mirgemm._checkpoint.writer import draft_for
from mirgemm.nn._report import ConversionReport
from mirgemm.nn._scheme import Recipe


def convert(
    source: str, target: Path, recipe: Recipe, skip: Sequence[str] = (), revision: str | None = None
) -> ConversionReport:
    """Tensors keep their names, which other engines go by, and each shard gives a shard."""
    require("convert", "transformers", "safetensors", "tqdm")
    from tqdm import tqdm

    _check_vacant(target)
    with open_files(locate(source, revision, side_files=True)) as files:
        # Only the model can tell a linear layer's weight from an embedding, or from a tied one.
        model = skeleton_of(files)
        plan = plan_for(model, files, recipe, skip)
        if idle := plan.idle(skip):
            raise RuntimeError(f"mirgemm: {idle[0]!r} in --skip matches no linear layer")
        if not plan.swaps:
            raise fault(files.path, f"has no layer that can be quantized. {report_of({}, plan)}")
        weights = {
            swap.source.values.name: (swap.name, swap.source)
            for swap in plan.swaps
            if isinstance(swap.source, linear.FloatWeight)
        }
        dialect = dialect_for(
            dict.fromkeys(weights, recipe),
            sorted({*plan.left, *stacked_modules(model), *_float_layers(files, weights)}),
            has_conv1d=any(weight.transposed for _, weight in weights.values()),
        )
        side_files = side_files_in(files.path.parent)
        swapped: dict[str, linear.Swapped] = {}

        def converted(tensors: Iterable[Stored]) -> Iterator[Item]:
            for stored in tensors:
                if stored.name in weights:
                    name, weight = weights[stored.name]
                    layer = weight.quantize(None, torch.device("cpu"))
                    swapped[name] = linear.Swapped.of(layer, stored.dtype)
                    stored_layer = layer_of(stored.name) or name
                    yield linear.pack(stored_layer, layer, transposed=weight.transposed)
                else:
                    yield stored.name, stored.read()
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
            draft.add_json(CONFIG, dialect.described(files.settings(CONFIG).values))
            _check_vacant(target, but=draft.folder)
            draft.publish_folder()
    return report_of({swap.name: swapped[swap.name] for swap in plan.swaps}, plan)


def _check_vacant(target: Path, but: Path | None = None) -> None:
    if target.is_dir():
        taken = any(path != but for path in target.resolve().iterdir())
    else:
        taken = os.path.lexists(target)
    if taken:
        raise FileExistsError(f"mirgemm: {target} exists and is not an empty folder")


def _float_layers(files: Files, quantized: Iterable[str]) -> Iterator[str]:
    """By their stored names, and with those that only other engines use."""
    for name in files.tensors.keys() - quantized:
        if len(files.tensors[name].shape) == 2 and (layer := layer_of(name)):
            yield layer
