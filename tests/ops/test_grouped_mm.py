"""fp8_grouped_mm as users call it, with the kernel left to the planner."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mirgemm
from mirgemm import _kernels
from support import reference
from support.cases import BLOCKS, ROWS, check_case, multiply
from support.checks import assert_accurate, assert_same_bits, check_each
from support.data import BF16, E5M2, E8M0, F16, F32, arrange, bits, normal, scales
from support.grouped import GroupedCase, routed
from support.grouped_suites import MIXED_SIZES, wild_offsets
from support.models import Experts
from support.process import cpu_threads, run_python

FLOAT_X = routed(MIXED_SIZES, 136, 400, unrouted=6, x=BF16, bias=F32)
MODES = ["none", "token", "group", "tensor", "static", "static by expert"]


def in_mode(case, mode, device):
    """Arguments for a float x, whose experts differ in magnitude."""
    arguments = case.arguments(device) | {"act_quant": mode.removesuffix(" by expert")}
    arguments["x"] *= torch.linspace(1, 4, case.m, device=device)[:, None]
    if mode.startswith("static"):
        shape = [len(case.ends)] if mode.endswith("by expert") else []
        arguments["x_scale"] = arrange(torch.rand(shape, device=device) / 64 + 0.005, "strided")
    return arguments


def assert_right(y, arguments):
    assert_accurate(y, reference.fp8_grouped_mm(**reference.quantized_beforehand(arguments)))


class TestActQuant:
    @pytest.mark.parametrize("mode", MODES)
    def test_rows_past_the_last_offset_affect_nothing(self, device, mode):
        def check(case):
            arguments = in_mode(case, mode, device)
            y = multiply(**arguments)
            assert_right(y, arguments)
            for value in (1e4, torch.nan):
                arguments["x"][case.ends[-1] :] = value
                assert_same_bits(multiply(**arguments), y)

        cases = [
            FLOAT_X,
            replace(FLOAT_X, x=F16, x_layout="transposed", offsets=torch.int64, **BLOCKS),
            replace(FLOAT_X, x=F32, k=203, w_layout="contiguous", w_scale="expert"),
            replace(FLOAT_X, ends=(0, 0, 0)),
            routed((1, 0, 2) * 100, 24, 48, unrouted=1, x=BF16),
            routed((700, 0, 333), 24, 1100, unrouted=300, x=BF16),
        ]
        with cpu_threads(3):
            check_each(cases, check)

    @pytest.mark.cuda
    @pytest.mark.parametrize("mode", ["token", "group"])
    def test_many_rows_are_quantized_up_to_the_last_offset(self, mode):
        def check(case):
            arguments = in_mode(case, mode, "cuda")
            arguments["x"][case.ends[-1] :] = torch.nan
            assert_right(multiply(**arguments), arguments)

        cases = [
            routed((rows // 3, 0, rows - rows // 3), 24, k, unrouted=total - rows, x=BF16)
            for total, k in ((9001, 2064), (70_001, 272))
            for rows in (0, 1001, total - 1, total)
        ]
        check_each(cases, check)

    @pytest.mark.parametrize("mode", ["token", "group", "tensor"])
    def test_options_reach_the_scales(self, device, mode):
        arguments = in_mode(FLOAT_X, mode, device) | {"act_pow2": True, "act_amax_limit": 3.0}
        assert_right(multiply(**arguments), arguments)

    @pytest.mark.parametrize("dtype", [BF16, E8M0], ids=str)
    def test_static_scales_have_any_type(self, device, dtype):
        x_scale = scales([len(MIXED_SIZES)], "expert", device, dtype, 0.02).flatten()
        arguments = FLOAT_X.arguments(device) | {"act_quant": "static", "x_scale": x_scale}
        assert_right(multiply(**arguments), arguments)

    @pytest.mark.cuda
    @pytest.mark.parametrize("mode", ["tensor", "static by expert"])
    def test_quantizing_mends_offsets_as_the_product_does(self, mode):
        def check(case):
            arguments = in_mode(replace(case, x=BF16), mode, "cuda")
            assert_right(multiply(**arguments), arguments)

        check_each(wild_offsets(), check)


class TestShapes:
    def test_sizes_of_zero_and_one(self, device):
        cases = [
            routed(sizes, n, k, unrouted=unrouted, bias=F32, **scaling)
            for sizes, unrouted in (((), 0), ((), 3), ((0, 0), 0), ((1,), 0), ((2, 0, 1), 2))
            for n in (0, 1, 8)
            for k in (0, 1, 16)
            for scaling in (ROWS, BLOCKS, {"x": BF16, "w_scale": "expert"})
        ]
        check_each(cases, lambda case: check_case(case, device))

    @pytest.mark.parametrize("mode", MODES)
    def test_without_k_each_row_is_its_experts_bias(self, device, mode):
        arguments = in_mode(routed((2, 0, 1), 5, 0, unrouted=1, x=BF16, bias=F32), mode, device)
        bias = arguments["bias"]
        expected = torch.stack([bias[0], bias[0], bias[2], torch.zeros_like(bias[0])])
        assert_same_bits(multiply(**arguments), expected)

    @pytest.mark.parametrize(
        ("form", "spellings"),
        [("tensor", [(1,), (1, 1, 1, 1)]), ("expert", [(4,)]), ("row", [(4, 4)])],
    )
    def test_every_spelling_of_a_scale_means_the_same(self, device, form, spellings):
        # With as many experts as rows of w, a 1-D scale could be taken for either.
        arguments = routed((3, 1, 0, 5), 4, 32, w_scale=form).arguments(device)
        expected = multiply(**arguments)
        assert_right(expected, arguments | {"act_quant": "none"})
        for shape in spellings:
            w_scale = arguments["w_scale"].reshape(shape)
            assert_same_bits(multiply(**arguments | {"w_scale": w_scale}), expected)

    def test_any_two_formats_go_together(self, device):
        case = routed(MIXED_SIZES, 136, 272)
        cases = [replace(case, x=E5M2), replace(case, w=E5M2), replace(case, x=F16, w=E5M2)]
        check_each(cases, lambda case: check_case(case, device))

    def test_the_experts_rows_together_may_exceed_the_size_limit(self):
        w = torch.empty(2**16, 2**16, 16, dtype=E5M2, device="meta")
        x, offsets = w[0, :3], w.new_empty(2**16, dtype=torch.int32)
        assert mirgemm.fp8_grouped_mm(x, w, offsets).shape == (3, 2**16)
        assert mirgemm.explain(mirgemm.fp8_grouped_mm, x, w, offsets, target="h100").kernel


@pytest.mark.parametrize("n", [24, 0])
@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ((5, 3, 9), "must not fall, .* got 3 for expert 1 after 5"),
        ((-1, 3, 9), r"must lie in \[0, 9\], .* got -1 for expert 0"),
        ((5, 5, 10), r"must lie in \[0, 9\], .* got 10 for expert 2"),
        ((5, 2**32 + 5, 9), "must lie in .* got 4294967301 for expert 1"),
    ],
)
def test_a_cpu_refuses_bad_offsets(ends, message, n):
    arguments = GroupedCase(9, n, 16, ends=ends, offsets=torch.int64).arguments("cpu")
    with pytest.raises(RuntimeError, match=f"^mirgemm: offsets {message}$"):
        mirgemm.fp8_grouped_mm(**arguments)


@pytest.mark.parametrize(
    ("fields", "act_quant"),
    [
        (ROWS, "none"),
        (BLOCKS, "none"),
        ({"w_scale": (32, 32)}, "none"),
        ({"k": 523, "w_layout": "contiguous"}, "none"),
        ({"x": BF16, **BLOCKS}, "none"),
        ({"x": F32}, "none"),
        ({"x": BF16}, "token"),
        ({"x": BF16, **BLOCKS}, "group"),
    ],
    ids=str,
)
def test_an_invariant_row_keeps_its_bits_in_any_routing(device, fields, act_quant):
    size = 1500 if device == "cuda" else 70
    case = replace(routed((size,) * 4, 264, 1424, bias=F32, accum="invariant"), **fields)
    arguments = case.arguments(device) | {"act_quant": act_quant}
    whole = multiply(**arguments)

    def check(sizes):
        # The last rows of each expert, and then some that go nowhere.
        kept = [
            row for end, own in zip(case.ends, sizes, strict=True) for row in range(end - own, end)
        ]
        rows = torch.tensor([*kept, 0, 1], device=device)
        x, x_scale = arguments["x"], arguments["x_scale"]
        fewer = {
            "x": bits(x)[rows].view(x.dtype),
            "x_scale": None if x_scale is None else x_scale[rows],
            "offsets": torch.tensor(sizes, device=device).cumsum(0),
        }
        assert_same_bits(multiply(**arguments | fewer)[:-2], whole[rows[:-2]])

    check_each([(0, 0, 1, 0), (3, 0, 5, 1), (17, 40, 9, 65), (1, size, 0, size // 5)], check)


@pytest.mark.parametrize("family", ["dot", "panel"])
def test_the_number_of_threads_changes_no_bits(family):
    arguments = routed((2, 0, 150, *[1, 3] * 20), 300, 600, unrouted=4).arguments("cpu")
    with _kernels.forced(f"cpu_*_{family}*"):
        with cpu_threads(1):
            expected = multiply(**arguments)
        with cpu_threads(5):
            assert_same_bits(multiply(**arguments), expected)


def test_a_cpu_never_reads_an_empty_experts_weights():
    script = """
        import ctypes, mmap, torch, mirgemm
        from mirgemm import _kernels

        memory = mmap.mmap(-1, 3 * 2**16)
        w = torch.frombuffer(memory, dtype=torch.uint8).view(torch.float8_e4m3fn).view(3, 256, 256)
        w[1] = 1
        for empty in w[0], w[2]:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(empty.data_ptr()), 2**16, 0) == 0
        for pattern in "*dot*", "*panel*":
            with _kernels.forced(pattern):
                y = mirgemm.fp8_grouped_mm(torch.ones(9, 256), w, torch.tensor([0, 9, 9]))
            print(y.unique().item())
    """
    assert run_python(script).stdout.split() == ["256.0", "256.0"]


@pytest.mark.cuda
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pattern", ["", "portable_*"], ids=["best", "portable"])
def test_one_cuda_graph_serves_any_routing(mode, pattern):
    arguments, graph = in_mode(replace(FLOAT_X, out=BF16), mode, "cuda"), torch.cuda.CUDAGraph()
    with _kernels.forced(pattern), torch.cuda.graph(graph):
        y = mirgemm.fp8_grouped_mm(**arguments)
    for sizes in MIXED_SIZES, (0,) * 6 + (FLOAT_X.m,), (0,) * 7, (1, 2, 3, 4, 0, 129, 30):
        arguments["offsets"].copy_(torch.tensor(sizes).cumsum(0))
        y.fill_(torch.nan)
        graph.replay()
        assert_right(y, arguments)


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_any_routing(device):
    experts, counter = Experts(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(experts, backend=counter, fullgraph=True, dynamic=True)
    for ends in (2, 2, 7), (0, 0, 0), (100, 130, 131):
        x, offsets = normal((ends[-1] + 9, Experts.WIDTH), BF16, device), torch.tensor(ends)
        assert_same_bits(compiled(x, offsets.to(device)), experts(x, offsets.to(device)))
    assert counter.frame_count == 1


def test_exports_with_an_unbounded_number_of_rows():
    experts, offsets = Experts("cpu"), torch.tensor([1, 1, 4])
    example = normal((5, Experts.WIDTH), BF16, "cpu"), offsets
    sizes = {0: torch.export.Dim("rows")}, None
    program = torch.export.export(experts, example, dynamic_shapes=sizes).module()
    x = normal((300, Experts.WIDTH), BF16, "cpu")
    assert_same_bits(program(x, offsets * 70), experts(x, offsets * 70))
