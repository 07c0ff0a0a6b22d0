"""What converting a model returns."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm.nn._module import Fp8Module

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True, kw_only=True, repr=False)
class ConversionReport:
    """Which layers of a model now run in FP8, and why the others do not. It prints as a table.

    A layer is a linear one, or a module of stacked experts.

    The wording of the texts may change between versions.

    Attributes:
        converted: The scales of each converted layer, in words, by the layer's name.
        left: The reason for each layer that was left as it was, by its name.
        bytes_before: What the converted layers' weights took.
        bytes_after: What they take now, with their scales.
    """

    __module__ = "mirgemm"

    converted: Mapping[str, str]
    left: Mapping[str, str]
    bytes_before: int
    bytes_after: int

    def __repr__(self) -> str:
        total = len(self.converted) + len(self.left)
        summary = f"Converted {len(self.converted)} of {total} layers"
        if self.bytes_before != self.bytes_after:
            summary += f", from {_size(self.bytes_before)} to {_size(self.bytes_after)}"
        lines = [summary, *_table(self.converted)]
        if self.left:
            lines += ["Left as they were", *_table(self.left)]
        return "\n".join(lines)


@dataclass(frozen=True)
class Swapped:
    """What the report says of one layer."""

    description: str
    bytes_before: int
    bytes_after: int

    @classmethod
    def of(cls, layer: Fp8Module, dtype_before: torch.dtype) -> "Swapped":
        float_dtype = dtype_before if dtype_before in FLOAT_TYPES else torch.bfloat16
        count = sum(layer.get_parameter(name).numel() for name in layer._WEIGHTS)
        return cls(
            layer._describe(),
            count * float_dtype.itemsize,
            sum(tensor.nbytes for tensor in layer._quantized_tensors().values()),
        )


def report_of(swapped: Mapping[str, Swapped], left: Mapping[str, str]) -> ConversionReport:
    return ConversionReport(
        converted={name: layer.description for name, layer in swapped.items()},
        left=left,
        bytes_before=sum(layer.bytes_before for layer in swapped.values()),
        bytes_after=sum(layer.bytes_after for layer in swapped.values()),
    )


def _size(count: int) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"


def _table(notes: Mapping[str, str]) -> list[str]:
    """Gives one line to the layers that have the same note, and names that differ in an index."""
    groups = defaultdict(list)
    for name, note in notes.items():
        groups[_INDEX.sub("*", name), note].append(name or "(the model)")
    rows = [
        (f"{pattern} ({len(names)})" if len(names) > 1 else names[0], note)
        for (pattern, note), names in groups.items()
    ]
    width = max((len(label) for label, _ in rows), default=0)
    return [f"  {label:<{width}}  {note}" for label, note in rows]
