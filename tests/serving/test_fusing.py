"""Under vLLM's own compiler, norms and gates go straight to FP8."""

from collections import Counter

import pytest
import torch
from engine import assert_matches, engine, reference
from tiny import save_float, save_fp8
from torch.nn import functional as F
from vllm import ir
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.platforms.cpu import CpuPlatform

import mirgemm
from mirgemm._vllm import compiler
from mirgemm._vllm.compiler import FusingPass
from support.language_models import distance

short = pytest.mark.short
KEY = "post_grad_custom_post_pass"
WIDTH = 256
# Of two layers. A mixture's router reads the second norm's floats.
DENSE = {"norm_quantize": 4, "fp8_fused_mm_quantize": 2, "quantize": 2, "fp8_mm": 6}
MIXTURE = {"norm_quantize": 2, "quantize": 2, "fp8_mm": 4, "fp8_experts": 2}
DEEPSEEK = {
    "norm_quantize": 5,
    "fp8_fused_mm_quantize": 2,
    "quantize": 2,
    "fp8_mm": 8,
    "fp8_experts": 1,
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """For a CPU, vLLM turns off its compiler's passes, and the operators that they match."""
    update = CpuPlatform.check_and_update_config

    def keep_compiler(config):
        update(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.ir_enable_torch_wrap = True
        config.compilation_config.compile_sizes = []

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_compiler))
    # This pass names operators that only a GPU has.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda self, graph: None)
    torch.compiler.reset()


def calls_in(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    events = [event for event in profile.events() if "mirgemm::" in event.name]
    outermost = [event for event in events if event.cpu_parent not in events]
    return Counter(event.name.partition("::")[2] for event in outermost)


def calls_of_a_step(llm):
    sampling = llm.get_default_sampling_params()
    sampling.max_tokens, sampling.detokenize = 1, False
    return calls_in(lambda: llm.generate({"prompt_token_ids": [5, 6]}, sampling, use_tqdm=False))


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("model", "family", "calls"),
    [
        pytest.param("dense", "deepseek", DENSE, marks=short),
        ("dense", "autofp8-static", DENSE),
        ("mixture", "compressed-channel", MIXTURE),
        ("deepseek", "deepseek", DEEPSEEK),
    ],
)
def test_the_engine_fuses(model, family, calls, tmp_path):
    with engine(save_fp8(tmp_path, family, model), enforce_eager=False) as llm:
        assert_matches(llm, reference(tmp_path))
        assert calls_of_a_step(llm) == calls


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("model", "calls"), [("dense", DENSE), ("mixture", MIXTURE)])
def test_a_second_start_finds_the_fused_graphs_in_the_cache(model, calls, tmp_path, monkeypatch):
    save_fp8(tmp_path, "compressed-channel", model)
    for _ in range(2):
        with engine(tmp_path, enforce_eager=False) as llm:
            assert calls_of_a_step(llm) == calls
        torch.compiler.reset()
        monkeypatch.setattr(compiler, "fuse", lambda graph: pytest.fail("compiled again"))


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_users_own_pass_still_runs(tmp_path):
    own = CallableInductorPass(lambda graph: (tmp_path / "ran").touch(), str(tmp_path))
    options = {"custom_ops": ["none"], "inductor_compile_config": {KEY: own}}
    with engine(
        save_float(tmp_path), "row", enforce_eager=False, compilation_config=options
    ) as llm:
        assert calls_of_a_step(llm) == DENSE
    assert (tmp_path / "ran").exists()


def test_the_caches_key_follows_that_pass():
    passes = None, CallableInductorPass(print, "a"), CallableInductorPass(print, "b")
    assert len({FusingPass(each).uuid() for each in passes}) == 3


def layer(rows, block=None, **options):
    w, w_scale = mirgemm.quantize(torch.randn(rows, WIDTH) / WIDTH**0.5, block)
    bias = torch.randn(rows)
    return lambda x: mirgemm.fp8_mm(x, w, w_scale=w_scale, bias=bias, w_block=block, **options)


def fused_calls(function, dtype=torch.bfloat16):
    """Checks the results too, for two numbers of tokens."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, options={KEY: FusingPass(None)})
    with ir.enable_torch_wrap(True), torch.inference_mode():
        for tokens in 7, 3:
            x, residual = torch.randn(2, tokens, WIDTH, dtype=dtype).unbind()
            for tensor in x, residual:
                torch._dynamo.mark_dynamic(tensor, 0)
            for actual, expected in zip(compiled(x, residual), function(x, residual), strict=True):
                assert actual.dtype == expected.dtype
                assert distance(actual.float(), expected.float()) < 0.06
        return calls_in(lambda: compiled(x, residual))


def mlp(activation=F.silu, dtype=torch.bfloat16, **options):
    gate_up, down = layer(2 * WIDTH, **options), layer(WIDTH, **options)
    weight = torch.randn(WIDTH, dtype=dtype)

    def run(x, residual):
        x, residual = ir.ops.fused_add_rms_norm(x, residual, weight, 0.5)
        x = gate_up(x)
        return down(activation(x[..., :WIDTH]) * x[..., WIDTH:]), residual

    return run


FUSED = {"norm_quantize": 1, "fp8_fused_mm_quantize": 1, "fp8_mm": 1}
GATE_ONLY = {"fp8_fused_mm": 1, "fp8_mm": 1}


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"act_quant": "token", "act_amax_limit": 1.0}, FUSED),
        ({"act_quant": "group", "block": (128, 64), "act_pow2": True}, FUSED),
        ({"act_quant": "static", "x_scale": torch.tensor(2.0**-8)}, FUSED),  # which clips
        ({"act_quant": "tensor"}, GATE_ONLY),
        ({}, GATE_ONLY),
        ({"act_quant": "token", "accum": "invariant"}, {"fp8_mm": 2}),
    ],
)
def test_each_way_to_quantize(options, calls):
    assert fused_calls(mlp(**options)) == calls


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [
        (F.silu, torch.float16),
        (F.gelu, torch.float32),
        (lambda x: F.gelu(x, approximate="tanh"), torch.bfloat16),
    ],
)
def test_each_activation_and_dtype(activation, dtype):
    assert fused_calls(mlp(activation, dtype, act_quant="token"), dtype) == FUSED


@pytest.mark.parametrize("activation", [F.relu, lambda x: x * torch.sigmoid(x * 1.702)])
def test_another_activation_stays(activation):
    calls = fused_calls(mlp(activation, act_quant="token"))
    assert calls == {"norm_quantize": 1, "quantize": 1, "fp8_mm": 2}


@pytest.mark.parametrize(
    "options", [{"act_quant": "group"}, {"act_quant": "static", "x_scale": torch.tensor(0.01)}]
)
def test_any_other_input_is_quantized_once_and_apart(options):
    first, second, third = (layer(WIDTH, **options) for _ in range(3))
    calls = fused_calls(lambda x, _: (third(first(x)), second(x)))
    assert calls == {"quantize": 2, "fp8_mm": 3}


@pytest.mark.parametrize("is_sum_read_first", [False, True])
def test_a_sum_before_a_norm_and_reshapes_around_a_product(is_sum_read_first):
    product = layer(WIDTH, (128, 128), act_quant="group")

    def run(x, residual):
        total = residual[None] + x[None]
        early = total * 2 if is_sum_read_first else x
        y = product(ir.ops.rms_norm(total, None, 1e-5).reshape(-1, WIDTH))
        return total + y.reshape(1, -1, WIDTH), early + 1

    assert fused_calls(run) == {"norm_quantize": 1, "fp8_mm": 1}


def test_readers_that_quantize_alike_share_a_norm():
    first, second = layer(32, act_quant="token"), layer(64, act_quant="token")

    def run(x, _):
        x = ir.ops.rms_norm(x, None, 1e-5)
        return first(x), second(x)

    assert fused_calls(run) == {"norm_quantize": 1, "fp8_mm": 2}


def test_what_cannot_be_fused_stays():
    by_token, by_group = layer(2 * WIDTH, act_quant="token"), layer(32, act_quant="group")

    def run(x, y):
        read_as_floats, read_in_two_ways = (ir.ops.rms_norm(it, None, 1e-5) for it in (x, y))
        partly_normed = ir.ops.rms_norm(x + y, None, 1e-5, 8)
        swapped, read_twice = by_token(read_as_floats), by_token(read_in_two_ways)
        activated = F.silu(read_twice[..., :WIDTH])
        return (
            F.silu(swapped[..., WIDTH:]) * swapped[..., :WIDTH],
            activated * read_twice[..., WIDTH:],
            activated,
            read_as_floats,
            by_group(read_in_two_ways),
            by_group(partly_normed),
        )

    assert fused_calls(run) == {"quantize": 1, "fp8_mm": 4}
