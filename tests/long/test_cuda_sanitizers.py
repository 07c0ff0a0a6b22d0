"""Every GPU kernel at ragged sizes, under compute-sanitizer. Each shard runs this file again."""

import os
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase

import pytest
import torch

from support.fuzz.campaign import campaign, kernels_for
from support.fuzz.judging import PLANNERS_CHOICE, check_results, run

SEED = int(os.environ.get("SEED", "0"))
SHARDS = int(os.environ.get("JOBS", "1"))
PATTERNS = os.environ.get("KERNELS", "*").split()

# For each tool: the calls that each kernel gets, and the elements of the largest tensor.
TOOLS = {"memcheck": (4, 2**20), "racecheck": (1, 2**18), "synccheck": (1, 2**18)}


@pytest.mark.cuda
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("tool", TOOLS)
def test_kernels_are_clean(tool, shard):
    assert shutil.which("compute-sanitizer"), "the CUDA toolkit's programs are not on PATH"
    options = ["--tool", tool, "--kernel-name", "kns=mirgemm", "--print-limit", "3"]
    command = ["compute-sanitizer", *options, "--error-exitcode", "1", sys.executable, __file__]
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run([*command, tool, str(shard), "cuda"], env=os.environ | environment)
    assert result.returncode == 0


def is_ragged(call, kernel):
    """It ends within a tile on every side, after more than one step along K."""
    edges = [size % side for size, side in zip(call.sizes, kernel.tile, strict=True) if side]
    return all(edges) and call.sizes[-1] > kernel.tile[-1]


def moved(value, device):
    """A tensor keeps its layout, in an allocation that ends with its last element."""
    if not isinstance(value, torch.Tensor):
        return value
    flat = value.new_empty(0).set_(value.untyped_storage()).to(device)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


def run_shard(tool, shard, device):
    """Values and references are made on the CPU, since a sanitizer slows every launch."""
    kernels = [k for k in kernels_for(device) if any(fnmatchcase(k.name, p) for p in PATTERNS)]
    assert kernels, f"no kernel for this device matches {PATTERNS}"
    # Neighbours in the catalogue can share their calls.
    kernels = kernels[shard * len(kernels) // SHARDS : (shard + 1) * len(kernels) // SHARDS]
    if not kernels:
        return
    torch.manual_seed(seed := SEED * SHARDS + shard)
    reach, largest = TOOLS[tool]
    # With no glob, further calls are for the kernels outside the catalogue, such as quantize's.
    calls = reach * len(kernels) // 4 if PATTERNS == ["*"] else 0
    share = {"reach": reach, "calls": calls, "largest": largest}
    for call, names in campaign(seed, kernels, suits=is_ragged, **share):
        arguments, results = call.arguments("cpu"), {}
        on_device = {name: moved(value, device) for name, value in arguments.items()}
        print(call)
        for name in names or [PLANNERS_CHOICE]:
            print("  on", name or "the planner's choice", flush=True)
            results[name] = [tensor.cpu() for tensor in run(call, on_device, name)]
        check_results(call, arguments, results)


if __name__ == "__main__":
    run_shard(sys.argv[1], int(sys.argv[2]), sys.argv[3])
