"""Multiplies two 512×512 float32 matrices with tiled_mm and with torch.mm.

Prints tiled_mm's plan, and for both the time and the error against float64.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import mirgemm

Product: TypeAlias = Callable[[Tensor, Tensor], Tensor]

SIZE = 512
DRAWS = 100
PRODUCTS: dict[str, Product] = {
    "tiled_mm": mirgemm.tiled_mm,
    "torch.mm": lambda a, b: torch.mm(a, b.mT),
}
ROW = "{:<10} {:>9} {:>15}"


def draw(device: str) -> tuple[Tensor, Tensor]:
    return torch.randn(SIZE, SIZE, device=device), torch.randn(SIZE, SIZE, device=device)


def mean_largest_errors(device: str, draws: int) -> dict[str, float]:
    errors: dict[str, list[float]] = {name: [] for name in PRODUCTS}
    for _ in range(draws):
        a, b = draw(device)
        exact = a.double() @ b.double().mT
        for name, product in PRODUCTS.items():
            errors[name].append((product(a, b) - exact).abs().max().item())
    return {name: statistics.mean(own) for name, own in errors.items()}


def microseconds(call: Callable[[], object], device: str) -> float:
    calls = 1
    if device == "cuda":
        # Launching a product this small takes longer than running it, so a graph launches many.
        calls, graph = 100, torch.cuda.CUDAGraph()
        call()  # cuBLAS cannot start up during a capture
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()
        call = graph.replay
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.2).median * 1e6 / calls


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=default_device)
    device = parser.parse_args(argv).device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")  # no TF32 for torch.mm
    a, b = draw(device)
    plan = mirgemm.explain(mirgemm.tiled_mm, a, b)
    print(plan, end="\n\n")
    if device == "cpu":
        print(mirgemm.explain(mirgemm.tiled_mm, a, b, target="h100"), end="\n\n")

    errors = mean_largest_errors(device, DRAWS)
    print(ROW.format("", "µs", "largest error"))
    for name, product in PRODUCTS.items():
        time = microseconds(partial(product, a, b), device)
        print(ROW.format(name, f"{time:.1f}", f"{errors[name]:.2e}"))
    print(f"\nErrors are absolute, against float64, and averaged over {DRAWS} draws of N(0, 1).")


if __name__ == "__main__":
    main()
