"""Draws the README's plots from the manual's tables, so that they agree."""

import json
import re
from pathlib import Path
from typing import TypeAlias

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

# For each panel, the length of each bar.
Panels: TypeAlias = dict[str, dict[str, float]]

_OURS, _PEER = "#1f6fb2", "#a6a6a6"

# The dense table's rows, and their labels.
_PRODUCTS = {
    "FP8 `x`, row scales": "mirgemm, row scales",
    "`torch._scaled_mm`, row scales": "torch._scaled_mm, row scales",
    "FP8 `x`, block scales": "mirgemm, block scales",
    "cuBLASLt, block scales (without M = 1)": "cuBLASLt, block scales",
    "bf16": "F.linear in bf16",
}
_PEERS = {label for label in _PRODUCTS.values() if not label.startswith("mirgemm")}


def product_speeds() -> Panels:
    """Against the ruler."""
    (_, *bands), *rows = _first_table("performance.md", "Dense layers")
    cells = {name: cells for name, *cells in rows}
    return {
        band: {label: _first_figure(cells[row][column]) for row, label in _PRODUCTS.items()}
        for column, band in enumerate(bands)
    }


def model_speeds() -> Panels:
    """With row scales."""
    _, generate, generate_moe, *compiled = _first_table("performance.md", "Whole models")
    served = _first_table("serving.md", "Speed")[1:-1]
    _, training, experts, adapters, fp8_adapters, _ = _first_table(
        "training.md", "Speed and memory"
    )

    def speed(row: list[str], column: int = 3) -> float:
        return _first_figure(row[column])

    return {
        "Inference, against bf16": {
            "Llama generate(), batch 1": speed(generate),
            "Qwen generate(), batch 1": speed(generate_moe),
            **{f"Llama compiled, M = {row[2]}": speed(row) for row in compiled[:4]},
        },
        "Serving, against vLLM's FP8": {
            f"{model}, {row[0].removeprefix('a token, ')}": speed(row, column)
            for model, column in (("Llama", 2), ("Qwen", 4))
            for row in served
        },
        "Training, against bf16": {
            "Llama layers": speed(training),
            "Qwen experts": speed(experts),
            "Llama adapters": speed(adapters),
            "the same, FP8 gradients": speed(fp8_adapters),
        },
    }


def draw_all(folder: Path) -> None:
    ruler = "Speed on an H100, where cuBLASLt with per-tensor scales is 1"
    _draw(product_speeds(), ruler, (9, 2.4), folder / "speed.svg")
    models = "Speed on an H100 with row scales, for layers of Llama-3.1-8B and Qwen3-30B-A3B"
    _draw(model_speeds(), models, (12, 3.4), folder / "models.svg")


def _first_table(page: str, heading: str) -> list[list[str]]:
    section = (DOCS / page).read_text(encoding="utf-8").partition(f"## {heading}\n")[2]
    header, _, *rows = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in (header, *rows)]


def _first_figure(cell: str) -> float:
    return float(re.findall(r"\d+\.\d+", cell)[0])


def _draw(panels: Panels, caption: str, inches: tuple[float, float], path: Path) -> None:
    figure = Figure(figsize=inches, layout="constrained")
    have_same_labels = len({tuple(bars) for bars in panels.values()}) == 1
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=have_same_labels)
    for axes, (title, bars) in zip(all_axes, panels.items(), strict=True):
        colors = [_PEER if label in _PEERS else _OURS for label in bars]
        drawn = axes.barh(list(bars), list(bars.values()), color=colors)
        axes.bar_label(drawn, fmt="%.2f", label_type="center")
        for text, color in zip(axes.texts, colors, strict=True):
            text.set_color("white" if color == _OURS else "black")
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
        axes.set_title(title)
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
    figure.supxlabel(caption, size="medium")
    # A test reads the description. The rest makes equal figures give equal files.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mirgemm"}):
        figure.savefig(
            path, metadata={"Description": json.dumps(panels), "Creator": None, "Date": None}
        )


if __name__ == "__main__":
    draw_all(DOCS)
