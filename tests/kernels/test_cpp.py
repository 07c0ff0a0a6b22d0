"""The kernels' index arithmetic and the planner, which are plain C++ and so need no GPU."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
CSRC = TESTS.parents[1] / "csrc"

# What a program needs besides headers.
COSTS = ["plan/cpu_cost", "plan/gpu_cost", "plan/kernel_cost", "cpu/tiling"]
LINKED = {"catalogue": ["plan/candidate", "plan/planner", "plan/shortlist", *COSTS]}


@pytest.mark.parametrize("source", sorted(TESTS.glob("cpp/*.cpp")), ids=lambda path: path.stem)
def test_program(source, tmp_path):
    program = tmp_path / source.stem
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++20", "-O1", "-Wall", "-Wextra", "-Werror", f"-I{CSRC}"]
    linked = [CSRC / f"{name}.cpp" for name in LINKED.get(source.stem, [])]
    subprocess.run([*compiler, *flags, source, *linked, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
