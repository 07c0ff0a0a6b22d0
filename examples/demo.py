"""Quantizes a layer of a real model, and runs it on its real activations, eager and compiled.

The exit status is 1 if a product is further from float64 than fp8_mm promises.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer

import mirgemm
import real_layer
from mirgemm import _kernels

ERROR_BOUND = 3.5e-3  # for bf16 results
ROW = "{:<20} {:>9} {:>9} {:>12} {:>9} {:>12}  {}"
LEGEND = f"""
error:     against float64 on the values multiplied, the worse of eager and compiled; \
at most {ERROR_BOUND:.1e}
vs float:  against the layer as it was, so mostly the cost of rounding to FP8
µs:        for a whole call; on a GPU, a layer this small mostly measures the launch"""


@dataclass(frozen=True)
class Recipe:
    """One call of fp8_mm, and the float64 result that it should round."""

    name: str
    expected: Tensor
    x: Tensor
    w: Tensor
    x_scale: Tensor | None
    w_scale: Tensor
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.x, self.w, self.x_scale, self.w_scale


def recipes(x: Tensor, w: Tensor) -> list[Recipe]:
    group, block = (1, 128), (128, 128)
    x_rows, x_row_scale = mirgemm.quantize(x)
    w_rows, w_row_scale = mirgemm.quantize(w)
    x_groups, x_group_scale = mirgemm.quantize(x, group)
    w_blocks, w_block_scale = mirgemm.quantize(w, block)

    exact_w_rows = exact(w_rows, w_row_scale)
    by_rows = exact(x_rows, x_row_scale) @ exact_w_rows.T
    by_blocks = exact(x_groups, x_group_scale, group) @ exact(w_blocks, w_block_scale, block).T
    blocks = {"x_block": group, "w_block": block}
    per_token, per_group = {"act_quant": "token"}, {"act_quant": "group", "w_block": block}
    return [
        Recipe("FP8 x, row scales", by_rows, x_rows, w_rows, x_row_scale, w_row_scale),
        Recipe(
            "FP8 x, block scales",
            by_blocks,
            x_groups,
            w_blocks,
            x_group_scale,
            w_block_scale,
            blocks,
        ),
        Recipe('act_quant="token"', by_rows, x, w_rows, None, w_row_scale, per_token),
        Recipe('act_quant="group"', by_blocks, x, w_blocks, None, w_block_scale, per_group),
        Recipe("weight-only", x.double() @ exact_w_rows.T, x, w_rows, None, w_row_scale),
    ]


def exact(q: Tensor, scale: Tensor, block: tuple[int, int] | None = None) -> Tensor:
    return mirgemm.dequantize(q, scale, block, dtype=torch.float32).double()


def relative_error(y: Tensor, expected: Tensor) -> float:
    return float((y.double() - expected).norm() / expected.norm())


def microseconds(call: Callable[[], Tensor]) -> float:
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.1).median * 1e6


def compare(layer: real_layer.Layer) -> list[str]:
    """Prints the float layer's row and each recipe's. Returns the recipes beyond the bound."""
    x, w = layer.activations, layer.weight
    original = x.double() @ w.double().T

    def show(
        name: str, call: Callable[[], Tensor], expected: Tensor, size: int, kernel: str
    ) -> bool:
        torch.compiler.reset()  # or the rows would count as recompilations of one function
        compiled = torch.compile(lambda: call(), fullgraph=True)
        errors = [relative_error(each(), expected) for each in (call, compiled)]
        columns = (
            f"{max(errors):.1e}",
            f"{relative_error(call(), original):.1e}",
            f"{size:,}",
            *(f"{microseconds(each):.0f}" for each in (call, compiled)),
        )
        print(ROW.format(name, *columns, kernel), flush=True)
        return all(error <= ERROR_BOUND for error in errors)

    print(ROW.format("", "error", "vs float", "weight bytes", "eager µs", "compiled µs", "kernel"))
    show("bf16", partial(F.linear, x, w), original, w.nbytes, "F.linear")
    if x.is_cpu:  # many processors have no bf16 arithmetic, which would flatter the rows below
        show("float32", partial(F.linear, x.float(), w.float()), original, 2 * w.nbytes, "F.linear")
    failures = []
    for recipe in recipes(x, w):
        call = partial(torch.ops.mirgemm.fp8_mm, *recipe.tensors, **recipe.keywords)
        kernel = _kernels.plan(*recipe.tensors, **recipe.keywords).kernel
        size = recipe.w.nbytes + recipe.w_scale.nbytes
        if not show(recipe.name, call, recipe.expected, size, str(kernel)):
            failures.append(recipe.name)
    return failures


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the layer to a file")
    parser.add_argument("--load", type=Path, metavar="FILE", help="use a saved layer, not the hub")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=default_device)
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")

    layer = real_layer.load(options.load) if options.load else real_layer.fetch()
    if options.save:
        layer.save(options.save)
    n, k = layer.weight.shape
    device_name = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    print(f"{layer.source}\n{len(layer.activations)} tokens, a {n}×{k} weight, on {device_name}\n")
    failures = compare(layer.to(options.device))
    print(LEGEND)
    if failures:
        sys.exit(f"beyond the error bound: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
