"""What a compiled layer makes of the operators before it: a gated activation, or a norm."""

import pytest
import torch
from torch import nn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import gelu, layer_norm, silu

import mirgemm
from mirgemm._fusing.gating import factors_of
from mirgemm._library import ops
from support.checks import assert_same_bits
from support.data import BF16, F16, F32, FLOATS, LAYOUTS, arrange, normal
from support.layers import forward_graph, make_layer, products_in

pytestmark = pytest.mark.usefixtures("fresh_compiler")

K, ROWS = 256, 40


@torch.no_grad()
def factors_in(activation, dtype, *, decomposes=True):
    """The two products of a graph, and the factors that are found in their activation."""
    gate, up = (make_layer("row", K, 48, dtype=dtype) for _ in range(2))
    x = normal((ROWS, K), dtype, "cpu")
    table = select_decomp_table() if decomposes else None
    _, graph = forward_graph(lambda x: activation(gate(x), up(x)), x, decompositions=table)
    return tuple(products_in(graph)), factors_of(graph.output_node().all_input_nodes[0])


@pytest.mark.parametrize("decomposes", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(
    "activation", [lambda g, u: silu(g) * u, lambda g, u: u * silu(g)], ids=["left", "right"]
)
def test_a_gated_activation_is_found(activation, dtype, decomposes):
    products, factors = factors_in(activation, dtype, decomposes=decomposes)
    assert factors == products


def test_halves_of_one_product_are_found():
    def activation(both, _):
        gate, up = both.chunk(2, -1)
        return silu(gate) * up

    _, factors = factors_in(activation, BF16)
    assert [factor.args[1] for factor in factors] == [0, 1]


LOOKALIKES = {
    "gelu": lambda g, u: gelu(g) * u,
    "twice": lambda g, u: silu(silu(g)) * u,
    "sum": lambda g, u: silu(g) + u,
    "square": lambda g, u: (s := silu(g)) * s,
    "crossed": lambda g, u: u * g.sigmoid() * u,
    "other constant": lambda g, u: g / ((-g).exp() + 2) * u,
    "scaled constant": lambda g, u: g / (-g).exp().add(1, alpha=2) * u,
    "broadcast gate": lambda g, u: silu(g[:1]) * u,
    "broadcast up": lambda g, u: silu(g) * u[:, :1],
    "promoted": lambda g, u: silu(g.float()) * u,
    "rounded": lambda g, u: silu(g.to(F16)).to(BF16) * u,
    "not stored": lambda g, u: silu(g) * (u + 1),
}


@pytest.mark.parametrize("decomposes", [False, True])
@pytest.mark.parametrize("name", LOOKALIKES)
def test_nothing_else_is_taken_for_one(name, decomposes):
    assert factors_in(LOOKALIKES[name], BF16, decomposes=decomposes)[1] is None


def check_gated(gate, up, block=None, pow2=False, amax_limit=None):
    q, scale = ops._quantize_gated(gate, up, block, pow2, amax_limit)
    wanted, wanted_scale = mirgemm.quantize(
        silu(gate) * up, block, pow2=pow2, amax_limit=amax_limit
    )
    # SiLU is approximate, as Inductor's is. That can tip a rounding, but seldom.
    torch.testing.assert_close(scale, wanted_scale, rtol=2**-7, atol=0)
    torch.testing.assert_close(q.float(), wanted.float(), rtol=2**-3, atol=2**-9, equal_nan=True)
    assert (q.view(torch.uint8) != wanted.view(torch.uint8)).sum() <= q.numel() // 1000


@pytest.mark.cuda
@pytest.mark.parametrize("block", [None, (1, 128), (1, 32)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(0, 8), (70,), (37, 1), (2, 5, 1001), (9, 14336), (3, 70001)])
def test_factors_are_quantized_as_their_product_is(shape, dtype, block):
    gate, up = (normal(shape, dtype, "cuda") * 3 for _ in range(2))
    check_gated(gate, up, block)
    check_gated(gate, up, block, pow2=True, amax_limit=1.7)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_factor_has_its_own_layout(layout):
    gate, up = (normal((ROWS, 520), BF16, "cuda") for _ in range(2))
    check_gated(arrange(gate, layout), up)
    check_gated(gate, arrange(up, layout))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_gate_gives_its_silu(dtype):
    gate = torch.arange(2**16, device="cuda").to(torch.int16).view(dtype)[:, None]
    q, scale = ops._quantize_gated(gate, torch.ones_like(gate), None, False, None)
    wanted = silu(gate).float()
    wanted = wanted.where(wanted.isfinite(), torch.nan)
    rtol = torch.finfo(dtype).eps * 1.01
    atol = max(torch.finfo(dtype).tiny * rtol, 2**-110)
    torch.testing.assert_close(q.float() * scale, wanted, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_factors_must_be_alike(place):
    up = torch.ones(4, 8, device=place)
    for gate in up[:1], up.T, up.half():
        with pytest.raises(RuntimeError, match="gate must have the dtype and shape of x"):
            ops._quantize_gated(gate, up, None, False, None)


class Mlp(nn.Module):
    def __init__(self, recipe, device, dtype):
        super().__init__()
        self.gate, self.up, self.down = (make_layer(recipe, K, K, device, dtype) for _ in range(3))

    def forward(self, x):
        return self.down(silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("recipe", ["row", "block", "tensor"])
@torch.no_grad()
def test_a_gpu_quantizes_a_gated_activation_in_one_kernel(device, recipe, dynamic):
    mlp, x = Mlp(recipe, device, BF16), normal((2, ROWS, K), BF16, device)
    y, (code,) = run_and_get_code(torch.compile(mlp, fullgraph=True, dynamic=dynamic), x)
    assert (y - mlp(x)).norm() < 0.03 * y.norm()
    is_fused = device == "cuda" and recipe != "tensor"
    assert code.count("= torch.ops.mirgemm._quantize_gated") == is_fused


def test_gradients_pass_through_a_gated_activation(device):
    mlp, x = Mlp("row", device, F32), normal((ROWS, K), F32, device).requires_grad_()
    grad = normal((ROWS, K), F32, device)
    (actual,) = torch.autograd.grad(torch.compile(mlp, fullgraph=True)(x), x, grad)
    (expected,) = torch.autograd.grad(mlp(x), x, grad)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_an_activation_that_changed_is_not_made_from_its_factors(device):
    mlp, x = Mlp("row", device, F32), normal((ROWS, K), F32, device)

    def changed(x):
        gate = mlp.gate(x)
        hidden = silu(gate) * mlp.up(x)
        gate.zero_()
        before = mlp.down(hidden)
        hidden[0] = 1
        return before, mlp.down(hidden)

    with torch.no_grad():
        before, after = torch.compile(changed, backend="aot_eager", fullgraph=True)(x)
        assert (before - mlp(x)).norm() < 0.01 * before.norm()
        assert_same_bits(after[0], mlp.down(torch.ones(ROWS, K, device=device))[0])


def rms_norm(x):
    wide = x.float()
    return 2 * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@pytest.mark.parametrize(
    ("between", "stored"),
    [(rms_norm, 2), (lambda x: layer_norm(x, (K,), x[0], x[1]), 2), (silu, 0)],
    ids=["rms_norm", "layer_norm", "no_norm"],
)
@torch.no_grad()
def test_the_residual_stream_is_stored_before_a_norm(between, stored):
    layer = make_layer("block", K, K, dtype=BF16)

    def blocks(x):
        for _ in range(3):
            x = x + layer(between(x))
        return x

    x = normal((ROWS, K), BF16, "cpu")
    _, graph = forward_graph(blocks, x, decompositions=select_decomp_table())
    marked = [node for node in graph.nodes if node.meta.get("inductor_realize_to_strides")]
    assert [node.args[1].target for node in marked] == [ops.fp8_mm.default] * stored
