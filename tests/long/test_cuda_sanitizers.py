"""Every GPU kernel at ragged sizes, under compute-sanitizer. Each shard runs this file again.

Results are checked too. Each kernel gets four calls under memcheck and one under each other tool,
and some also get a call with several tiles for each block. PyTorch's caching allocator is off, so
an input's allocation ends with its last element.
"""

import fnmatch
import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

import mirgemm
from mirgemm import _kernels
from support import fused, mixture, reference, wgrad
from support.cases import BLOCKS, ROWS, Case, check_case, multiply
from support.checks import assert_accurate
from support.data import BF16, F16, F32, FLOATS, normal
from support.fuzz.campaign import campaign, kernels_for
from support.fuzz.judging import PLANNERS_CHOICE, check_results, run
from support.grouped import routed
from support.kernels import CATALOGUE, gates_experts, runs_on_this_gpu
from support.samples import as_tuple, gated_call

SEED = int(os.environ.get("SEED", "0"))
SHARDS = int(os.environ.get("JOBS", "1"))
PATTERNS = os.environ.get("KERNELS", "*").split()

# For each tool: the calls that each kernel gets, and the elements of the largest tensor.
TOOLS = {"memcheck": (4, 2**20), "racecheck": (1, 2**18), "synccheck": (1, 2**18)}

# Random calls are too small to give a block several tiles, or the need for a tile counter.
LONG_CALLS = {
    "sm90_128x192_*_pingpong_c2": Case(52_000, 200, 272, out=BF16, accum="fast"),
    "sm90_128x256_e4m3_e4m3_k_loop_c2": Case(35_000, 248, 400, out=BF16, **BLOCKS),
    "sm90_swap_ab_144x128_e4m3_e4m3_epilogue_k1": Case(20_000, 120, 1040, out=BF16),
    "sm90_128x112_e4m3_e4m3_k_loop_c2": Case(18_000, 200, 592, out=BF16, **BLOCKS),
    "sm90_128x128_e4m3_e4m3_epilogue_k1": Case(9000, 248, 1040, out=BF16),
    "sm90_128x128_e4m3_e4m3_k_loop_deep_c2": Case(290, 5900, 592, out=BF16, **BLOCKS),
    # These move on to further scale tiles: in a step, in a burst, and in parts of K.
    "sm90_128x192_e4m3_e4m3_k_loop_c1": Case(150, 400, 3344, out=BF16, **BLOCKS),
    "sm90_128x96_e4m3_e4m3_k_loop_deep_c1": Case(150, 200, 3200, out=BF16, **BLOCKS),
    "sm90_128x256_*_k_loop_deep_k1": Case(201, 520, 9104, scale_layout="transposed", **BLOCKS),
    # These scales are fetched as vectors and as words, and end where their allocations do.
    "sm90_128x64_*_by1x32_c2": Case(
        4500, 200, 1000, x_scale=(1, 32), w_scale=(1, 128), scale_layout=None
    ),
    "sm90_swap_ab_16x64_bf16_e4m3_k_loop_b2_c1": Case(3, 18_001, 272, x=BF16, out=BF16, **BLOCKS),
    "sm90_swap_ab_16x64_e4m3_e4m3_epilogue_grouped_c1": routed((6001, 0, 6000), 520, 1040),
}

LARGE_INPUTS = [
    (Case(201, 8, 2064, x=BF16), "token"),
    (Case(601, 8, 2064, x=BF16), "token"),
    (Case(901, 8, 2064, x=BF16), "group"),
    (routed((2000, 0, 501), 8, 4112, unrouted=1500, x=BF16), "token"),
    (Case(6201, 8, 2064, x=BF16), "token"),
    (routed((3000, 0, 3001), 8, 2064, unrouted=3000, x=BF16), "token"),
    (routed((20_000, 0, 10_001), 8, 2064, unrouted=9000, x=BF16), "group"),
]


@pytest.mark.cuda
@pytest.mark.parametrize("shard", [*range(SHARDS), "fused", "others"])
@pytest.mark.parametrize("tool", TOOLS)
def test_kernels_are_clean(tool, shard):
    assert shutil.which("compute-sanitizer"), "the CUDA toolkit's programs are not on PATH"
    options = ["--tool", tool, "--kernel-name", "kns=mirgemm", "--print-limit", "3"]
    command = ["compute-sanitizer", *options, "--error-exitcode", "1", sys.executable, __file__]
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run([*command, tool, str(shard), "cuda"], env=os.environ | environment)
    assert result.returncode == 0


def is_wanted(name):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in PATTERNS)


def is_ragged(call, kernel):
    """It ends within a tile on every side. Unless K is split, a stage is also used again."""
    edges = [size % side for size, side in zip(call.sizes, kernel.tile, strict=True) if side]
    steps = max(kernel.stages, 1) if kernel.split_k == 1 and "_float_" not in kernel.name else 1
    return all(edges) and call.sizes[-1] > steps * kernel.tile[-1]


def moved(value, device):
    """A tensor keeps its layout, in an allocation that ends with its last element."""
    flat = value.new_empty(0).set_(value.untyped_storage()).to(device)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


def run_shard(tool, shard, device):
    """Values and references are made on the CPU, since a sanitizer slows every launch."""
    kernels = [kernel for kernel in kernels_for(device) if is_wanted(kernel.name)]
    assert kernels, f"no kernel for this device matches {PATTERNS}"
    if tool == "racecheck":  # under which cuBLAS faults, also in a program without mirgemm
        kernels = [kernel for kernel in kernels if kernel.family != "torch_linear"]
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
        on_device = tree_map_only(torch.Tensor, lambda each: moved(each, device), arguments)
        print(call)
        for name in names or [PLANNERS_CHOICE]:
            print("  on", name or "the planner's choice", flush=True)
            results[name] = [tensor.cpu() for tensor in run(call, on_device, name)]
        check_results(call, arguments, results, device)


def fused_calls(kernel, device):
    """Yields operators' names with arguments. M ends within a tile, and a stage is used again."""
    scaling = ROWS if kernel.scaling == "epilogue" else BLOCKS
    up = "apart" if kernel.is_gated else None
    for op, n, options in [
        ("fp8_fused_mm", 264, {}),
        ("fp8_fused_mm_quantize", 384, {"out_block": (1, 128)}),
    ]:
        if not options or kernel.tile[1] % (256 if kernel.is_gated else 128) == 0:
            call = gated_call(Case(131, n, 1168, bias=F32, **scaling), device, up, BF16)
            yield op, call | options | {"activation": "gelu"}


def run_fused(device):
    """The kernels with a fused epilogue, which random calls do not force."""
    for kernel in CATALOGUE:
        if not (kernel.fuses and runs_on_this_gpu(kernel) and is_wanted(kernel.name)):
            continue
        print("a fused call on", kernel.name, flush=True)
        if gates_experts(kernel):
            recipe = mixture.ROW if kernel.scaling == "epilogue" else mixture.BLOCK
            call = mixture.Block(tokens=200, hidden=1152, width=128, **recipe).call(device)
            # The second product needs a kernel too, and the first never prefers that one.
            with _kernels.forced(f"{kernel.name} portable_fma*"):
                y = mirgemm.fp8_experts(**call)
            mixture.assert_right(y, call)
        for op, call in () if kernel.grouped else fused_calls(kernel, device):
            with _kernels.forced(kernel.name):
                results = as_tuple(getattr(mirgemm, op)(**call))
            fused.CHECKS[op](results, call)


def run_others(device):
    """What random calls seldom or never reach."""
    names = [kernel.name for kernel in kernels_for(device)]
    for pattern, case in LONG_CALLS.items():
        for name in fnmatch.filter(names, pattern):
            if is_wanted(name):
                print(case, "on", name, flush=True)
                with _kernels.forced(name):
                    check_case(case, device)
    for name in filter(is_wanted, fnmatch.filter(names, "*_float_*_c1")):
        mode, scaling = ("group", BLOCKS) if "k_loop" in name else ("token", ROWS)
        sizes = (2200, 70, 1168) if "resident" in name else (3, 70, 4112)
        arguments = Case(*sizes, x=BF16, **scaling).arguments(device) | {"act_quant": mode}
        print("a long K on", name, flush=True)
        with _kernels.forced(name):
            y = multiply(**arguments)
        assert_accurate(y, reference.fp8_mm(**reference.quantized_beforehand(arguments)))
    for dtype, options in itertools.product((BF16, F16), [{}, {"block": (1, 128)}]):
        grad, gate, up = (normal((300, 136), dtype, "cpu").to(device) for _ in range(3))
        options |= {"offsets": torch.tensor([7, 7, 290]).to(device), "row_weights": up[:, 0]}
        for op, call in ("swiglu", {}), ("merged_swiglu_grad", {"grad": grad, "recomputes": True}):
            print(op, "of routed rows in", dtype, flush=True)
            call |= {"gate": gate, "up": up, **options}
            wgrad.check_swiglu(getattr(mirgemm, f"{op}_quantize_dual")(**call), call)
    # Larger inputs take other quantizing kernels.
    for case, mode in LARGE_INPUTS:
        print(case, "by", mode, flush=True)
        arguments = case.arguments(device) | {"act_quant": mode}
        assert multiply(**arguments).isfinite().all()
    for dtype, rows in itertools.product(FLOATS, [300, 2100]):
        call = {"x": normal((2, rows, 136), dtype, "cpu").to(device), "as_is": False}
        wgrad.check_quantize_dual(mirgemm.quantize_dual(**call), call)
    for dtype, shape in itertools.product(FLOATS, [(37, 13), (37, 40), (5, 1001), (2, 40_001)]):
        gate, up = (normal(shape, dtype, "cpu").to(device) for _ in range(2))
        _, scale = torch.ops.mirgemm.gated_quantize(gate, up)
        amax = (torch.nn.functional.silu(gate) * up).abs().amax(-1, keepdim=True)
        torch.testing.assert_close(scale * 448, amax.float(), rtol=2**-6, atol=0)


if __name__ == "__main__":
    tool, shard, device = sys.argv[1:]
    if shard.isdigit():
        run_shard(tool, int(shard), device)
    else:
        {"fused": run_fused, "others": run_others}[shard](device)
