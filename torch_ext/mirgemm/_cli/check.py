"""``mirgemm check``: tests and times a device, in a report that can be pasted into a bug."""

import argparse
import itertools
import math
import statistics
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from mirgemm import _machine
from mirgemm._cli import info
from mirgemm._experts_op import fp8_experts
from mirgemm._explain import explain
from mirgemm._fakes.checks import fail
from mirgemm._ops import Block, fp8_mm, quantize
from mirgemm.nn._scheme import Scheme, scheme_of

_Call: TypeAlias = Callable[[], Tensor]

_RECIPES = "row", "block", "weight_only"
# M, N and K. The last are no multiples of any tile.
_SIZES = {
    "cuda": ((1, 4096, 4096), (64, 4096, 4096), (4096, 4096, 4096), (333, 1001, 1160)),
    "cpu": ((1, 1024, 1024), (64, 1024, 1024), (33, 101, 160)),
}
_EXPERTS, _TOP_K, _HIDDEN, _WIDTH = 8, 2, 512, 256
_REPLAYS = 10  # in a sample, so that the wait for its end hardly counts

# Of ‖y − ref‖ / ‖ref‖ against float64. The experts' reference rounds no input to FP8.
_PRODUCT_BOUND = 3.5e-3
_EXPERTS_BOUND = 0.08


class Row(NamedTuple):
    call: str
    error: float
    bound: float
    timing: str = ""

    @property
    def is_right(self) -> bool:
        return self.error <= self.bound  # which a NaN is not

    def __str__(self) -> str:
        verdict = "ok" if self.is_right else "WRONG"
        return f"{self.call:<32}{self.error:>8.1e}  {verdict:<6}{self.timing}".rstrip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1; default: the GPU, or else the CPU")


def run(options: argparse.Namespace) -> bool:
    """Prints each row as it is known. Returns whether all results were right."""
    device = torch.device(options.device) if options.device else _machine.best_device()
    if device.type not in _SIZES:
        fail(f"--device must be a CUDA GPU or the CPU, got {options.device}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        fail(f"--device is {device}, but PyTorch finds {torch.cuda.device_count()} GPUs")
    print(info.report(), end="\n\n")
    print(f"{f'on {device}':<32}{'error':>8}{'':8}{'µs':>9}{'× bf16':>8}  kernel")
    wrong = 0
    with torch.cuda.device(device if device.type == "cuda" else -1), device, torch.no_grad():
        for row in _rows(device):
            print(row, flush=True)
            wrong += not row.is_right
    print(f"\n{wrong} results are WRONG." if wrong else "\nAll results are right.")
    return not wrong


def _rows(device: torch.device) -> Iterator[Row]:
    torch.manual_seed(0)
    for recipe, sizes in itertools.product(_RECIPES, _SIZES[device.type]):
        yield _check_product(recipe, *sizes)
    for recipe, tokens in itertools.product(_RECIPES, (1, 300)):
        yield _check_experts(recipe, tokens)


def _check_product(recipe: str, m: int, n: int, k: int) -> Row:
    scheme = scheme_of(recipe)
    x, floats = torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16()
    w, scale = quantize(floats, scheme.w_block)
    y = scheme.multiply(x, w, None, scale)
    error = _error(y, linear(_as_multiplied(x, scheme), _values(w, scale, scheme.w_block)))

    ours = _seconds([partial(scheme.multiply, x, copy, None, scale) for copy in _copies(w)])
    theirs = _seconds([partial(linear, x, copy) for copy in _copies(floats)])
    kernel = explain(fp8_mm, x, w, None, scale, **scheme.keywords()).kernel
    timing = f"{ours * 1e6:>9.1f}{theirs / ours:>8.2f}  {kernel}"
    return Row(f"{recipe} {m}x{n}x{k}", error, _PRODUCT_BOUND, timing)


def _check_experts(recipe: str, tokens: int) -> Row:
    scheme = scheme_of(recipe)
    block = scheme.w_block
    x = torch.randn(tokens, _HIDDEN).bfloat16()
    weights, ids = torch.randn(tokens, _EXPERTS).softmax(-1).topk(_TOP_K)
    first, second = (
        quantize(torch.randn(_EXPERTS, n, k) / math.sqrt(k), block)
        for n, k in ((2 * _WIDTH, _HIDDEN), (_HIDDEN, _WIDTH))
    )
    y = fp8_experts(
        *(x, ids, weights, first[0], second[0], first[1], second[1]),
        gate_up_block=block,
        down_block=block,
        act_quant=scheme.act_quant,
    )
    gate, up = (x.double() @ _values(*first, block).mT).chunk(2, -1)
    of_each_expert = (silu(gate) * up) @ _values(*second, block).mT
    chosen = of_each_expert[ids, torch.arange(tokens)[:, None]]
    error = _error(y, (chosen * weights[..., None]).sum(1))
    return Row(f"{recipe} experts, T = {tokens}", error, _EXPERTS_BOUND)


def _as_multiplied(x: Tensor, scheme: Scheme) -> Tensor:
    if scheme.act_quant == "none":
        return x.double()
    block = scheme.w_block and (1, scheme.w_block[1])
    return _values(*quantize(x, block), block)


def _values(codes: Tensor, scale: Tensor, block: Block | None) -> Tensor:
    """In float64, and with none of our kernels."""
    if block:
        scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return codes.double() * scale[..., : codes.shape[-2], : codes.shape[-1]]


def _error(y: Tensor, expected: Tensor) -> float:
    return float((y - expected).norm() / expected.norm())


def _copies(weight: Tensor) -> list[Tensor]:
    """Enough that a GPU finds none of them in its cache, as in a model."""
    if not weight.is_cuda:
        return [weight]
    cache_bytes = torch.cuda.get_device_properties(weight.device).L2_cache_size
    return [weight.clone() for _ in range(math.ceil(4 * cache_bytes / weight.nbytes))]


def _seconds(calls: Sequence[_Call]) -> float:
    """Of one call. On a GPU they are replayed as a graph, which leaves out the host's time."""

    def run_all() -> None:
        for call in calls:
            call()

    if not calls[0]().is_cuda:
        return _median_seconds(run_all) / len(calls)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()

    def replay() -> None:
        for _ in range(_REPLAYS):
            graph.replay()
        torch.cuda.synchronize()

    return _median_seconds(replay) / (_REPLAYS * len(calls))


def _median_seconds(work: Callable[[], None]) -> float:
    return statistics.median(timeit.repeat(work, repeat=5, number=1))
