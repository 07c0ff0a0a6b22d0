"""What the passes make of a compiled training step, and that it still computes the same."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import gelu, silu
from torch.utils.checkpoint import checkpoint

from mirgemm import quantize_dual, quantize_model
from mirgemm._fusing.passes import fuse
from support.data import BF16, F32, normal
from support.graphs import Recorder, summary
from support.training import RECIPES, assert_all_near, enabled, step

pytestmark = pytest.mark.usefixtures("fresh_compiler")

K, N = 48, 136
BOUND = 0.06  # a 16-bit rounding that is left out tips many FP8 roundings
FORWARD, BACKWARD = "swiglu_quantize_dual", "swiglu_grad_quantize_dual"


class Mlp(nn.Module):
    def __init__(self, gating=lambda gate, up: silu(gate) * up, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(K, N, bias), nn.Linear(K, N, bias)
        self.down_proj, self.gating = nn.Linear(N, K), gating

    def forward(self, x):
        return self.down_proj(self.gating(self.gate_proj(x), self.up_proj(x)))


def fused_calls(model, device="cpu", dtype=BF16, tokens=(3, 50), **options):
    """Those of the forward and the backward graph, once a step's results have been checked."""
    model, data = model.to(device, dtype), normal((2, *tokens, K), dtype, device)
    recorder = Recorder()
    compiled = torch.compile(model, backend=recorder, fullgraph=True, **options)
    assert_all_near(step(compiled, *data), step(model, *data), BOUND)
    return [
        [name for name in summary(each).split() if "swiglu" in name] for each in recorder.graphs
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_swiglu_and_its_gradients_are_fused(device, recipe):
    assert fused_calls(enabled(Mlp(), recipe), device) == [[FORWARD], [BACKWARD]]


def test_so_are_the_gradients_of_a_frozen_one(device):
    model = Mlp().to(BF16)
    quantize_model(model, "block")
    assert fused_calls(enabled(model, "block"), device) == [[], [BACKWARD]]


def test_also_for_any_number_of_tokens_in_any_order():
    model = enabled(Mlp(lambda gate, up: up * silu(gate)))
    assert fused_calls(model, tokens=(150,), dynamic=True) == [[FORWARD], [BACKWARD]]


def test_each_layer_keeps_its_own_operands_under_autocast():
    with torch.autocast("cpu", BF16):
        calls = fused_calls(enabled(nn.Sequential(Mlp(), Mlp())), dtype=F32, dynamic=True)
    assert calls == [[FORWARD] * 2, [BACKWARD] * 2]


def test_a_checkpointed_swiglu_is_fused():
    class Checkpointed(Mlp):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    forward, backward = fused_calls(enabled(Checkpointed()))
    assert forward == [FORWARD]
    assert sorted(backward) in ([BACKWARD, FORWARD], [BACKWARD])  # PyTorch 2.11 recomputes nothing


def test_gradients_that_a_bias_needs_too_are_stored():
    assert fused_calls(enabled(Mlp(bias=True))) == [[FORWARD], []]


@pytest.mark.parametrize(
    "gating",
    [
        lambda gate, up: gelu(gate) * up,
        lambda gate, up: 2 * silu(gate) * up,
        lambda gate, up: silu(gate) * up[..., :1],
    ],
)
def test_other_gates_are_left(gating):
    assert fused_calls(enabled(Mlp(gating))) == [[], []]


@pytest.mark.parametrize("rows", [32, 4])
def test_gradients_are_fused_only_if_they_are_reshaped_alike(rows):
    def quantized_gradients(gate, up, grad):
        share = gate.sigmoid()
        of_gate, of_up = grad * up * (share * (gate * (share * -1 + 1) + 1)), grad * (gate * share)
        return *quantize_dual(of_gate.reshape(32, -1)), *quantize_dual(of_up.reshape(rows, -1))

    operands = list(normal((3, 4, 8, 16), BF16, "cpu"))
    traced = make_fx(quantized_gradients, tracing_mode="fake")(*operands)
    fuse(traced.graph)
    traced.recompile()
    assert (BACKWARD in traced.code) == (rows == 32)
    assert [t.shape for t in traced(*operands)] == [t.shape for t in quantized_gradients(*operands)]


def test_float32_is_left():
    assert fused_calls(enabled(Mlp()), dtype=F32) == [[], []]


def test_inductor_compiles_it(device):
    model, data = enabled(Mlp(), "block").to(device, BF16), normal((2, 3, 50, K), BF16, device)
    assert_all_near(step(torch.compile(model, fullgraph=True), *data), step(model, *data), BOUND)
