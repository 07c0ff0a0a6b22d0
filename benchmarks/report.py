"""Writes a run's three files, and prints its summary."""

import json
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

import mirgemm
from benchmarks import tables
from benchmarks.plots import plot
from benchmarks.results import Result, Screening
from benchmarks.runner import Method
from benchmarks.suites import Suite

_FAILURES_PRINTED = 20


def describe_setup(method: Method) -> dict[str, object]:
    return {
        "command": " ".join(["python -m benchmarks", *sys.argv[1:]]),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "mirgemm": mirgemm.__version__,
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        **asdict(method),
    }


def report(
    results: Mapping[Suite, Sequence[Result]],
    screenings: Sequence[Screening],
    setup: Mapping[str, object],
    folder: Path,
) -> None:
    every_result = [result for own in results.values() for result in own]
    record = {
        "setup": setup,
        "results": [asdict(result) for result in every_result],
        "screenings": [asdict(screening) for screening in screenings],
    }
    (folder / "results.json").write_text(json.dumps(record, indent=1))

    summaries = [tables.summary(suite, own) for suite, own in results.items()]
    details = [tables.details(suite, own) for suite, own in results.items()]
    facts = "\n".join(f"- {name}: {value}" for name, value in setup.items())
    page = ["# Benchmarks", facts, "## Geometric means", *summaries, "## Cases", *details]
    (folder / "results.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")
    plot(results, screenings, folder / "results.png")

    failures = [result for result in every_result if result.is_failure]
    for failure in failures[:_FAILURES_PRINTED]:
        print(failure.describe_failure())
    print(f"{len(every_result)} results, {len(failures)} of them failures, are in {folder}")
    print("", *summaries, sep="\n\n")
