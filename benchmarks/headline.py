"""Draws the README's plot from the dense table in docs/performance.md, so that the two agree."""

import json
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

_OURS, _PEER = "#1f6fb2", "#a6a6a6"

# The table's rows, and how each is drawn.
_BARS = {
    "FP8 `x`, row scales": ("mirgemm, row scales", _OURS),
    "`torch._scaled_mm`, row scales": ("torch._scaled_mm, row scales", _PEER),
    "FP8 `x`, block scales": ("mirgemm, block scales", _OURS),
    "cuBLASLt, block scales (without M = 1)": ("cuBLASLt, block scales", _PEER),
    "bf16": ("F.linear in bf16", _PEER),
}


def read_speeds(page: str) -> dict[str, list[float]]:
    """For each band, the speed of each bar against the ruler."""
    first_table = page.partition("## Dense layers\n")[2].partition("|\n\n")[0] + "|"
    rows = (line.split("|")[1:-1] for line in re.findall(r"^\|.*", first_table, re.MULTILINE))
    table = {name.strip(): cells for name, *cells in rows}
    return {
        band.strip(): [float(table[row][column].split()[0]) for row in _BARS]
        for column, band in enumerate(table[""])
    }


def draw(speeds: dict[str, list[float]], path: Path) -> None:
    labels, colors = zip(*_BARS.values(), strict=True)
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    panels = figure.subplots(1, len(speeds), sharex=True, sharey=True)
    for axes, (band, values) in zip(panels, speeds.items(), strict=True):
        bars = axes.barh(labels, values, color=colors)
        axes.bar_label(bars, fmt="%.2f", label_type="center")
        for text, color in zip(axes.texts, colors, strict=True):
            text.set_color("white" if color == _OURS else "black")
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(title=band, xticks=[0, 0.5, 1])
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.supxlabel("Speed on an H100, where cuBLASLt with per-tensor scales is 1", size="medium")
    # A test reads the description. The rest makes equal figures give equal files.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mirgemm"}):
        figure.savefig(
            path, metadata={"Description": json.dumps(speeds), "Creator": None, "Date": None}
        )


if __name__ == "__main__":
    draw(read_speeds((DOCS / "performance.md").read_text(encoding="utf-8")), DOCS / "speed.svg")
