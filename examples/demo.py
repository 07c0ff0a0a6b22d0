"""Converts a language model to FP8 and saves it. The float model, the converted one and
transformers' own reading of the checkpoint each generate text."""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import mirgemm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why does the tide come in twice a day?"
OUT = Path("build/demo")
ROW = "{:<14} {:>14} {:>10}"


@dataclass(frozen=True)
class Run:
    """What one model made of the prompt."""

    name: str
    weight_bytes: int
    tokens: Tensor  # [1, prompt and answer]
    tokens_per_second: float


def encode(tokenizer: Any, prompt: str) -> Tensor:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    special = not tokenizer.chat_template  # a template has put them in already
    return torch.tensor([tokenizer.encode(prompt, add_special_tokens=special)])


def run(name: str, model: Any, prompt: Tensor, count: int) -> Run:
    def generate(count: int) -> Tensor:
        mask = torch.ones_like(prompt)
        tokens: Tensor = model.generate(
            prompt, attention_mask=mask, max_new_tokens=count, do_sample=False
        )
        return tokens.cpu()  # which waits for the GPU

    generate(2)  # first calls load kernels and choose plans
    start = time.perf_counter()
    tokens = generate(count)
    speed = (tokens.shape[1] - prompt.shape[1]) / (time.perf_counter() - start)
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return Run(name, weight_bytes, tokens, speed)


@torch.no_grad()
def predictions(model: Any, tokens: Tensor, first: int) -> Tensor:
    """The log-probabilities that a model gives to each token from `first` on."""
    logits: Tensor = model(tokens.to(model.device)).logits[0, first - 1 : -1]
    return logits.float().log_softmax(-1)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a folder, or a name on the hub; default: %(default)s")
    add("--recipe", choices=("row", "block", "tensor", "weight_only"), default="row")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--prompt", default=PROMPT)
    add("--tokens", type=int, default=64, help="the most to generate; default: %(default)s")
    add("--save", type=Path, metavar="FOLDER", help="copy the float model there, for use offline")
    add("--out", type=Path, metavar="FOLDER", help=f"for the FP8 checkpoint; default: {OUT}")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")
    if options.tokens < 1 or not options.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")
    for option, folder in ("--save", options.save), ("--out", options.out):
        if folder and folder.exists():
            parser.error(f"{option}: {folder} exists")
    options.out = options.out or OUT
    if options.save and options.save.resolve() == options.out.resolve():
        parser.error("--save and --out must be two folders")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model: Any = AutoModelForCausalLM.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        sys.exit(f"Could not load {options.model}: {reason}\nOffline, pass --model FOLDER.")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)

    # Many processors have no bf16 arithmetic, which would flatter FP8.
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    model.to(options.device, dtype)
    where = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    print(f"{options.model} on {where}\n")
    prompt = encode(tokenizer, options.prompt).to(options.device)
    first = prompt.shape[1]

    before = run(str(dtype).removeprefix("torch."), model, prompt, options.tokens)
    expected = predictions(model, before.tokens, first)
    report = mirgemm.quantize_model(model, options.recipe)
    after = run(options.recipe, model, prompt, options.tokens)
    actual = predictions(model, before.tokens, first)

    def answer(each: Run) -> str:
        return (
            f"\n{each.name}: {tokenizer.decode(each.tokens[0, first:], skip_special_tokens=True)}"
        )

    print(f"{report}\n\nPrompt: {options.prompt}", answer(before), answer(after), sep="\n")
    print("\n" + ROW.format("", "weight bytes", "tokens/s"))
    for each in before, after:
        print(ROW.format(each.name, f"{each.weight_bytes:,}", f"{each.tokens_per_second:.1f}"))

    # Both read the float model's text, since two texts part for good at their first difference.
    same = int((actual.argmax(-1) == expected.argmax(-1)).sum())
    divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
    print(
        f"\nAgreement: the same next token at {same} of {len(expected)} places in the float "
        f"model's answer, and a mean KL divergence of {divergence:.4f}"
    )

    model.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
    print(f"\nSaved the FP8 checkpoint to {options.out}")
    del model
    try:
        plain = AutoModelForCausalLM.from_pretrained(options.out, device_map=options.device)
    except (ImportError, ValueError) as error:
        if all(map(find_spec, ("accelerate", "compressed_tensors"))):
            raise
        print(f"transformers needs accelerate and compressed-tensors to read it: {error}")
    else:
        print(answer(run("transformers alone", plain, prompt, options.tokens)))


if __name__ == "__main__":
    main()
