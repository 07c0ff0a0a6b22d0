"""Trains a small language model from scratch, in bf16 and with each FP8 recipe, and compares them.

The text is the source of Python's standard library, and a token is a byte. Losses are on files that
are held out. Runs of one seed start from the same weights, and see the same batches.
"""

import argparse
import importlib.util
import math
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mirgemm

RECIPES = ("row", "block", "tensor")
VOCABULARY = 256
HEAD_WIDTH = 64
HELD_OUT_EVERY = 20  # files
HELD_OUT_BATCHES = 16
EVALUATIONS = 10

Curve = dict[int, float]  # the held-out loss, by step


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x.add(self.out(attended.transpose(1, 2).flatten(2)))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x.add(self.down(F.silu(gate) * up))


class Model(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.RMSNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each token of a window from those before it."""
        tokens = windows.long()
        with torch.autocast(tokens.device.type, torch.bfloat16):
            x = self.blocks(self.embedding(tokens[:, :-1]) + self.positions)
            logits = self.lm_head(self.norm(x))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def read_text(context: int, device: str) -> tuple[Tensor, Tensor]:
    """The windows to train on, and those that are held out."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in root.iterdir() if path.name not in ("site-packages", "test")]
    files = sorted([*root.glob("*.py"), *(f for path in packages for f in path.rglob("*.py"))])
    texts = bytearray(), bytearray()
    for number, file in enumerate(files):
        texts[number % HELD_OUT_EVERY == 0].extend(file.read_bytes())
    training, held_out = (
        torch.frombuffer(text, dtype=torch.uint8).to(device).unfold(0, context + 1, context)
        for text in texts
    )
    return training, held_out


def batches(windows: Tensor, count: int, size: int, seed: int) -> Tensor:
    """No window comes twice before all have come once."""
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
    return windows[order[torch.arange(count * size) % len(order)].view(count, size)]


def train(
    recipe: Any, seed: int, text: tuple[Tensor, Tensor], options: argparse.Namespace
) -> Curve:
    torch.manual_seed(seed)
    model = Model(options.width, options.layers, options.context).to(options.device)
    if recipe != "bf16":
        mirgemm.enable_fp8_training(model, recipe)
    if options.compile:
        torch.compiler.reset()
        model.compile(fullgraph=True)

    steps = options.steps
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(  # a warm-up, and a cosine
        optimizer, lambda i: min(10 * (i + 1) / steps, 0.55 + 0.45 * math.cos(math.pi * i / steps))
    )
    held_out, curve = batches(text[1], HELD_OUT_BATCHES, options.batch, seed=0), {}
    for step, batch in enumerate(batches(text[0], steps, options.batch, seed), start=1):
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == steps or step % math.ceil(steps / EVALUATIONS) == 0:
            with torch.no_grad():
                curve[step] = torch.stack([model(each) for each in held_out]).mean().item()
    return curve


def plot(curves: dict[str, Curve], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="held-out loss")
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), "--" if "bf16" in name else "-", label=name)
    axes.legend()
    figure.savefig(file)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    counts = {"width": 512, "layers": 8, "context": 256, "batch": 32, "steps": 1000}
    for name, default in counts.items():
        add(f"--{name}", type=int, default=default, help="default: %(default)s")
    add("--seeds", type=int, default=2, help="runs in bf16, for their spread; default: %(default)s")
    add("--lr", type=float, default=1e-3, help="the peak learning rate; default: %(default)s")
    add("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--compile", action="store_true")
    add("--plot", type=Path, metavar="FILE", help="draw the losses there; needs matplotlib")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")
    for name in *counts, "seeds", "lr":
        if not getattr(options, name) > 0:
            parser.error(f"--{name} must be above 0")
    if options.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    if options.plot and not (
        importlib.util.find_spec("matplotlib") and options.plot.parent.is_dir()
    ):
        parser.error("--plot needs matplotlib, and a folder that exists")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    text = read_text(options.context, options.device)
    with torch.device("meta"):
        model = Model(options.width, options.layers, options.context)
    print(mirgemm.enable_fp8_training(model))
    size, tokens = sum(p.numel() for p in model.parameters()), len(text[0]) * options.context
    print(f"{size / 1e6:.1f} M parameters, and {tokens / 1e6:.1f} M tokens to draw from")

    runs = [("bf16", seed) for seed in range(options.seeds)] + [(r, 0) for r in options.recipes]
    curves: dict[str, Curve] = {}
    for recipe, seed in runs:
        name = f"{recipe}, seed {seed}"
        curves[name] = train(recipe, seed, text, options)
        loss, baseline = curves[name][options.steps], curves["bf16, seed 0"][options.steps]
        print(f"{name:<16} loss {loss:.4f}  {loss / baseline - 1:+.2%}", flush=True)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
