"""Several weights in one launch, and each fused epilogue, forced in turn against float64."""

from dataclasses import replace

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support import fused
from support.cases import BLOCKS, ROWS, Case
from support.checks import assert_same_bits, check_each
from support.data import BF16, F16, F32, arrange
from support.kernels import each_fused_kernel, each_kernel, launches_of, typed_for
from support.poison import poisoned
from support.samples import as_tuple, gated_call, multi_call

_WIDE_TILES = (128, 256), (192, 128)


def scaling_of(kernel):
    return ROWS if kernel.scaling == "epilogue" else BLOCKS


def in_each_launch(kernel, name, calls):
    """A call that the kernel could not take would raise."""

    def check(index):
        with _kernels.forced(launch.name), poisoned():
            results = as_tuple(getattr(mirgemm, name)(**calls[index]))
        fused.CHECKS[name](results, calls[index])

    for launch in launches_of(kernel):
        check_each(range(len(calls)), check, title=launch.name)


def siblings(kernel, m, widths, k, second_scales=BF16):
    """Weights that differ in their bias and in how their scales are stored."""
    case = Case(m, 1, k, out=BF16, **scaling_of(kernel))
    (case,) = [replace(case, x=BF16)] if kernel.quantizes else typed_for(kernel, [case])
    stored = [
        {"bias": None, "scale_dtype": F32},
        {"bias": BF16, "scale_dtype": second_scales, "scale_layout": "transposed"},
        {"bias": F32, "scale_dtype": F32},
    ]
    cases = [replace(case, n=n, **how) for n, how in zip(widths, stored, strict=False)]
    mode = "token" if kernel.scaling == "epilogue" else "group"
    return multi_call(cases, "cuda") | {"act_quant": mode if kernel.quantizes else "none"}


def check_siblings(kernel):
    m = 7 if kernel.quantizes and not kernel.resident_k else 150
    # Whole tiles and edges, results with and without aligned rows, and several tiles for a block.
    calls = [siblings(kernel, m, (520, 67, 256), 1168), siblings(kernel, m, (8, 20000), 528)]
    if kernel.scaling != "epilogue":
        # Block scales take a shorter path if every weight's are float32.
        calls.append(siblings(kernel, m, (264, 392, 136), 1168, second_scales=F32))
    if kernel.family == "sm90":
        # Pairs fold a third row of tiles, unless one would then reach into the next weight.
        rows, n = 2 * kernel.tile[0] + 9, kernel.tile[1]
        calls += [siblings(kernel, rows, (first, 2 * n - 8, 3 * n), 272) for first in (2 * n, n)]
    in_each_launch(kernel, "fp8_multi_mm", calls)


@each_kernel(lambda kernel: kernel.takes_siblings)
def test_takes_several_weights(kernel):
    check_siblings(kernel)


@each_kernel(lambda kernel: kernel.x == kernel.w == "e4m3" and kernel.tile[:2] in _WIDE_TILES)
def test_a_block_may_store_each_of_its_tiles_in_another_way(kernel):
    """Threads store the tiles of the result whose rows are not aligned, and TMA the others."""
    in_each_launch(kernel, "fp8_multi_mm", [siblings(kernel, 1300, (2104, 2099, 4104), 528)])


@each_kernel(quantizing=True)
def test_quantizes_for_several_weights(kernel):
    check_siblings(kernel)


@pytest.mark.cuda
@pytest.mark.parametrize("m", [1, 200])
def test_three_weights_take_one_launch(m):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    call = multi_call([Case(m, n, 512) for n in (512, 128, 128, 64)], "cuda")
    with torch.profiler.profile() as profile:
        mirgemm.fp8_multi_mm(**call)
        torch.cuda.synchronize()
    assert sum("sm90" in event.name for event in profile.events()) == 2


def call_for(kernel, sizes, activation, residual, up="apart", **fields):
    case = Case(*sizes, **scaling_of(kernel) | fields)
    call = gated_call(case, "cuda", up if kernel.is_gated else None, residual)
    return call | {"activation": activation}


@each_fused_kernel()
def test_a_fused_epilogue(kernel):
    calls = [
        call_for(kernel, (1, 8, 16), "silu", None, out=F32),
        call_for(kernel, (131, 264, 400), "gelu", BF16, out=F32, bias=F32),
        call_for(kernel, (200, 384, 1168), "gelu_tanh", F16, "merged", out=F16, bias=F16),
        call_for(kernel, (300, 1000, 2100), "none", BF16, out=BF16),
        call_for(kernel, (70, 120, 256), "silu", None, x_scale="tensor", w_scale="tensor"),
        call_for(kernel, (2100, 4360, 640), "silu", BF16, out=BF16),
    ]
    calls[1]["residual"] = arrange(calls[1]["residual"], "padded")
    in_each_launch(kernel, "fp8_fused_mm", calls)


@each_fused_kernel(lambda kernel: kernel.tile[1] % (256 if kernel.is_gated else 128) == 0)
def test_an_fp8_result(kernel):
    calls = [
        call_for(kernel, (1, 256, 16), "none", None, out=F32),
        call_for(kernel, (131, 384, 400), "gelu", BF16, out=F32, bias=F32) | {"out_pow2": True},
        call_for(kernel, (200, 640, 1168), "silu", None, "merged") | {"out_amax_limit": 0.5},
        call_for(kernel, (2100, 4224, 640), "silu", None),
    ]
    calls = [call | {"out_block": (1, 128)} for call in calls]
    in_each_launch(kernel, "fp8_fused_mm_quantize", calls)

    call = calls[1]
    with _kernels.forced(kernel.name):
        q, scale = mirgemm.fp8_fused_mm_quantize(**call)
        call["residual"][3, 7], call["residual"][64, 200] = torch.inf, torch.nan
        spoilt_q, spoilt_scale = mirgemm.fp8_fused_mm_quantize(**call)
    assert spoilt_q.float().isnan().nonzero().tolist() == [[3, 7], [64, 200]]
    assert spoilt_scale.isfinite().all()
    assert_same_bits(spoilt_q[4:64], q[4:64])
    assert_same_bits(spoilt_scale[4:64], scale[4:64])
