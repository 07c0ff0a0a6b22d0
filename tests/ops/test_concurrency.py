"""Threads, streams and CUDA graphs.

Outputs are not poisoned here: the fill would put a kernel of its own before each launch.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support.cases import BLOCKS, Case
from support.checks import assert_same_bits
from support.data import BF16, F32, bits, normal
from support.grouped import routed
from support.process import cpu_threads
from support.tiled import TiledCase

# Between them these reach each family of kernels, and each kind of scratch memory.
CALLS = {
    "rows": (Case(300, 520, 1040, bias=F32), "none"),
    "blocks": (Case(300, 520, 1040, **BLOCKS), "none"),
    "pairs of blocks": (Case(1024, 2112, 1040, **BLOCKS), "none"),
    "small blocks": (Case(300, 520, 1024, x_scale=(1, 32), w_scale=(32, 32)), "none"),
    "odd blocks": (Case(40, 72, 300, w_scale=(3, 5)), "none"),
    "transposed w": (Case(300, 520, 1040, w_layout="transposed"), "none"),
    "few rows": (Case(2, 64, 8192, **BLOCKS), "none"),
    "weight-only": (Case(4, 520, 1040, x=BF16, **BLOCKS), "none"),
    "one token": (Case(1, 520, 4096, x=BF16), "token"),
    "a few groups": (Case(12, 520, 4096, x=BF16, **BLOCKS), "group"),
    "float32 x": (Case(40, 130, 300, x=F32, x_layout="transposed"), "none"),
    "unaligned": (Case(512, 96, 1368, w_layout="contiguous"), "none"),
    "token, unaligned": (Case(16, 96, 3420, x=BF16, w_layout="contiguous"), "token"),
    "group": (Case(300, 520, 1040, x=BF16, **BLOCKS), "group"),
    "tensor": (Case(300, 520, 1040, x=BF16), "tensor"),
    "experts": (routed((5, 0, 140, 3), 520, 1040, unrouted=2, bias=F32, **BLOCKS), "none"),
    "experts, tensor": (routed((5, 0, 3), 520, 1040, unrouted=2, x=BF16), "tensor"),
    "float32": (TiledCase(300, 520, 1040), None),
    "float32, few tiles": (TiledCase(8, 64, 8192, b_layout="columns"), None),
    "tf32, copied": (TiledCase(300, 520, 520, precision="tf32", a_layout="columns"), None),
    "bf16 batch": (TiledCase(70, 130, 300, (5,), BF16, out=BF16), None),
}

FOR_OTHER_GPUS = ("portable_fp8", "torch")

_BUSY_CYCLES = 5_000_000  # long enough for the host to queue a call behind it


@pytest.fixture(params=CALLS)
def draw(request):
    """Makes new arguments for one kind of call."""
    case, act_quant = CALLS[request.param]
    options = {"act_quant": act_quant} if act_quant else {}

    def draw(device="cuda"):
        arguments = case.arguments(device) | options
        if "offsets" in arguments:  # another routing each time
            arguments["offsets"].random_(case.m + 1).copy_(arguments["offsets"].sort().values)
        return arguments

    return draw


def product(arguments):
    if "a" in arguments:
        return mirgemm.tiled_mm(**arguments)
    return (mirgemm.fp8_grouped_mm if "offsets" in arguments else mirgemm.fp8_mm)(**arguments)


def overwrite(arguments, source):
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            # An arithmetic kernel, where copy_ might be a memcpy that no launch can overlap.
            torch.bitwise_or(bits(source[name]), 0, out=bits(value))


def everything(arguments):
    """Three operators, each reading what the last has just written."""
    q, scale = mirgemm.quantize(product(arguments), per_tensor=True)
    return mirgemm.dequantize(q, scale)


def test_the_calls_reach_every_family_of_an_h100():
    chosen = {
        _kernels.plan(**case.arguments("meta"), op=case.op, target="h100").kernel
        for case, act_quant in CALLS.values()
        if act_quant == "none"
    }
    on_gpu = [k for k in _kernels.catalogue() if not k.family.startswith(("cpu", *FOR_OTHER_GPUS))]
    assert {k.family for k in on_gpu if k.name in chosen} == {k.family for k in on_gpu}


def test_works_as_the_first_call_of_a_thread(device, draw):
    arguments = draw(device)
    expected = product(arguments)
    # Leaves freed blocks in the allocator, so that the thread need not even call cudaMalloc.
    product(arguments)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(product, arguments).result(), expected)


def test_threads_do_not_disturb_each_other(device, draw):
    calls = [draw(device) for _ in range(4)]
    expected = [everything(arguments) for arguments in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(everything, calls * 4))
    for result, wanted in zip(results, expected * 4, strict=True):
        assert_same_bits(result, wanted)


def test_the_number_of_cpu_threads_changes_no_invariant_bit():
    arguments = Case(70, 520, 1040, accum="invariant", **BLOCKS).arguments("cpu")
    with cpu_threads(1):
        expected = everything(arguments)
    with cpu_threads(5):
        assert_same_bits(everything(arguments), expected)


@pytest.mark.cuda
class TestCuda:
    def test_runs_on_the_current_stream(self, draw):
        arguments, later = draw(), draw()
        expected = everything(later)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            # A kernel on any other stream would run during the wait, and see the old values.
            torch.cuda._sleep(_BUSY_CYCLES)
            overwrite(arguments, later)
            result = everything(arguments)
        torch.cuda.synchronize()
        assert_same_bits(result, expected)

    def test_two_streams_run_at_once(self, draw):
        calls = [(torch.cuda.Stream(), draw()) for _ in range(2)]
        expected = [everything(arguments) for _, arguments in calls]
        torch.cuda.synchronize()
        results = []
        for turn, (stream, arguments) in enumerate(calls * 8):
            with torch.cuda.stream(stream):
                if turn < len(calls):
                    torch.cuda._sleep(_BUSY_CYCLES)
                results.append(everything(arguments))
        torch.cuda.synchronize()
        for result, wanted in zip(results, expected * 8, strict=True):
            assert_same_bits(result, wanted)

    def test_a_graph_replays_on_new_values_after_a_larger_call(self, draw):
        # Capture also fails on any synchronisation with the host or allocation outside PyTorch.
        arguments, later = draw(), draw()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = everything(arguments)
        everything(Case(2048, 2048, 4096, x=BF16).arguments("cuda") | {"act_quant": "tensor"})
        for source in (later, draw()):
            overwrite(arguments, source)
            graph.replay()
            assert_same_bits(result, everything(source))

    def test_sees_what_the_kernel_before_it_wrote(self, draw):
        for name in [name for name, value in draw().items() if isinstance(value, torch.Tensor)]:
            arguments = draw()
            versions = [arguments | {name: draw()[name]} for _ in range(2)]
            expected = [product(version) for version in versions]
            results = []
            torch.cuda._sleep(_BUSY_CYCLES)  # so that the launches below follow each other closely
            for version in versions * 8:
                overwrite({name: arguments[name]}, version)
                results.append(product(arguments))
            for result, wanted in zip(results, expected * 8, strict=True):
                assert_same_bits(result, wanted)

    @pytest.mark.parametrize("size", [64, 512, 2048])
    @pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
    def test_a_chain_of_tiled_products_waits_for_both_operands(self, size, dtype):
        first, factor = (normal((size, size), dtype, "cuda", size**-0.5) for _ in range(2))

        def chain(between):
            c = first
            for _ in range(8):
                between()
                c = mirgemm.tiled_mm(c, factor)
                between()
                c = mirgemm.tiled_mm(factor, c.mT)
            return c

        expected = chain(torch.cuda.synchronize)
        assert expected.isfinite().all()
        torch.cuda._sleep(_BUSY_CYCLES)
        assert_same_bits(chain(lambda: None), expected)

    @pytest.mark.parametrize("m", [1, 16, 100])
    @pytest.mark.parametrize("act_quant", ["none", "token", "group"])
    def test_a_chain_of_early_starts_waits_for_its_inputs(self, m, act_quant):
        # Our own kernels let the next one start early. Each here reads what the last two wrote, in
        # memory that the allocator has just taken back from those before them.
        weights = [normal((2048, 2048), BF16, "cuda", 2048**-0.5) for _ in range(3)]
        first = normal((m, 2048), BF16, "cuda")

        def chain(between):
            x = first
            for weight in weights * 6:
                w, w_scale = mirgemm.quantize(weight, (128, 128))
                for _ in range(2):
                    between()
                    x = mirgemm.fp8_mm(x, w, None, w_scale, w_block=(128, 128), act_quant=act_quant)
                between()
            return x

        expected = chain(torch.cuda.synchronize)
        assert expected.isfinite().all()
        torch.cuda._sleep(_BUSY_CYCLES)
        assert_same_bits(chain(lambda: None), expected)

    @pytest.mark.parametrize("m", [4, 200])
    def test_a_thousand_weight_only_calls_agree(self, m):
        arguments = Case(m, 1024, 2048, x=BF16, out=BF16, **BLOCKS).arguments("cuda")
        results = torch.stack([mirgemm.fp8_mm(**arguments) for _ in range(1000)])
        assert_same_bits(results, results[0].expand_as(results))

    def test_runs_on_the_device_of_its_inputs(self, draw):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        arguments = draw("cuda:1")
        with torch.cuda.device(1):
            expected = everything(arguments)
        assert_same_bits(everything(arguments), expected)
        assert torch.cuda.current_device() == 0
