"""Times mirgemm beside its peers, and writes results.json, results.md and results.png.

Every result that is timed in rounds is checked. The exit status is 1 if one of mirgemm's was wrong
or missing.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import grouped, tiled
from benchmarks.report import describe_setup, report
from benchmarks.results import Result, Screening
from benchmarks.runner import Method, run_suite
from benchmarks.suites import SUITES, Suite


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    names = [name for names in options.suites for name in names] or [
        "dense" if torch.cuda.is_available() else "cpu"
    ]
    suites = [_narrow(SUITES[name], options) for name in dict.fromkeys(names)]
    for suite in suites:
        if suite.device == "cuda" and not torch.cuda.is_available():
            parser.error(f"{suite.name} needs a GPU; or pass --device cpu, with a small --shape")
        if not suite.case_count or not (suite.products or suite.others):
            parser.error(f"--band and --contender leave nothing of {suite.name}")
        if options.apart and suite.grad_modes:
            parser.error(f"{suite.name} times plain calls, so it cannot be run with --apart")

    method = Method(options.rounds, options.rotate_mb * 1_000_000, options.finalists, options.apart)
    setup = describe_setup(method)
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    results: dict[Suite, list[Result]] = {}
    screenings: list[Screening] = []
    try:
        for suite in suites:
            cases = tqdm(run_suite(suite, method), suite.name, suite.case_count, disable=None)
            for timed, screened in cases:
                results.setdefault(suite, []).extend(timed)
                screenings += screened
    finally:
        # What was measured before a device fault or an interrupt is still worth having.
        if results:
            report(results, screenings, setup, options.out)
    return int(any(result.is_failure for own in results.values() for result in own))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        type=_suite_names,
        metavar="SUITE",
        help=f"or a glob: {', '.join(SUITES)}",
    )
    add("--out", type=Path, default=Path("results"), help="the folder to write (%(default)s)")
    add("--band", nargs="+", help="keep these bands: decode, mid, prefill, or such as M=16 or fp32")
    add("--contender", nargs="+", metavar="GLOB", help="keep these contenders, and the baselines")
    add("--shape", nargs="+", type=_shape, metavar="NxK", help="instead of the suite's shapes")
    add("--m", nargs="+", type=_positive, help="instead of the suite's row counts")
    add("--experts", nargs="+", type=_positive, help="instead of a grouped suite's counts")
    add("--kernel", metavar="GLOB", help="what candidates (sm90_*) and sweep (*) force in turn")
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

    def is_in_band(m: int) -> bool:
        return not options.band or suite.band(m) in options.band

    routings = grouped.chosen_shapes(
        suite.grouped_shapes, options.experts, options.m, options.shape
    )
    if suite.tiled_shapes:
        suite = replace(
            suite,
            tiled_shapes=tiled.chosen_shapes(options.m, options.shape) or suite.tiled_shapes,
            tiled_modes=tuple(mode for mode in tiled.MODES if mode in (options.band or [mode])),
        )
    rows = options.m if options.m and any(suite.rows) else suite.rows
    others = suite.others + (suite.on_request if options.contender else ())
    return replace(
        suite,
        shapes=tuple(dict.fromkeys(suite.shapes and (options.shape or suite.shapes))),
        rows=tuple(filter(is_in_band, sorted(set(rows)))),
        grouped_shapes=tuple(shape for shape in routings if is_in_band(shape.mean_rows)),
        products=tuple(product for product in suite.products if is_wanted(product.name)),
        others=tuple(other for other in others if is_wanted(other.name)),
        device=options.device or suite.device,
        candidates=suite.candidates and (options.kernel or suite.candidates),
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


if __name__ == "__main__":
    sys.exit(main())
