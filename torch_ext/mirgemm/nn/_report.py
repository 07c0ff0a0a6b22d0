"""What converting a model returns."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True, kw_only=True, repr=False)
class ConversionReport:
    """Which linear layers of a model became FP8, and why the others did not. It prints as a table.

    Attributes:
        converted: The scales of each converted layer, in words, by the layer's name.
        left: The reason for each layer that was left as it was, by its name.
        bytes_before: What the converted layers' weights took as floats.
        bytes_after: What they take now, with their scales.
    """

    __module__ = "mirgemm"

    converted: Mapping[str, str]
    left: Mapping[str, str]
    bytes_before: int
    bytes_after: int

    def __repr__(self) -> str:
        total = len(self.converted) + len(self.left)
        summary = f"Converted {len(self.converted)} of {total} linear layers"
        if self.converted:
            summary += f", from {_size(self.bytes_before)} to {_size(self.bytes_after)}"
        lines = [summary, *_table(self.converted)]
        if self.left:
            lines += ["Left as they were", *_table(self.left)]
        return "\n".join(lines)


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
