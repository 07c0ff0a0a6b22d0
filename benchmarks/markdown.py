"""Tables that read well in a terminal and in Markdown."""

from collections.abc import Iterable, Sequence


def ratio(speed: float | None) -> str:
    return "-" if speed is None else f"{speed:.3f}"


def table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    lines = (
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"
        for row in (header, ["-" * width for width in widths], *body)
    )
    return "\n".join([caption, "", *lines])
