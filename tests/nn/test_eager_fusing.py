"""A converted model's MLPs and norms are fused in eager mode, but only where that is safe."""

import contextlib
import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

import mirgemm
from support.checks import assert_same_bits
from support.graphs import called, compiled, summary

K = 128


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Linear(2 * K, K)
        self.gate_proj, self.up = nn.Linear(K, 2 * K), nn.Linear(K, 2 * K)
        self.act, self.is_gated = nn.SiLU(), True

    def forward(self, x):
        hidden = self.act(self.gate_proj(x))
        return self.down(hidden * self.up(x) if self.is_gated else hidden)


class Norm(nn.Module):
    def __init__(self, offset=0.0):
        super().__init__()
        self.weight, self.eps, self.offset = nn.Parameter(torch.randn(K) / 64), 1e-6, offset

    def _normalized(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return (self._normalized(x.float()) * (self.offset + self.weight.float())).type_as(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = Norm(1.0), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def converted(module, recipe="row", device="cpu"):
    mirgemm.quantize_model(module.to(device).eval(), recipe, include="*")
    return module


def calls_of(module, x=None, context=torch.no_grad):
    """What a call runs, once its result has been held against that of the module's own code."""
    weight = next(module.parameters())
    x = torch.randn(2, 5, K).to(weight.device, weight.dtype) if x is None else x
    with context():
        module(x)  # which traces it, if the dtype is new
        with called() as calls:
            y = module(x)
        with register_module_forward_hook(lambda *_: None):
            expected = module(x)
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    bound = 0.005 if y.dtype == torch.float32 and y.is_cpu else 0.06
    assert (y - expected).norm() <= bound * expected.norm()
    return " ".join(calls)


FUSED, PLAIN = "fused_mm_quantize mm", "mm mm mm"


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("recipe", ["row", "block", "tensor", "weight_only"])
def test_a_gated_mlp_is_two_calls(device, recipe, context):
    expected = FUSED if recipe in ("row", "block") else "fused_mm mm"
    assert calls_of(converted(Mlp(), recipe, device), context=context) == expected


def test_a_sequence_of_layers(device):
    layers = nn.Linear(K, 64), nn.GELU("tanh"), nn.Dropout(), nn.Linear(64, 8)
    assert calls_of(converted(nn.Sequential(*layers), device=device)) == FUSED


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_block_and_its_parts_follow_a_cast(device, dtype):
    block = converted(Block(), device=device).to(dtype)
    assert calls_of(block) == "norm_quantize fused_mm_quantize fused_mm"
    assert calls_of(block.norm) == "rms_norm"
    for shape in (K,), (0, K), (2, 1, 3, K):
        assert calls_of(block.mlp, torch.randn(shape).to(device, dtype)) == FUSED


def test_a_model_without_fp8_layers_is_left_alone():
    mirgemm.quantize_model(block := Block().eval(), skip="*")
    assert calls_of(block) == ""


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def wrap_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


CHANGES = {
    "hook": lambda m: m.up.register_forward_hook(lambda _, x, y: 2 * y),
    "pre_hook": lambda m: m.down.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "hook_on_activation": lambda m: m.act.register_forward_hook(lambda _, x, y: 2 * y),
    "hook_on_itself": lambda m: m.register_forward_hook(lambda _, x, y: 2 * y),
    "forward": wrap_forward,
    "forward_of_layer": lambda m: wrap_forward(m.up),
    "activation": lambda m: setattr(m, "act", nn.ReLU()),
    "wrapped_layer": lambda m: setattr(m, "up", nn.Sequential(m.up, Doubled()).eval()),
    "float_layer": lambda m: setattr(m, "up", nn.Linear(K, 2 * K).eval()),
    "recipe": lambda m: setattr(m, "up", mirgemm.Fp8Linear(K, 2 * K, recipe="tensor").eval()),
    "bias": lambda m: setattr(m.up, "bias", None),
    "setting": lambda m: setattr(m, "is_gated", False),
    "parametrization": lambda m: parametrize.register_parametrization(m.up, "weight", Doubled()),
    "training": lambda m: m.act.train(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name):
    mlp = converted(Mlp())
    assert calls_of(mlp) == FUSED
    CHANGES[name](mlp)
    assert "fused" not in calls_of(mlp)


@pytest.mark.parametrize("kind", [Mlp, nn.SiLU, mirgemm.Fp8Linear])
def test_a_patched_class_takes_effect(kind, monkeypatch):
    mlp, forward = converted(Mlp()), kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: 2 * forward(self, x))
    assert calls_of(mlp) == PLAIN


def test_new_values_and_a_removed_hook_keep_it_fused():
    mlp = converted(Mlp())
    mlp.up.register_forward_hook(print).remove()
    mlp.down.requantize_(torch.randn(K, 2 * K))
    mlp.gate_proj = mirgemm.Fp8Linear(K, 2 * K).eval()
    assert calls_of(mlp) == FUSED


def test_a_longer_sequence_takes_effect():
    layers = converted(nn.Sequential(nn.Linear(K, K), nn.SiLU()))
    assert (calls_of(layers), calls_of(layers.append(Doubled().eval()))) == ("fused_mm", "mm")


@pytest.mark.parametrize(
    "context",
    [
        torch.enable_grad,
        forward_ad.dual_level,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
        lambda: FlopCounterMode(display=False),
        lambda: register_module_forward_hook(lambda *_: None),
    ],
    ids=["grad", "tangents", "autocast", "function_mode", "dispatch_mode", "global_hook"],
)
def test_only_plain_inference_is_fused(context):
    mlp = converted(Mlp())
    with torch.no_grad(), context():
        assert "fused" not in calls_of(mlp, context=contextlib.nullcontext)


SEEN = []
FACTOR = 1.0


def remembers(self, x):
    self.last = x
    return F.silu(self.up(x))


def reports(self, x):
    SEEN.append(x)
    return F.silu(self.up(x))


def writes_to_its_input(self, x):
    x *= 2
    return F.silu(self.up(x))


def swallows_an_error(self, x):
    try:
        x = x.relu()
    except:  # noqa: E722
        x = x * 1
    return F.silu(self.up(x))


@pytest.mark.parametrize(
    "forward",
    [
        remembers,
        reports,
        writes_to_its_input,
        swallows_an_error,
        lambda self, x: F.silu(self.up(x)) * FACTOR,
        lambda self, x: F.silu(self.up(x)) * self.settings["factor"],
        lambda self, x: F.silu(self.up(x)) if x.shape[0] == 2 else x,
        lambda self, x: F.silu(self.up(x)) if not torch.is_inference_mode_enabled() else x,
        lambda self, x: F.silu(self.up(x)) * x.mean(1, keepdim=True),
    ],
)
def test_a_forward_that_does_more_than_compute_is_neither_fused_nor_run(forward):
    module = type("Odd", (nn.Module,), {"forward": forward})()
    module.up, module.settings = nn.Linear(K, K), {"factor": 1.0}
    converted(module)
    assert not SEEN
    assert not hasattr(module, "last")
    with torch.no_grad(), called() as calls:
        module(torch.randn(2, 5, K))
    SEEN.clear()
    assert calls == ["mm"]


@pytest.mark.parametrize(
    ("duplicate", "expected"),
    [
        (copy.deepcopy, FUSED),
        (copy.copy, PLAIN),
        (lambda module: pickle.loads(pickle.dumps(module)), PLAIN),
    ],
    ids=["deepcopy", "copy", "pickle"],
)
def test_a_copy_runs_by_itself(duplicate, expected):
    mlp = converted(Mlp())
    clone = duplicate(mlp)
    assert calls_of(mlp) == FUSED
    del mlp
    assert calls_of(clone) == expected


def test_a_replica_runs_by_itself():
    block = converted(Block())
    replica, x = block.norm._replicate_for_data_parallel(), torch.randn(3, K)
    replica.weight = -torch.ones(K)
    with torch.no_grad():
        assert not replica(x).any()


def test_a_pickle_holds_nothing_of_it():
    block, file = converted(Block()), io.BytesIO()
    assert b"mirgemm._" not in pickle.dumps(block)
    torch.save(block, file)
    file.seek(0)
    with torch.serialization.safe_globals([Block, Norm, Mlp, nn.SiLU, mirgemm.Fp8Linear]):
        assert type(torch.load(file, weights_only=True)) is Block


def test_a_module_is_freed_without_the_collector():
    mlp = converted(Mlp())
    calls_of(mlp)
    gc.disable()
    try:
        weight = weakref.ref(mlp.up._parameters["weight"])
        del mlp
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_compilers_get_the_modules_own_code():
    block, x = converted(Block()), torch.randn(2, 5, K)
    for function in block, lambda x: block(x):
        assert summary(compiled(function, x)[1]) == "norm_quantize fused_mm_quantize fused_mm+"
    for strict in False, True:
        program = torch.export.export(block, (x,), strict=strict)
        assert summary(program.graph) == PLAIN
    assert_same_bits(program.module()(x), block.train()(x))
