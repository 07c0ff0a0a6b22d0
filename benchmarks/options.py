"""The command line that chooses suites, narrows them, and sets the method."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from benchmarks import grouped, tiled
from benchmarks.draws import Layer
from benchmarks.runner import Method
from benchmarks.suites import SUITES, Suite


def parse(
    argv: Sequence[str] | None, description: str, module: str = "benchmarks"
) -> tuple[list[Suite], Method, Path]:
    """Returns what to run, how, and the folder to write. Bad arguments end the process."""
    parser = _parser(f"python -m {module}", description)
    options = parser.parse_args(argv)
    names = [name for names in options.suites for name in names] or [
        "dense" if torch.cuda.is_available() else "cpu"
    ]
    suites = [_narrow(SUITES[name], options) for name in dict.fromkeys(names)]
    for suite in suites:
        if suite.device == "cuda" and not torch.cuda.is_available():
            parser.error(f"{suite.name} needs a GPU; or pass --device cpu, with a small --shape")
        if not suite.cases() or not (suite.products or suite.others):
            parser.error(f"the options leave nothing of {suite.name}")
        if options.apart and suite.grad_modes:
            parser.error(f"{suite.name} times plain calls, so it cannot be run with --apart")

    method = Method(
        options.rounds,
        options.rotate_mb * 1_000_000,
        options.finalists,
        options.apart,
        options.within,
    )
    return suites, method, options.out


def _parser(prog: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, description=description)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        type=_suite_names,
        metavar="SUITE",
        help=f"or a glob: {', '.join(SUITES)}",
    )
    add("--out", type=Path, default=Path("results"), help="the folder to write (%(default)s)")
    add("--band", nargs="+", help="keep these bands, such as decode, prefill, M=16, fp32 or zipf")
    add("--contender", nargs="+", metavar="GLOB", help="keep these contenders, and the baselines")
    add("--no-peers", action="store_true", help="leave out the peers that are no baselines")
    add("--every", type=_positive, default=1, metavar="N", help="keep every Nth case")
    add("--shape", nargs="+", type=_shape, metavar="NxK", help="instead of the suite's shapes")
    add("--m", nargs="+", type=_positive, help="instead of the suite's row counts")
    add("--experts", nargs="+", type=_positive, help="instead of a grouped suite's counts")
    add("--kernel", metavar="GLOB", help="screen these kernels, as candidates and planner do")
    add("--within", type=float, metavar="RATIO", help="of those, only near the best estimate")
    add(
        "--finalists",
        type=_positive,
        default=Method.finalists,
        help="how many of the screened kernels are then timed in rounds and checked (%(default)s)",
    )
    add("--device", choices=("cuda", "cpu"), help="instead of the suite's device")
    add("--rounds", type=_positive, default=Method.rounds, help="samples a median (%(default)s)")
    add(
        "--rotate-mb",
        type=_positive,
        default=Method.rotation_bytes // 1_000_000,
        help="the total size of a weight's copies (%(default)s)",
    )
    add(
        "--apart",
        action="store_true",
        help="put a tiny elementwise kernel between any two calls; the times include it",
    )
    return parser


def _narrow(suite: Suite, options: argparse.Namespace) -> Suite:
    def is_wanted(name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in options.contender or ["*"])

    routings = grouped.chosen_shapes(
        suite.grouped_shapes, options.experts, options.m, options.shape
    )
    if suite.tiled_shapes:
        chosen = tiled.chosen_shapes(options.m, options.shape)
        suite = replace(suite, tiled_shapes=chosen or suite.tiled_shapes)
    if suite.listed and (options.m or options.shape):
        layers = (
            Layer(m, n, k)
            for layer in suite.listed
            for n, k in options.shape or [(layer.n, layer.k)]
            for m in options.m or [layer.m]
        )
        suite = replace(suite, listed=tuple(dict.fromkeys(layers)))
    rows = options.m if options.m and any(suite.rows) else suite.rows
    others = suite.others + (suite.on_request if options.contender else ())
    others = tuple(other for other in others if not (options.no_peers and other.is_peer))
    return replace(
        suite,
        shapes=tuple(dict.fromkeys(suite.shapes and (options.shape or suite.shapes))),
        rows=tuple(sorted(set(rows))),
        grouped_shapes=routings,
        only_bands=tuple(options.band or ()),
        every=options.every,
        products=tuple(product for product in suite.products if is_wanted(product.name)),
        others=tuple(other for other in others if is_wanted(other.name)),
        device=options.device or suite.device,
        candidates=options.kernel or suite.candidates,
    )


def _suite_names(text: str) -> list[str]:
    names = [name for name in SUITES if fnmatchcase(name, text)]
    if not names:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(SUITES)}, got {text!r}")
    return names


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected a shape such as 4096x14336, got {text!r}")
    return int(match[1]), int(match[2])
