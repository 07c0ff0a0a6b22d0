"""Times two builds of mirgemm on the same cases, and says band by band which is faster.

A process can load only one build, so each gets its own. They take turns on the device, a round at a
time, and so share its temperature and clocks. The exit status is 1 if a result was wrong or
missing.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from benchmarks import comparison
from benchmarks.interrupts import exit_on_sigterm
from benchmarks.results import Result
from benchmarks.worker import READY

_ROOT = Path(__file__).parents[1]


class _Worker:
    def __init__(self, process: subprocess.Popen[str], journal: TextIO) -> None:
        self.process, self._journal = process, journal
        self.results: list[Result] = []

    def listen(self) -> bool:
        """Collects results until it waits for its next turn. False if it has ended instead."""
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.strip() == READY:
                return True
            if line.startswith("{"):
                self.results.append(Result.from_json(line))
                print(line, end="", file=self._journal, flush=True)
        self.process.wait()
        return False

    def take_turn(self) -> bool:
        print(file=self.process.stdin, flush=True)
        return self.listen()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        epilog="Suites and all other options are those of python -m benchmarks.",
        allow_abbrev=False,
    )
    for name in "old", "new":
        parser.add_argument(name, type=_build, help="a folder with a built mirgemm/ in it")
    parser.add_argument("--out", type=Path, default=Path("results"), help="(%(default)s)")
    options, arguments = parser.parse_known_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:

        def start(name: str, build: Path) -> _Worker:
            command = [sys.executable, "-m", "benchmarks.worker", str(build), *arguments]
            process = subprocess.Popen(
                command, cwd=_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            return _Worker(process, stack.enter_context((options.out / f"{name}.jsonl").open("w")))

        old, new = start("old", options.old), start("new", options.new)
        try:
            take_turns([old, new])
        finally:
            if old.results or new.results:
                text = comparison.describe(old.results, new.results)
                (options.out / "comparison.md").write_text(f"{text}\n", encoding="utf-8")
                print(text)
    has_failures = any(result.is_failure for result in old.results + new.results)
    return int(has_failures or any(worker.process.returncode for worker in (old, new)))


def take_turns(workers: list[_Worker]) -> None:
    """In the order AB, BA, AB, so that a card that is warming up favours neither."""
    are_waiting = [worker.listen() for worker in workers]
    while all(are_waiting):
        are_waiting = [worker.take_turn() for worker in workers]
        workers.reverse()


def _build(text: str) -> Path:
    folder = Path(text).resolve()
    if not (folder / "mirgemm" / "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"expected a folder with mirgemm/ in it, got {text!r}")
    return folder


if __name__ == "__main__":
    exit_on_sigterm()
    sys.exit(main())
