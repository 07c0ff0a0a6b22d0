"""Offsets beyond 32 bits, grids beyond 65535 blocks, and what a call allocates and reads."""

import math
from dataclasses import replace

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support import reference, tiled
from support.cases import BLOCKS, ROWS, Case, multiply
from support.checks import assert_accurate, assert_same_bits, check_each
from support.data import BF16, E4M3, F32, bits, normal
from support.grouped import routed
from support.kernels import (
    check_with,
    device_of,
    each_grouped_kernel,
    each_kernel,
    each_tiled_kernel,
    in_all_types,
    typed_for,
)
from support.poison import poisoned
from support.process import cpu_threads, run_python
from support.tiled import MODES, Expected, TiledCase
from support.tiled_suites import ORDERS, in_its_modes

ENDS = (slice(None, 128), slice(-128, None))


@pytest.fixture
def roomy_gpu():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def far_apart(tensor):
    """A copy whose last row starts beyond element 2^32. Pages between the rows stay untouched."""
    rows, cols = tensor.shape
    pitch = (2**32 // (rows - 1) // 16 + 1) * 16
    view = torch.empty_strided((rows, cols), (pitch, 1), dtype=tensor.dtype, device=tensor.device)
    bits(view).copy_(bits(tensor))
    return view


@each_kernel(lambda kernel: not kernel.family.startswith("cpu"))
def test_rows_of_w_may_lie_beyond_32_bit_offsets(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        w = arguments["w"]
        far = far_apart(w.mT).mT if kernel.w_is_transposed else far_apart(w)
        y = multiply(**arguments | {"w": far})
        assert_accurate(y, reference.fp8_mm(**arguments))

    check_with(kernel, in_all_types(kernel, Case(9, 300, 272))[:1], check)


@each_grouped_kernel(lambda kernel: device_of(kernel) == "cuda")
def test_experts_may_lie_beyond_32_bit_offsets(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        w = arguments["w"]
        far = torch.empty_strided(w.shape, (2**31 + 16, case.k, 1), dtype=w.dtype, device=device)
        assert_same_bits(multiply(**arguments | {"w": far.copy_(w)}), multiply(**arguments))

    check_with(kernel, typed_for(kernel, [routed((5, 20, 9), 136, 144)]), check)


def spread_out(tensor):
    """A copy whose outermost dimension reaches beyond byte 2^32, and which otherwise lies alike."""
    strides = list(tensor.stride())
    outer = strides.index(max(strides))
    strides[outer] = (2**32 // tensor.itemsize // (tensor.shape[outer] - 1) // 16 + 1) * 16
    # Always the same size, so that the allocator keeps one such block.
    storage = torch.empty(2**32 + 2**24, dtype=torch.uint8, device=tensor.device)
    return storage.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


@each_tiled_kernel(lambda kernel: device_of(kernel) == "cuda")
def test_a_and_b_may_lie_beyond_32_bit_offsets(kernel):
    def check(case, device):
        arguments = case.arguments(device)
        expected = tiled.multiply(**arguments)
        for name in "ab":
            c = tiled.multiply(**arguments | {name: spread_out(arguments[name])})
            assert_same_bits(c, expected)

    cases = [TiledCase(70, 300, 72, **order) for order in (ORDERS[0], ORDERS[-1])]
    cases += [TiledCase(70, 300, 72, (3,))]
    check_with(kernel, in_its_modes(kernel, *cases), check, at_least=2, deal=True)


@pytest.mark.cuda
@pytest.mark.usefixtures("roomy_gpu")
class TestGigabytes:
    @pytest.mark.parametrize("block", [None, (1, 128), (128, 128), (1, 4)], ids=str)
    def test_quantize_and_dequantize(self, block):
        x = torch.randn(524416, 4096, dtype=BF16, device="cuda")
        with poisoned():
            q, scale = mirgemm.quantize(x, block)
            y = mirgemm.dequantize(q, scale, block)
        for rows in ENDS:
            expected = reference.quantize(x[rows], block)
            assert_same_bits(q[rows], expected[0])
            assert_same_bits(y[rows], reference.dequantize(*expected, block))

    def test_quantize_per_tensor(self):
        x = torch.randn(524416, 4096, dtype=BF16, device="cuda")
        x[-1, -1] = 100
        q, scale = mirgemm.quantize(x, per_tensor=True)
        expected_q, expected_scale = reference.quantize(x[-128:], per_tensor=True)
        assert_same_bits(scale, expected_scale)
        assert_same_bits(q[-128:], expected_q)

    @pytest.mark.parametrize("pattern", ["", "portable_mma*", "portable_stream*", "portable_fma*"])
    def test_output(self, pattern):
        x, w = (
            normal((32769, 32), BF16 if pattern else E4M3, "cuda"),
            normal((65536, 32), E4M3, "cuda"),
        )
        with _kernels.forced(pattern):
            y = multiply(x, w)
        for rows in ENDS:
            assert_accurate(y[rows], reference.fp8_mm(x[rows], w))

    @pytest.mark.parametrize("batch", [(), (64,)], ids=str)
    def test_tiled_output(self, batch):
        m = 32832 // math.prod(batch)
        a, b = (normal((*batch, rows, 16), F32, "cuda") for rows in (m, 65536))
        last = (-1,) * len(batch)
        patterns = ["portable_mma*", "portable_fma*"]
        if torch.cuda.get_device_capability() == (9, 0):
            patterns += ["sm90_128x*", "sm90_swap_ab*_c1", "sm90_swap_ab_128x*_s2"]
        expected = Expected(a[last][-128:], b[last], out_dtype=BF16)
        for pattern in patterns:
            with _kernels.forced(pattern):
                expected.check(tiled.multiply(a, b, out_dtype=BF16)[last][-128:])

    @pytest.mark.parametrize("act_quant", ["none", "token"])
    def test_activations(self, act_quant):
        x, w = (
            torch.randn(524416, 4096, dtype=BF16, device="cuda"),
            normal((16, 4096), E4M3, "cuda"),
        )
        y = multiply(x, w, act_quant=act_quant, out_dtype=F32)
        for rows in ENDS:
            q, scale = reference.quantize(x[rows]) if act_quant == "token" else (x[rows], None)
            assert_accurate(y[rows], reference.fp8_mm(q, w, scale))


@pytest.mark.cuda
@pytest.mark.parametrize("tall", "xw")
def test_the_last_tile_may_end_beyond_2_to_the_31(tall):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 42 * 2**30:
        pytest.skip("needs 42 GiB of free GPU memory")
    operands = {name: normal((1, 16), E4M3, "cuda") for name in "xw"}
    operands[tall] = torch.zeros(2**31 - 16, 16, dtype=E4M3, device="cuda")
    operands[tall][-2048:] = normal((2048, 16), E4M3, "cuda")
    product = reference.fp8_mm(**operands | {tall: operands[tall][-2048:]})
    patterns = ["portable_mma*", "portable_stream*", "portable_fma*"]
    if torch.cuda.get_device_capability() == (9, 0):
        patterns += ["sm90_128x192*_c1", "sm90_128x192*_c2", "sm90_swap_ab_64x64*_c1"]
    for pattern in patterns:
        with _kernels.forced(pattern):
            last = multiply(**operands).flatten()[-2048:].clone()
        assert_accurate(last.view_as(product.exact), product)
    del operands
    torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.parametrize("block", [None, (1, 128), (2, 64)], ids=str)
def test_quantizes_more_rows_than_a_grid_is_high(block):
    x = normal((262141, 128), BF16, "cuda")
    with poisoned():
        result = mirgemm.quantize(x, block)
    for actual, expected in zip(result, reference.quantize(x, block), strict=True):
        assert_same_bits(actual, expected)


def bytes_allocated(call, device):
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    return sum(max(event.nbytes(), 0) for event in profile.kineto_results.events())


def skip_if_dequantized_in_pieces(arguments):
    if mirgemm.explain(mirgemm.fp8_mm, **arguments).kernel == "torch_linear":
        pytest.skip("this GPU hands the product to PyTorch")


def scheduler_bytes(plan):
    """A tile counter, and for stream-K two float32 tiles for each block, with their counters."""
    counter, (m, n, _) = 16, plan.tile
    if not (plan.kernel or "").endswith(("_k1", "_k2")):
        return counter
    return counter + 2 * plan.grid * (4 * m * n + 3 * counter)


@pytest.mark.parametrize("m", [1, 130])
@pytest.mark.parametrize(("k", "layout"), [(3420, "contiguous"), (4096, "transposed")])
def test_makes_no_copy_of_the_weight(device, m, k, layout):
    n = 4096
    arguments = Case(m, n, k, out=BF16, w_layout=layout, **BLOCKS).arguments(device)
    skip_if_dequantized_in_pieces(arguments)
    with cpu_threads(2):  # each has scratch memory of its own
        assert 0 < bytes_allocated(lambda: mirgemm.fp8_mm(**arguments), device) < n * k


@pytest.mark.parametrize("layout", [None, "columns", "skewed"])
def test_makes_no_copy_of_an_experts_weight(device, layout):
    case = routed((3, 0, 20), 1024, 2048, out=BF16, expert_layout=layout, **BLOCKS)
    arguments = case.arguments(device)
    with cpu_threads(2):
        allocated = bytes_allocated(lambda: mirgemm.fp8_grouped_mm(**arguments), device)
    assert 0 < allocated < case.n * case.k


@pytest.mark.parametrize("mode", ["fp32", "tf32", "bf16"])
def test_tiled_scratch_is_at_most_twice_the_inputs(device, mode):
    def check(case):
        arguments = case.arguments(device)
        result = math.prod(case.batch) * case.m * case.n * case.out.itemsize
        scratch = bytes_allocated(lambda: mirgemm.tiled_mm(**arguments), device) - result
        copies = 2 * (arguments["a"].nbytes + arguments["b"].nbytes)
        assert (
            0 <= scratch <= copies + scheduler_bytes(mirgemm.explain(mirgemm.tiled_mm, **arguments))
        )

    sizes = [(1, 1, 1), (700, 600, 1), (700, 600, 3), (700, 600, 5), (300, 280, 257), (9, 1, 999)]
    layouts = [
        {"a_layout": "offset", "b_layout": "strided"},
        ORDERS[-1],
        {"batch": (2, 2), "a_spacing": "interleaved", "b_spacing": "interleaved"},
        {"batch": (2,), "a_layout": "transposed", "b_spacing": "shared"},
    ]
    cases = [TiledCase(*size, **MODES[mode], **layout) for size in sizes for layout in layouts]
    with cpu_threads(4):
        check_each(cases, check)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        pytest.param(Case(256, 64, 272, x_layout="transposed"), {}, id="copied"),
        pytest.param(Case(256, 64, 272, x=BF16, **BLOCKS), {"act_quant": "group"}, id="group"),
        pytest.param(Case(256, 64, 272, x=BF16), {"act_quant": "tensor"}, id="tensor"),
        pytest.param(routed((9, 200, 47), 64, 272, x=BF16), {"act_quant": "token"}, id="experts"),
        pytest.param(TiledCase(256, 64, 272, a_layout="strided"), {}, id="tiled"),
    ],
)
def test_memory_grows_no_faster_than_m(device, case, options):
    def allocated(m):
        arguments = replace(case, m=m).arguments(device) | options
        return bytes_allocated(lambda: getattr(mirgemm, case.op)(**arguments), device)

    # On a GPU, both calls are long enough to have a tile counter.
    m = 20480 if device == "cuda" else 4096
    with cpu_threads(2):
        assert allocated(m) < allocated(10 * m) <= 10 * allocated(m)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_running_out_of_memory_raises_pytorchs_error_and_harms_nothing(device, requires_grad):
    x = normal((1, 16), BF16, device).requires_grad_(requires_grad)
    w = normal((1, 16), E4M3, device)
    tall, wide = x.expand(2**30, -1), w.expand(2**20, -1)
    huge = x[:, :1].expand(2**30, 2**20)
    calls = [
        lambda: mirgemm.fp8_mm(tall, wide),
        lambda: torch.ops.mirgemm.tiled_mm(tall, x.expand(2**20, -1)),
        lambda: mirgemm.quantize(huge),
        lambda: mirgemm.gated_quantize(huge, huge),
    ]
    for call in calls:
        with pytest.raises(torch.OutOfMemoryError, match="mirgemm: could not allocate"):
            call()
    assert_accurate(mirgemm.fp8_mm(x, w).detach(), reference.fp8_mm(x.detach(), w))


@pytest.mark.cuda
@pytest.mark.parametrize("expanded", ["a", "b"])
def test_tiled_mm_copies_an_expanded_operand_once(expanded):
    operands = {name: torch.randn(32, 64, 1368, device="cuda")[..., :1367] for name in "ab"}
    matrix = torch.randn(64, 1367, device="cuda")
    operands[expanded] = matrix.expand(32, -1, -1)
    result = mirgemm.tiled_mm(**operands)
    scratch = bytes_allocated(lambda: mirgemm.tiled_mm(**operands), "cuda") - result.nbytes
    assert matrix.nbytes <= scratch < 2 * matrix.nbytes
    expected = operands["a"].double() @ operands["b"].double().mT
    torch.testing.assert_close(result.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("m", [1, 40, 300, 2000])
@pytest.mark.parametrize("scaling", [ROWS, BLOCKS], ids=["row", "block"])
def test_a_weight_only_call_allocates_only_its_result_and_what_its_scheduler_needs(m, scaling):
    arguments = Case(m, 1024, 8192, x=BF16, out=BF16, **scaling).arguments("cuda")
    skip_if_dequantized_in_pieces(arguments)
    scratch = bytes_allocated(lambda: mirgemm.fp8_mm(**arguments), "cuda") - m * 1024 * 2
    assert 0 <= scratch <= scheduler_bytes(mirgemm.explain(mirgemm.fp8_mm, **arguments))


@pytest.mark.cuda
def test_reads_nothing_past_the_end_of_a_scale():
    # Without the caching allocator, a tensor is no longer surrounded by memory that may be read.
    script = """
        from support.cases import Case, check_case

        for size in (8352, 1536, 4096), (2, 3, 4096):
            check_case(Case(*size, scale_layout=None), "cuda")
        print("passed")
    """
    assert run_python(script, PYTORCH_NO_CUDA_MEMORY_CACHING="1").stdout == "passed\n"


def test_a_cpu_reads_nothing_past_the_end_of_a_tensor():
    # Guard bytes show only the stray reads that reach the result. This page ends the process.
    script = """
        from support.cases import Case, multiply
        from support.fences import fenced
        from support.fuzz.campaign import campaign, kernels_for
        from support.fuzz.judging import run

        for size in (8352, 1536, 16), (2, 3, 4096):
            multiply(**fenced(Case(*size, scale_layout=None).arguments("cpu")))
        for call, kernels in campaign(0, kernels_for("cpu"), reach=0, calls=400, largest=2**16):
            arguments = fenced(call.arguments("cpu"))
            for kernel in kernels:
                run(call, arguments, kernel)
        print("passed")
    """
    assert run_python(script, PYTHONFAULTHANDLER="1").stdout == "passed\n"
