"""A fragment that leaves the registers gives the same results, several times more slowly."""

import re
import subprocess
from pathlib import Path

import pytest

import mirgemm


def test_no_quantizing_kernel_has_local_memory_on_hopper():
    cuobjdump = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    (library,) = Path(mirgemm.__file__).parent.glob("_C.*so")
    command = [cuobjdump, "-res-usage", "-arch", "sm_90a", library]
    report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    if "Function" not in report:
        pytest.skip("needs a build for sm_90a")
    stacks = re.findall(r"Function (\w*(?:quantize|swiglu)\w*):\s+REG:\d+ STACK:(\d+)", report)
    assert any("swiglu" in name for name, _ in stacks)
    assert [name for name, size in stacks if int(size)] == []
