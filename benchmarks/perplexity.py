"""A language model's perplexity with each recipe, beside that recipe simulated in plain PyTorch.

The text is from the language reference that ships with Python. The exit status is 1 if a recipe
and its simulation are further apart than 0.5%.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import mirgemm
from mirgemm.nn._float_layers import bias_of, weight_of
from mirgemm.nn._scheme import Recipe

TOLERANCE = 0.005
TOPICS = ("objects", "naming", "exceptions", "truth", "types")  # mostly prose
ROW = "{:<12} {:>9} {:>10} {:>11}"

# The rows and columns under one scale, for the weight and for activations. None is all of them.
Group = tuple[int | None, int | None]
GROUPS: dict[Recipe, tuple[Group, Group | None]] = {
    "row": ((1, None), (1, None)),
    "block": ((128, 128), (1, 128)),
    "tensor": ((None, None), (None, None)),
    "weight_only": ((1, None), None),
}


def rounded(matrix: Tensor, group: Group) -> Tensor:
    """The float32 values that a matrix has once it is quantized."""
    height, width = matrix.shape
    rows, cols = group[0] or height, group[1] or width
    padded = F.pad(matrix.float(), (0, -width % cols, 0, -height % rows))
    groups = padded.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    scale = (groups.abs().amax((1, 3), keepdim=True) / 448).clamp(min=2.0**-126)
    q = (groups * scale.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn)
    values: Tensor = q.float() * scale
    return values.view_as(padded)[:height, :width]


class Simulated(nn.Module):
    """A linear layer that rounds its operands as a recipe does, and multiplies them in float32."""

    def __init__(self, layer: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        weight_group, self.input_group = GROUPS[recipe]
        self.weight, self.bias = rounded(weight_of(layer), weight_group), bias_of(layer)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        rows = rows.float() if self.input_group is None else rounded(rows, self.input_group)
        y = F.linear(rows, self.weight, None if self.bias is None else self.bias.float())
        return y.view(*x.shape[:-1], -1).to(x.dtype)


@torch.no_grad()
def perplexity(model: Any, tokens: Tensor, window: int) -> float:
    losses = [
        F.cross_entropy(model(part[None]).logits[0, :-1].float(), part[1:], reduction="none")
        for part in tokens.split(window)
    ]
    return math.exp(torch.cat(losses).mean())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="of activations")
    add("--tokens", type=int, default=4096, help="the most to read; default: %(default)s")
    add("--window", type=int, default=1024, help="tokens in one pass; default: %(default)s")
    add("--untie", action="store_true", help="give the output head a weight of its own")
    add("--include", action="append", default=[], metavar="GLOB", help="as for quantize_model")
    options = parser.parse_args(argv)
    if min(options.tokens, options.window) < 2:
        parser.error("--tokens and --window must be at least 2")

    dtype = getattr(torch, options.dtype)
    text = " ".join(" ".join(topics[topic] for topic in TOPICS).split())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer.encode(text, truncation=True, max_length=options.tokens)
    tokens = torch.tensor(ids, device=options.device)

    def float_model() -> nn.Module:
        model: nn.Module = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        if options.untie:
            head = cast(Any, model).get_output_embeddings()
            head.weight = nn.Parameter(head.weight.detach().clone())
        return model.to(options.device)

    print(f"{options.model}, {len(tokens)} tokens, {options.dtype} on {options.device}")
    print(ROW.format("", "mirgemm", "simulated", "difference"))
    print(ROW.format("float", f"{perplexity(float_model(), tokens, options.window):.3f}", "", ""))
    differences = []
    for recipe in get_args(Recipe):
        model, simulation = float_model(), float_model()
        mirgemm.quantize_model(model, recipe, include=options.include)
        for name, module in model.named_modules():
            if isinstance(module, mirgemm.Fp8Linear):
                simulation.set_submodule(name, Simulated(simulation.get_submodule(name), recipe))
        actual, expected = (perplexity(m, tokens, options.window) for m in (model, simulation))
        differences.append(actual / expected - 1)
        columns = f"{actual:.3f}", f"{expected:.3f}", f"{differences[-1]:+.2%}"
        print(ROW.format(recipe, *columns), flush=True)
    return 0 if all(abs(difference) <= TOLERANCE for difference in differences) else 1


if __name__ == "__main__":
    sys.exit(main())
