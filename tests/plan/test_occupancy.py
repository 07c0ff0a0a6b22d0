"""The blocks on an SM that `explain` works out for an H100, against the CUDA runtime's count."""

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support.data import BF16, E4M3, E5M2, F16, F32
from support.kernels import OWN_KERNELS, device_of, is_hopper

GPU_KERNELS = [kernel for kernel in OWN_KERNELS if device_of(kernel) == "cuda" and not kernel.fuses]
DTYPES = {"e4m3": E4M3, "e5m2": E5M2, "bf16": BF16, "f16": F16, "f32": F32, None: E4M3}


def plan_with(kernel, device, target=None):
    """Plans a call that any kernel can run."""
    dtype = BF16 if kernel.quantizes else DTYPES[kernel.x]
    x = torch.empty(16, 1024, dtype=dtype, device=device)
    w = torch.empty(256, 1024, dtype=DTYPES[kernel.w], device=device)
    if kernel.w_is_transposed:
        w = w.view(1024, 256).mT
    if kernel.scaling == "none":
        op, options = mirgemm.tiled_mm, {"precision": "tf32"}
    elif kernel.grouped:
        op, w = mirgemm.fp8_grouped_mm, w[None]
        options = {"offsets": torch.empty(1, dtype=torch.int32, device=device)}
    else:
        mode = "group" if kernel.scaling == "k_loop" else "token"
        op, options = mirgemm.fp8_mm, {"act_quant": mode if kernel.quantizes else "none"}
        options["accum"] = "fast"
    with _kernels.forced(kernel.name):
        plan = mirgemm.explain(op, x, w, **options, out_dtype=BF16, target=target)
    assert plan.kernel == kernel.name
    return plan


def test_a_hopper_kernel_gets_just_the_blocks_that_it_leaves_room_for():
    """Shared memory must be what stops one more, as the planner knows only a cap on registers."""
    for kernel in filter(is_hopper, GPU_KERNELS):
        plan = plan_with(kernel, "meta", "h100")
        fitting = 228 * 1024 // (plan.shared_bytes + 1024)
        assert plan.blocks_per_sm == fitting == (2 if "_b2_" in kernel.name else 1), kernel.name


def test_registers_limit_the_portable_kernels():
    found = {
        (kernel.family, plan_with(kernel, "meta", "h100").blocks_per_sm)
        for kernel in GPU_KERNELS
        if not is_hopper(kernel) and kernel.x != "f32"
    }
    tiled = {("portable_mma", 1), ("portable_fp8", 1), ("portable_fp8", 3)}
    assert found == tiled | {("portable_stream", 2), ("portable_fma", 4)}


@pytest.mark.cuda
def test_every_gpu_kernel_has_the_occupancy_that_the_runtime_reports():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    disagreements = []
    for kernel in GPU_KERNELS:
        worked_out = plan_with(kernel, "meta", "h100").blocks_per_sm
        try:
            # For a GPU that is present, this is cudaOccupancyMaxActiveBlocksPerMultiprocessor.
            reported = plan_with(kernel, "cuda").blocks_per_sm
        except RuntimeError as error:
            reported = error
        if reported != worked_out:
            disagreements.append(f"{kernel.name}: worked out {worked_out}, runtime {reported}")
    if disagreements:
        pytest.fail("\n".join(disagreements), pytrace=False)
