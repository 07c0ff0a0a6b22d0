"""Fine-tunes a language model with LoRA over FP8 weights, then merges, saves and reloads it.

The text is the language reference that ships with Python. Losses are on a part that is held out.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import mirgemm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = Path("build/lora")
HELD_OUT = ("objects", "naming")  # topics
WINDOW = 128  # tokens


def windows(tokenizer: Any, names: Sequence[str]) -> Tensor:
    """The tokens of some topics, as ``[count, WINDOW]``."""
    text = "\n".join(topics[name] for name in names)
    return torch.tensor(tokenizer.encode(text, verbose=False)).unfold(0, WINDOW, WINDOW)


@torch.no_grad()
def report(name: str, model: Any, tokens: Tensor) -> None:
    model.eval()
    losses = [model(batch, labels=batch).loss for batch in tokens.to(model.device).split(1)]
    print(f"{name:<14} loss {torch.stack(losses).mean():.4f}")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a folder, or a name on the hub; default: %(default)s")
    add("--recipe", choices=("row", "block", "tensor", "weight_only"), default="row")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=30, help="default: %(default)s")
    add("--out", type=Path, metavar="FOLDER", help=f"for what it saves; default: {OUT}")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.out and options.out.exists():
        parser.error(f"--out: {options.out} exists")
    options.out = options.out or OUT
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    except (OSError, ValueError) as error:
        sys.exit(f"Could not load {options.model}: {error}")
    held_out = windows(tokenizer, HELD_OUT)[:16]
    training = windows(tokenizer, ("specialnames", "compound", "formatstrings"))

    print(mirgemm.quantize_model(model.to(options.device), options.recipe))
    report("converted", model, held_out)

    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(model, config)
    arguments = TrainingArguments(
        str(options.out / "trainer"),
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=3e-4,
        use_cpu=options.device == "cpu",
        report_to="none",
    )
    examples: Any = [{"input_ids": tokens, "labels": tokens} for tokens in training]
    Trainer(model, arguments, train_dataset=examples).train()
    model.save_pretrained(options.out / "adapter")
    report("with adapters", model, held_out)

    model = model.merge_and_unload()
    report("merged", model, held_out)
    model.save_pretrained(options.out / "merged")
    tokenizer.save_pretrained(options.out / "merged")
    model = mirgemm.from_pretrained(options.out / "merged", dtype=dtype)
    report("reloaded", model.to(options.device), held_out)
    print(f"Saved the adapter and the merged FP8 checkpoint in {options.out}")


if __name__ == "__main__":
    main()
