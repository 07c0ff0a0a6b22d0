"""The kernels' index arithmetic and the planner, which are plain C++ and so need no GPU."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
CSRC = TESTS.parents[1] / "csrc"

COMPILE = [
    *shlex.split(os.environ.get("CXX", "c++")),
    *("-std=c++20", "-O1", "-Wall", "-Wextra", "-Werror", f"-I{CSRC}"),
    *("-DMIRGEMM_WITH_CUDA=0", "-DMIRGEMM_WITH_SM90=0"),
]

# Stands in for the CPU's kernels, which take a minute to compile, and which no plan needs.
NO_KERNELS = """
#include <cstdlib>
#include "cpu/launch.h"
void mirgemm::cpu::multiply(const Problem&, const Kernel&, Runtime&) { std::abort(); }
"""


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    """The objects of the planner, and of what each back end tells it."""
    folder = tmp_path_factory.mktemp("planner")
    (folder / "no_kernels.cpp").write_text(NO_KERNELS)
    sources = [*CSRC.glob("plan/*.cpp"), *CSRC.glob("*/family.cpp"), *CSRC.glob("*/cost.cpp")]
    objects = []
    for source in [*sources, folder / "no_kernels.cpp"]:
        objects.append(folder / f"{source.parent.name}_{source.stem}.o")
        subprocess.run([*COMPILE, "-c", source, "-o", objects[-1]], check=True)
    return objects


@pytest.mark.parametrize("source", sorted(TESTS.glob("cpp/*.cpp")), ids=lambda path: path.stem)
def test_program(source, tmp_path, request):
    program = tmp_path / source.stem
    linked = request.getfixturevalue("planner") if '"plan/' in source.read_text() else []
    subprocess.run([*COMPILE, source, *linked, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
