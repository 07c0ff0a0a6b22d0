"""The kernels' index arithmetic, which is plain C++ and so needs no GPU."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.parametrize("source", sorted(TESTS.glob("cpp/*.cpp")), ids=lambda path: path.stem)
def test_program(source, tmp_path):
    program = tmp_path / source.stem
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++20", "-O1", "-Wall", "-Wextra", "-Werror", f"-I{TESTS.parent / 'csrc'}"]
    subprocess.run([*compiler, *flags, source, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
