"""Times vLLM's engine with mirgemm and with its own FP8 path, on the same random checkpoints.

A model's engines start at once, and are then timed in turns. It writes serve.json, serve.md and
each engine's log. The exit status is 1 if two engines disagree, or if a result is missing.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.interrupts import exit_on_sigterm
from benchmarks.serve import report
from benchmarks.serve.cases import CASES, MODELS, OURS, SCALES, THEIRS, Checkpoint
from benchmarks.serve.process import EngineProcess
from benchmarks.serve.weights import write_skeleton


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    results: list[report.Measured] = []
    try:
        for name in dict.fromkeys(options.model):
            _time_model(name, options, results)
    finally:  # what was measured before an interrupt is still worth having
        is_sound = _write(results, options)
    return int(not is_sound)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", choices=MODELS, default=MODELS, help="Llama-3.1-8B, Qwen3-30B-A3B")
    add("--scales", nargs="+", choices=SCALES, default=SCALES)
    add("--layers", type=int, help="instead of 32 for Llama and 20 for Qwen")
    add("--rounds", type=int, default=5, help="samples a median (%(default)s)")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="arguments of vllm.LLM")
    add("--out", type=Path, default=Path("results"), help="the folder to write (%(default)s)")
    options = parser.parse_args(argv)
    if options.rounds < 1 or (options.layers is not None and options.layers < 1):
        parser.error("--layers and --rounds must be at least 1")
    if not isinstance(options.engine, dict):
        parser.error("--engine must be a JSON object")
    if not torch.cuda.is_available() or find_spec("vllm") is None:
        parser.error("it needs a GPU and vLLM")
    return options


def _time_model(name: str, options: argparse.Namespace, results: list[report.Measured]) -> None:
    model = MODELS[name]._replace(layers=options.layers or MODELS[name].layers)
    engines = []
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        for scales in dict.fromkeys(options.scales):
            checkpoint = Checkpoint(name, model, scales)
            write_skeleton(checkpoint, folder := Path(scratch, scales))
            for contender in THEIRS, OURS:
                log = options.out / f"{checkpoint}-{contender}.log"
                engines.append(EngineProcess(checkpoint, folder, contender, options.engine, log))
                stack.callback(engines[-1].stop)
                results.append(engines[-1].measured)
        _time_in_turns(engines, options.rounds)


def _time_in_turns(engines: Sequence[EngineProcess], rounds: int) -> None:
    for engine in engines:
        engine.wait_until_ready()
    for index in range(rounds):
        for case in CASES:
            for engine in engines[:: -1 if index % 2 else 1]:
                engine.time(case)


def _write(results: Sequence[report.Measured], options: argparse.Namespace) -> bool:
    setup = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "vllm": version("vllm"),
        "engine": options.engine,
    }
    record = {"setup": setup, "results": [asdict(result) for result in results]}
    (options.out / "serve.json").write_text(json.dumps(record))
    rows = report.rows_of(results)
    text = f"{setup}\n\n{report.describe(rows)}\n"
    (options.out / "serve.md").write_text(text, "utf-8")
    print(text)
    return not any(row[-1] in report.FAILURES for row in rows)


if __name__ == "__main__":
    exit_on_sigterm()
    sys.exit(main())
