"""Writes ninja files and runs them."""

import fcntl
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from build_support.messages import BuildError, tell
from build_support.settings import find_tool

_RULES = """\
rule run
  command = $line
  description = $out

rule run_and_track_headers
  command = $line
  description = $out
  depfile = $out.d
  deps = gcc
"""


@dataclass(frozen=True)
class Step:
    """Makes `output`, a path in the build folder, by running `commands` in turn in that folder."""

    output: str
    inputs: Sequence[str | Path]
    commands: Sequence[Sequence[str | Path]]
    tracks_headers: bool = False  # one command takes depfile_flags(output)


def depfile_flags(output: str) -> tuple[str, ...]:
    """Names the file that lists a step's headers, for the C++ compiler and nvcc alike."""
    return ("-MF", f"{output}.d", "-MT", output)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates a build folder and holds it: two ninjas in one folder corrupt each other's work."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            tell(f"waiting for another build in {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run_steps(steps: Iterable[Step], folder: Path, jobs: int) -> None:
    """Runs the steps that are out of date, in parallel, and reports every failure."""
    (folder / "build.ninja").write_text("\n".join([_RULES, *map(_render, steps)]))
    command = [find_tool("ninja"), "-j", str(jobs), "-k", "0"]
    ninja = subprocess.run(command, cwd=folder, check=False)
    if ninja.returncode != 0:
        raise BuildError(f"a step failed in {folder}: its messages are above")


def _render(step: Step) -> str:
    rule = "run_and_track_headers" if step.tracks_headers else "run"
    inputs = " ".join(map(_escape, step.inputs))
    line = " && ".join(shlex.join(map(str, command)) for command in step.commands)
    return f"build {_escape(step.output)}: {rule} {inputs}\n  line = {line.replace('$', '$$')}\n"


def _escape(path: str | Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
