"""Which kernels exist, which this machine can run, and which cases each can take."""

import functools
import itertools
import random
from dataclasses import replace

import pytest
import torch

from mirgemm import _kernels
from support.checks import check_each
from support.data import BF16, E4M3, E5M2, F16, F32, FLOATS, FP8S

CATALOGUE = _kernels.catalogue()
CPU_ISAS = ("generic", "avx2", "avx512")  # a processor that has one has all before it

HANDED_OVER = [kernel for kernel in CATALOGUE if kernel.family.startswith("torch")]
OWN_KERNELS = [kernel for kernel in CATALOGUE if kernel not in HANDED_OVER]

_UNCLUSTERED = [kernel for kernel in OWN_KERNELS if kernel.cluster == 1 and not kernel.is_stream_k]
_FP8_KERNELS = [kernel for kernel in _UNCLUSTERED if kernel.scaling != "none" and not kernel.fuses]
_DTYPES = {"e4m3": E4M3, "e5m2": E5M2, "bf16": BF16, "f16": F16, "f32": F32}


def device_of(kernel):
    return "cpu" if kernel.family.startswith("cpu") else "cuda"


def is_hopper(kernel):
    return kernel.family.startswith("sm90")


def launches_of(kernel):
    """The kernel alone, and then in each other way that it can be launched."""
    if not is_hopper(kernel):
        return [kernel]
    stem = kernel.name.rpartition("_")[0]
    return [launch for launch in CATALOGUE if launch.name.rpartition("_")[0] == stem]


def _isa_marks(isa):
    best = torch.backends.cpu.get_cpu_capability().lower()
    missing = CPU_ISAS.index(isa) > (CPU_ISAS.index(best) if best in CPU_ISAS else 0)
    return [pytest.mark.skipif(missing, reason=f"needs a processor with {isa}")]


def runs_on_this_gpu(kernel):
    gpu = torch.cuda.get_device_properties()
    if is_hopper(kernel) and gpu.major != 9:
        return False
    if kernel.family in ("portable_fp8", "torch_scaled_mm") and (gpu.major, gpu.minor) < (8, 9):
        return False
    return kernel.shared_bytes <= gpu.shared_memory_per_block_optin


def _kernel_marks(kernel):
    if device_of(kernel) == "cpu":
        return _isa_marks(kernel.isa)
    cannot_run = torch.cuda.is_available() and not runs_on_this_gpu(kernel)
    return [pytest.mark.cuda, pytest.mark.skipif(cannot_run, reason="is for another GPU")]


def compiled_kernels(*, quantizing=False):
    """Each of fp8_mm's compiled kernels once. Those that quantize x take calls of their own."""
    return [k for k in _FP8_KERNELS if not k.grouped and k.quantizes == quantizing]


def grouped_kernels():
    """The same for fp8_grouped_mm. Only Hopper has kernels for it alone."""
    return [kernel for kernel in _FP8_KERNELS if kernel.grouped or not is_hopper(kernel)]


def tiled_kernels():
    """The same for tiled_mm: its own kernels, and those that take any types."""
    return [kernel for kernel in _UNCLUSTERED if kernel.scaling == "none" or kernel.w is None]


def _parametrize(kernels):
    return pytest.mark.parametrize(
        "kernel",
        [pytest.param(kernel, id=kernel.name, marks=_kernel_marks(kernel)) for kernel in kernels],
    )


def each_kernel(wanted=lambda _: True, *, quantizing=False):
    """Parametrizes a test's `kernel` over the compiled kernels."""
    return _parametrize(filter(wanted, compiled_kernels(quantizing=quantizing)))


def each_fused_kernel(wanted=lambda _: True):
    return _parametrize(k for k in _UNCLUSTERED if k.fuses and not k.grouped and wanted(k))


def gates_experts(kernel):
    return kernel.is_gated and (kernel.grouped or not is_hopper(kernel))


def each_gating_expert_kernel():
    return _parametrize(filter(gates_experts, _UNCLUSTERED))


def each_grouped_kernel(wanted=lambda _: True):
    return _parametrize(filter(wanted, grouped_kernels()))


def each_tiled_kernel(wanted=lambda _: True):
    return _parametrize(filter(wanted, tiled_kernels()))


# The implementations of quantize and dequantize, as a device and a pattern to force.
BACK_ENDS = [
    *(pytest.param(("cpu", f"cpu_{isa}_*"), id=isa, marks=_isa_marks(isa)) for isa in CPU_ISAS),
    pytest.param(("cuda", ""), id="cuda", marks=pytest.mark.cuda),
]


def _operand_types(kernel):
    """The dtypes of x and w that a kernel takes, in pairs."""
    xs = [_DTYPES[kernel.x]] if kernel.x else [*FP8S, *FLOATS]
    ws = [_DTYPES[kernel.w]] if kernel.w else FP8S
    return list(itertools.product(xs, ws))


def _retyped(kernel, case, x, w):
    # Float16 has no room for an x of extreme magnitude.
    x_gain = 1.0 if x == F16 else case.x_gain
    out = BF16 if kernel.scaling == "operand" else case.out
    accum = "fast" if kernel.is_fast else case.accum
    w_layout = "padded_columns" if kernel.w_is_transposed else case.w_layout
    return replace(case, x=x, w=w, x_gain=x_gain, out=out, accum=accum, w_layout=w_layout)


def in_all_types(kernel, *cases):
    return [_retyped(kernel, case, *pair) for pair in _operand_types(kernel) for case in cases]


def typed_for(kernel, cases):
    """Gives cases a kernel's operand types. A kernel that takes several gets them in turn."""
    pairs = _operand_types(kernel)
    # Skipping a pair now and then keeps the types out of step with patterns in `cases`.
    turns = (pairs[(index + index // 7) % len(pairs)] for index in itertools.count())
    return [_retyped(kernel, case, *pair) for case, pair in zip(cases, turns, strict=False)]


@functools.cache
def _able_kernels(case, device):
    target = "h100" if device == "meta" else None
    plan = _kernels.plan(**case.arguments(device), op=case.op, target=target)
    return {candidate.name for candidate in plan.candidates if candidate.obstacle is None}


def runnable(kernel, cases, *, at_least, device=None):
    """The cases that the planner lets a kernel run. Too few would leave it untested, and fail."""
    device = device or device_of(kernel)
    able = [case for case in cases if kernel.name in _able_kernels(case, device)]
    assert len(able) >= at_least, f"{kernel.name} can run {len(able)} of {len(cases)} cases"
    return able


def check_with(kernel, cases, check, at_least=1, *, deal=False):
    """Calls `check(case, device)` on the cases that the kernel can run, in each of its launches.

    With `deal`, the ways to split K share the cases among them, instead of each getting all.
    """
    cases = runnable(kernel, cases, at_least=at_least)
    launches = launches_of(kernel)
    splits = [launch for launch in launches if launch.split_k > 1 or launch.is_stream_k]
    shuffled = random.Random(kernel.name).sample(cases, len(cases))
    for launch in launches:
        # A pair's blocks each load half a tile, which may be too narrow for a transposed operand.
        own = runnable(launch, shuffled if deal else cases, at_least=1)
        if deal and launch in splits:
            own = own[splits.index(launch) % len(own) :: len(splits)]
        with _kernels.forced(launch.name):
            check_each(own, lambda case: check(case, device_of(kernel)), title=launch.name)
