"""Converts a language model to FP8, and compiles it to an AOTInductor package for generate.cpp."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package
from torch.export import Dim

import mirgemm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class NextToken(nn.Module):
    """From `[1, length]` token ids to the next one's logits. It keeps no KV cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens, use_cache=False, logits_to_keep=1).logits
        return logits[:, -1]


def package(model: Any, path: Path) -> None:
    context = model.config.max_position_embeddings
    example = torch.zeros(1, 8, dtype=torch.int64, device=model.device)
    with torch.no_grad():
        program = torch.export.export(
            NextToken(model), (example,), dynamic_shapes=({1: Dim("length", max=context)},)
        )
    metadata = {"context": str(context), "vocabulary": str(model.config.vocab_size)}
    aoti_compile_and_package(
        program, package_path=str(path), inductor_configs={"aot_inductor.metadata": metadata}
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("package", type=Path, help="the file to write, whose name ends in .pt2")
    add("--model", default=MODEL, help="a folder, or a name on the hub; default: %(default)s")
    add("--recipe", choices=("row", "block", "tensor", "weight_only"), default="row")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if options.package.suffix != ".pt2" or options.package.exists():
        parser.error(f"{options.package} must be a new file, whose name ends in .pt2")

    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    model = mirgemm.from_pretrained(
        options.model, recipe=options.recipe, device=options.device, dtype=dtype
    )
    package(model, options.package)


if __name__ == "__main__":
    main()
