"""The machine code of the FP8 mma.sync kernels, for the GPUs that they are meant for."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.kernels import CATALOGUE

CSRC = Path(__file__).parents[2] / "csrc"
FLAGS = ["-std=c++20", f"-I{CSRC}"]

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Defines those kernels as the build does, and no others."""
    folder = tmp_path_factory.mktemp("fp8_mma")
    program, source = folder / "instantiate", folder / "kernels.cu"
    output_of("c++", *FLAGS, CSRC / "config" / "instantiate.cpp", "-o", program)
    output_of(program, "portable", "0", "1", source)
    lines = source.read_text().splitlines(keepends=True)
    source.write_text("".join(line for line in lines if "_fp8_" in line or "DEFINE" not in line))
    return source


@pytest.mark.parametrize("architecture", ["sm_89", "sm_120"])
def test_they_use_fp8_tensor_cores_and_do_not_spill(source, architecture):
    # Not every toolkit has a disassembler, but Triton does.
    cuobjdump = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    cubin = source.with_name(f"{architecture}.cubin")
    options = ["-O3", "--expt-relaxed-constexpr", "-cubin", f"-arch={architecture}"]
    output_of("nvcc", *FLAGS, *options, source, "-o", cubin)
    functions = output_of(cuobjdump, "-sass", cubin).split("Function :")[1:]
    assert len(functions) == sum(kernel.family == "portable_fp8" for kernel in CATALOGUE)
    for code in functions:
        assert set(re.findall(r"\b\wMMA[\w.]*", code)) == {"QMMA.16832.F32.E4M3.E4M3"}
        assert not re.search(r"\b(LDL|STL)\b", code)
