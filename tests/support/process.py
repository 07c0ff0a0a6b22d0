"""State that belongs to a whole process."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import torch


@contextmanager
def cpu_threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def run_python(script, **environment):
    """Runs a script in a fresh interpreter with this one's import path. It must succeed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result
