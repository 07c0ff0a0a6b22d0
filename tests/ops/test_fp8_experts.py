"""fp8_experts: every recipe, gate and routing, against float64."""

import re
from dataclasses import replace

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support.checks import assert_same_bits, check_each
from support.data import BF16, E4M3, E5M2, F16, F32, LAYOUTS, arrange, normal
from support.kernels import each_gating_expert_kernel
from support.mixture import BLOCK, RECIPES, ROW, Block, assert_right
from support.poison import poisoned

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
rows_and_blocks = pytest.mark.parametrize("recipe", [ROW, BLOCK], ids=["row", "block"])
few_and_many = pytest.mark.parametrize("tokens", [4, 37])  # a GPU sorts only the latter's choices

GPT_OSS = {"limit": 1.5, "alpha": 1.702, "up_offset": 1.0}


def run(call):
    with poisoned():
        return mirgemm.fp8_experts(**call)


def check(call):
    y = run(call)
    assert_right(y, call)
    assert_same_bits(run(call), y)


def check_blocks(blocks, device, **options):
    check_each(blocks, lambda block: check(block.call(device, **options)))


@every_recipe
def test_results(device, recipe):
    base = Block(**recipe)
    blocks = [
        replace(base, tokens=1, all_routed=True),
        replace(base, dtype=F16, bias=F16),
        replace(base, dtype=F32, bias=BF16),
        replace(base, tokens=300, top_k=2),
        replace(base, hidden=200, width=128),  # rows of FP8 are padded
        replace(base, hidden=203, width=99),  # and here all rows are
        replace(base, hidden=128, width=104, top_k=11),
    ]
    if recipe is BLOCK:  # no block may lie in both gate and up
        blocks = [b if b.width % 128 == 0 else replace(b, w_scale=(1, 128)) for b in blocks]
    check_blocks(blocks, device)


@pytest.mark.parametrize(
    "recipe", [ROW, BLOCK, RECIPES["weight_only"]], ids=["row", "block", "float"]
)
@pytest.mark.parametrize(
    ("gate", "options"),
    [
        ("halves", {"activation": "gelu"}),
        ("halves", {"activation": "gelu_tanh", "weights_on_input": True}),
        ("halves", {"limit": 0.7}),
        ("halves", GPT_OSS),
        ("interleaved", {}),
        ("interleaved", GPT_OSS),
        ("none", {"activation": "gelu"}),
    ],
    ids=str,
)
def test_gates(device, recipe, gate, options):
    base = Block(gate=gate, bias=F32, **recipe)
    check_blocks([base, replace(base, tokens=150, dtype=F16)], device, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"x_block": (1, 32), "act_pow2": True},
        {"x_block": (1, 256)},
        {"x_block": (1, 48)},
        {"act_amax_limit": 1.5},
    ],
    ids=str,
)
def test_quantization_options(device, options):
    check(Block(hidden=384, width=384, **BLOCK).call(device, **options))


def test_weights_without_scales_and_in_e5m2(device):
    call = Block(act_quant="none").call(device, gate_up_scale=None)
    call["gate_up"] = (call["gate_up"].float() / 256).to(E5M2)
    check(call)


@every_recipe
@pytest.mark.parametrize("tokens", [1, 300])
def test_tokens_are_quantized_as_the_grouped_product_would(device, recipe, tokens):
    block = Block(tokens, 1, 1, 1160, gate="none", all_routed=True, **recipe)
    call = block.call(device, activation="none", accum="invariant")
    call["top_k_weights"].fill_(1)
    rows, offsets = call["x"], torch.tensor([tokens], device=device)
    for name in "gate_up", "down":
        tensors = call[name], offsets, call.get(f"{name}_input_scale"), call[f"{name}_scale"]
        options = {"w_block": call[f"{name}_block"], "act_quant": block.act_quant}
        if block.act_quant == "tensor":
            call["accum"] = "precise"
        rows = mirgemm.fp8_grouped_mm(rows, *tensors, **options, accum=call["accum"])
    assert_same_bits(run(call), rows)


@pytest.mark.parametrize("act_quant", ["token", "none"])
def test_any_number_of_experts_and_choices(device, act_quant):
    base = Block(hidden=64, width=64, act_quant=act_quant)
    blocks = [
        replace(base, experts=1, top_k=1),
        replace(base, experts=33, top_k=40, tokens=3),
        replace(base, experts=1100, top_k=8, tokens=280),  # more than a GPU counts at a time
        replace(base, experts=2, top_k=1100, tokens=2),  # more choices than threads
        replace(base, experts=7, top_k=2, tokens=4500),  # several rounds
    ]
    check_blocks(blocks, device)


@pytest.mark.cuda
@rows_and_blocks
def test_large_blocks(recipe):
    base = Block(**recipe)
    blocks = [
        replace(base, tokens=4096, top_k=8, experts=16, hidden=2048, width=768),
        replace(base, tokens=700, hidden=2880),
        replace(base, tokens=600, hidden=7168, width=128),
        replace(base, tokens=2, hidden=32768, width=128),
        replace(base, tokens=40, hidden=32768, width=128),
        replace(base, tokens=40, hidden=32896, width=128),  # too long for registers
        replace(base, tokens=3, hidden=136, width=14336, gate="interleaved"),  # gated by clusters
        replace(base, tokens=1500, width=1024, gate="interleaved"),
    ]
    check_blocks(blocks, "cuda")


@each_gating_expert_kernel()
def test_a_first_product_that_gates(kernel):
    base = Block(**ROW if kernel.scaling == "epilogue" else BLOCK)
    cases = [
        (replace(base, tokens=1, all_routed=True), {}),
        (replace(base, tokens=300, hidden=1152, width=384, bias=F32), {"activation": "gelu"}),
        (replace(base, tokens=200, dtype=F16, width=128), {"weights_on_input": True}),
        (replace(base, tokens=3000, top_k=4, experts=40, hidden=512, width=640), {}),
    ]
    if kernel.scaling == "epilogue":
        cases.append((replace(base, width=200), {}))

    def check_forced(case):
        call = case[0].call("cuda", **case[1])
        # The other kernel is so slow that the first product prefers this one.
        with _kernels.forced(f"{kernel.name} portable_fma*"):
            assert any(kernel.name.removesuffix("_c1") in name for name in launches_of(call))
            check(call)

    check_each(cases, check_forced, title=kernel.name)


def launches_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mirgemm.fp8_experts(**call)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if "::" in event.name and "(" in event.name]


@pytest.mark.cuda
@rows_and_blocks
@pytest.mark.parametrize("tokens", [1, 64, 2000])
def test_it_takes_at_most_five_launches(recipe, tokens):
    for gate, options in ("halves", {}), ("interleaved", GPT_OSS):
        call = Block(tokens, hidden=1024, gate=gate, **recipe).call("cuda", **options)
        assert 3 <= len(launches_of(call)) <= 5


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["row", "block", "static", "weight_only"])
def test_a_few_tokens_are_not_sorted(recipe):
    base = Block(tokens=3, **RECIPES[recipe])
    thin = {"w_scale": (1, 128)} if recipe == "block" else {}  # no block may lie in gate and up
    cases = [
        (replace(base, tokens=1, top_k=8, experts=16, hidden=2048, width=768), {}),
        (replace(base, dtype=F16, bias=F16), {"activation": "gelu"}),
        (replace(base, hidden=16, width=16, top_k=11, **thin), {}),
        (replace(base, tokens=1, hidden=1168, width=1424, **thin), {"activation": "gelu_tanh"}),
        (replace(base, hidden=400, width=144, gate="interleaved", bias=BF16), GPT_OSS),
        (replace(base, hidden=272, width=528, gate="none", bias=F32), {"activation": "gelu"}),
        (replace(base, w_scale=(32, 256) if recipe == "block" else "expert"), {"limit": 0.7}),
    ]
    if recipe == "block":
        cases[-1][1]["x_block"] = 1, 128
    if recipe in ("row", "block"):
        cases += [(base, {"act_pow2": True}), (base, {"act_amax_limit": 1.5})]
    if recipe != "static":
        cases.append((replace(base, bias=F32), {"weights_on_input": True}))

    def check_unsorted(case):
        call = case[0].call("cuda", **case[1])
        assert ["matvec" in name for name in launches_of(call)] == [True, True, False]
        check(call)

    check_each(cases, check_unsorted)


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["row", "block", "static", "weight_only"])
def test_a_few_tokens_are_quantized_and_multiplied_exactly(recipe):
    """One stack is the identity, so the other's result is not hidden by a second rounding."""
    block = Block(2, 1, 1, 1168, 1168, F16, gate="none", all_routed=True, **RECIPES[recipe])
    call = block.call("cuda", activation="none")
    call["top_k_weights"].fill_(1)
    identity = torch.eye(block.hidden, device="cuda")[None].to(E4M3)
    call |= {"gate_up": identity, "gate_up_scale": None, "gate_up_block": None}
    with _kernels.forced("portable_fma*"):
        expected = run(call)
    torch.testing.assert_close(run(call), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.cuda
def test_a_few_tokens_see_what_the_kernels_before_them_wrote():
    """The second product reads the ids and its weights before it waits for the first."""
    block = Block(tokens=1, hidden=1024, width=512, all_routed=True)
    calls = [block.call("cuda") for _ in range(4)]
    expected = [run(call) for call in calls]
    live = block.call("cuda")
    results = []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls * 4:
            for name in filter(lambda name: torch.is_tensor(live[name]), live):
                live[name].copy_(call[name])
            results.append(mirgemm.fp8_experts(**live))
    graph.replay()
    assert_same_bits(torch.stack(results), torch.stack(expected * 4))


@pytest.mark.cuda
@every_recipe
@pytest.mark.parametrize("width", [256, 2048])
def test_each_buffer_is_freed_after_its_last_reader(recipe, width):
    block = Block(1000, 4, hidden=1024, width=width, **recipe)
    call = block.call("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    mirgemm.fp8_experts(**call)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    # A row's bytes, if each product's input is there both as floats and in FP8.
    steps = 3 * block.hidden + 4 * width, 6 * width, 3 * width + 3 * block.hidden
    assert peak <= 1.03 * block.tokens * block.top_k * max(steps)


@pytest.mark.cuda
@rows_and_blocks
def test_the_portable_kernels_serve_too(recipe):
    with _kernels.forced("portable_*"):
        check_blocks([Block(**recipe), Block(tokens=300, **recipe)], "cuda")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("tokens", [2, 400])
def test_an_expert_map_and_ids_that_are_no_experts(device, dtype, tokens):
    call = Block(tokens).call(device)
    ids = torch.randint_like(call["top_k_ids"], -3, 15)
    ids[0, 0] = torch.iinfo(dtype).min + 1  # as int64, its low half is an expert
    call["top_k_ids"] = ids.to(dtype)
    check(call)
    table = torch.tensor([-1, 4, -1, 0, 1, 99, -7, 2, 3, -1, 3, 5], dtype=dtype, device=device)
    check(call | {"expert_map": arrange(table, "strided")})


@every_recipe
@few_and_many
def test_tokens_without_an_expert_get_zeros_whatever_they_hold(device, recipe, tokens):
    call = Block(tokens, bias=F32, **recipe).call(device)
    call["top_k_ids"][:2], call["x"][0], call["top_k_weights"][1] = -1, torch.nan, torch.nan
    y = run(call)
    assert not y[:2].any()
    assert y.isfinite().all()
    assert not run(call | {"top_k_ids": torch.full_like(call["top_k_ids"], 5)}).any()


@every_recipe
@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["plain", "clamped"])
@few_and_many
def test_a_nan_stays_in_its_token(device, recipe, options, tokens):
    call = Block(tokens, all_routed=True, **recipe).call(device, **options)
    call["x"][3, 7] = torch.nan
    assert run(call).isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("layout", LAYOUTS)
@rows_and_blocks
@few_and_many
def test_any_strides(device, layout, recipe, tokens):
    call = Block(tokens, bias=BF16, **recipe).call(device)
    call["top_k_weights"] = call["top_k_weights"].to(BF16)
    tensors = {name: value for name, value in call.items() if torch.is_tensor(value)}
    check(call | {name: arrange(value, layout) for name, value in tensors.items()})


def test_transposed_stacks_are_views(device):
    call = Block().call(device)
    check(call | {name: call[name].mT.contiguous().mT for name in ("gate_up", "down")})


@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "hidden"])
def test_empty_sizes(device, empty):
    call = Block(**{empty: 0}).call(device)
    assert_same_bits(run(call), torch.zeros_like(call["x"]))


@rows_and_blocks
def test_invariant_tokens_do_not_depend_on_the_batch(device, recipe):
    call = Block(300, **recipe).call(device, accum="invariant")
    few = {name: call[name][5:7] for name in ("x", "top_k_ids", "top_k_weights")}
    assert_same_bits(run(call | few), run(call)[5:7])


def test_gradients_are_refused():
    call = Block().call("cpu")
    call["x"].requires_grad_()
    with pytest.raises(RuntimeError, match="has no gradient"):
        mirgemm.fp8_experts(**call).sum().backward()


def _ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x.double(), "x must be bfloat16, float16 or float32, got torch.float64"),
        ("x", lambda x: x[None], "x must be 2-D, [T, H], got shape [1, 4, 32]"),
        (
            "top_k_ids",
            lambda ids: ids.float(),
            "top_k_ids must be int32 or int64, got torch.float32",
        ),
        ("top_k_ids", lambda ids: ids[1:], "top_k_ids must have shape [4, top_k], got [3, 3]"),
        ("top_k_weights", lambda w: w.T, "top_k_weights must have shape [4, 3], got [3, 4]"),
        ("expert_map", lambda _: _ints(2, 2), "expert_map must be 1-D, got shape [2, 2]"),
        ("expert_map", lambda _: torch.zeros(2), "expert_map must be int32 or int64"),
        ("gate_up", lambda w: w.float(), "gate_up must be float8_e4m3fn or float8_e5m2"),
        ("down", lambda w: w[0], "down must be 3-D, [E, N, K], got shape [32, 16]"),
        ("down", lambda w: w.mT, "down must have shape [E, 32, I] for x of shape [4, 32], with I"),
        ("down", lambda w: w[..., :0], "with I above 0, got [5, 32, 0]"),
        ("gate", lambda _: "none", "gate_up must have shape [5, 16, 32] for down of shape"),
        ("gate", lambda _: "first", 'gate must be "halves", "interleaved" or "none", got "first"'),
        ("down_scale", lambda s: s[1:], "down_scale must have one element, one for each expert"),
        ("down_block", lambda _: (8, 8), "down_scale must have shape [5, 4, 2] for down of shape"),
        ("gate_up_bias", lambda _: normal(32, F32, "cpu"), "gate_up_bias must have shape [5, 32]"),
        (
            "down_input_scale",
            lambda _: torch.ones(5),
            "down_input_scale must be None for a float x",
        ),
        ("act_quant", lambda _: "static", 'act_quant="static" needs gate_up_input_scale, got None'),
        ("activation", lambda _: "relu", 'activation must be "none", "silu", "gelu" or'),
        ("limit", lambda _: 0.0, "limit must be above 0, got 0"),
        ("alpha", lambda _: -1.0, "alpha must be finite and above 0, got -1"),
    ],
)
def test_bad_calls(place, name, change, message):
    call = Block(4, hidden=32, width=16).call("cpu")
    call[name] = change(call.get(name))
    call = {
        key: value.to(place) if torch.is_tensor(value) else value for key, value in call.items()
    }
    with pytest.raises(RuntimeError, match=re.escape(message)):
        mirgemm.fp8_experts(**call)


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_clamp_needs_a_gate(place):
    with pytest.raises(RuntimeError, match="limit, alpha and up_offset need a gate"):
        mirgemm.fp8_experts(**Block(gate="none").call(place, limit=7.0))
