"""What the passes make of a compiled graph, and that it still computes the same."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import gelu, layer_norm, rms_norm, silu

import mirgemm
from mirgemm._fusing import inductor, install_passes
from support.checks import assert_same_bits
from support.data import BF16, E4M3, F16, F32, normal
from support.graphs import Recorder, compiled, our_calls, summary
from support.layers import make_layer

pytestmark = pytest.mark.usefixtures("fresh_compiler")

K = 128
SHAPE = 2, 9, K


def layers(count, form="row", device="cpu", dtype=F32, n=K):
    return [make_layer(form, K, n, device, dtype) for _ in range(count)]


def assert_near(actual, expected):
    """Float32's last bit tips few FP8 roundings. 16 bits, or a GPU's approximations, tip many."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bound = 0.005 if expected.dtype == F32 and expected.is_cpu else 0.06
    assert (actual - expected).float().norm() <= bound * expected.float().norm()


@torch.no_grad()
def fused(function, *args, **options):
    """The calls that a function compiles to, once its results have been checked."""
    results, graph = compiled(function, *args, **options)
    for actual, expected in zip(results, function(*args), strict=True):
        assert_near(actual, expected)
    return summary(graph)


def cubic(x, coefficient=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + coefficient * x**3)))


ACTIVATIONS = [
    silu,
    gelu,
    partial(gelu, approximate="tanh"),
    cubic,
    lambda x: x.sigmoid() * x,
    lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    lambda x: 0.5 * x * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh()),
]


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_an_activation_joins_its_products_however_it_is_spelled(device, dtype):
    gate, up = layers(2, "weight_only", device, dtype)
    xs = [normal(SHAPE, dtype, device) for _ in ACTIVATIONS]

    def each(xs):
        pairs = list(zip(ACTIVATIONS, xs, strict=True))
        return [up(x) * f(gate(x)) for f, x in pairs] + [f(gate(x)) for f, x in pairs]

    assert fused(each, xs).split() == ["fused_mm"] * 2 * len(xs)


def test_nothing_else_is_taken_for_one():
    lookalikes = [
        lambda g, u: silu(silu(g) + 1) * u,
        lambda g, u: (s := silu(g)) * s * u,
        lambda g, u: u * g.sigmoid() * u,
        lambda g, u: g / ((-g).exp() + 2) * u,
        lambda g, u: g / (-g).exp().add(1, alpha=2) * u,
        lambda g, u: g.div((-g).exp() + 1, rounding_mode="floor") * u,
        lambda g, u: g * (1.702 * g).sigmoid() * u,
        lambda g, u: cubic(g, 0.05) * u,
        lambda g, u: g * g.int().float().sigmoid() * u,
        lambda g, u: silu(g[:1]) * u,
        lambda g, u: silu(g) * u[..., :1],
        lambda g, u: silu(g) * (u + 1),
        lambda g, u: silu(g) * u + g,
    ]
    gate, up, down = layers(3)
    xs = [normal(SHAPE, F32, "cpu") for _ in lookalikes]
    calls = fused(lambda: [down(f(gate(x), up(x))) for f, x in zip(lookalikes, xs, strict=True)])
    assert "gated_quantize" not in calls
    assert "fused_mm_quantize" not in calls


@pytest.mark.parametrize(
    ("halves", "expected"),
    [
        (lambda y: y.chunk(2, -1), "fused_mm_quantize mm"),
        (lambda y: y.split([K, K], 2), "fused_mm_quantize mm"),
        (lambda y: (y[..., :K], y[..., K:]), "fused_mm_quantize mm"),
        (lambda y: y.chunk(2, -1)[::-1], "mm gated_quantize mm"),
        (lambda y: (y[..., ::2], y[..., 1::2]), "mm gated_quantize mm"),
    ],
    ids=["chunk", "split", "slices", "up_first", "interleaved"],
)
def test_a_merged_weight_has_the_gates_rows_first(device, halves, expected):
    (both,), (down,) = layers(1, "block", device, n=2 * K), layers(1, "block", device)

    def mlp(x):
        gate, up = halves(both(x))
        return [down(silu(gate) * up)]

    assert fused(mlp, normal(SHAPE, F32, device)) == expected


@pytest.mark.parametrize(
    ("kept", "expected"),
    [("gate", "multi_mm gated_quantize mm"), ("hidden", "fused_mm mm")],
)
def test_a_value_that_something_else_reads_is_still_computed(device, kept, expected):
    gate, up, down = layers(3, device=device)

    def mlp(x):
        values = {"gate": gate(x)}
        values["hidden"] = silu(values["gate"]) * up(x)
        return down(values["hidden"]), values[kept]

    assert fused(mlp, normal(SHAPE, F32, device)) == expected


def llama_norm(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def written_out_layer_norm(x, w):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).square().mean(-1, keepdim=True) + 1e-5) * w + w


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_norm_quantizes_however_it_is_spelled(device, dtype):
    norms = [
        llama_norm,
        written_out_layer_norm,
        lambda x, w: rms_norm(x, (K,)),
        lambda x, w: rms_norm(x, (K,), w, 0.5),
        lambda x, w: (rms_norm(x.float(), (K,)) * (1 + w.float())).type_as(x),
        lambda x, w: x * ((x * x).mean(2, keepdim=True) + 1e-6).pow(-0.5),
        lambda x, w: layer_norm(x, (K,), w, w.flip(0)),
        lambda x, w: layer_norm(x, (K,)) * (1 + x[:, :1]) + x[:, 1:2],
    ]
    (layer,), w = layers(1, "block", device, dtype), normal(K, dtype, device)
    xs = [normal(SHAPE, dtype, device) + 1 for _ in norms]
    calls = fused(lambda: [layer(f(x, w)) for f, x in zip(norms, xs, strict=True)])
    assert calls.split() == ["norm_quantize", "mm"] * len(norms)


def test_nothing_else_is_taken_for_a_norm():
    def over(x, statistic):
        return x * (statistic + 1e-6).rsqrt()

    lookalikes = [
        lambda x: over(x, x.pow(2).mean(1, keepdim=True)),
        lambda x: over(x, x.pow(2).mean((1, 2), keepdim=True)),
        lambda x: over(x, x.pow(2).sum(-1, keepdim=True)),
        lambda x: over(x, x.pow(4).mean(-1, keepdim=True)),
        lambda x: over(x, (2 * x).pow(2).mean(-1, keepdim=True)),
        lambda x: over(x - x.mean(-1, keepdim=True), x.pow(2).mean(-1, keepdim=True)),
        lambda x: over(x - x.mean(-1, keepdim=True), x.var(-1, keepdim=True)),
        lambda x: over(x, x.var(-1, correction=0, keepdim=True)),
        lambda x: layer_norm(x, x.shape[1:]),
        lambda x: rms_norm(x, (K,)) * x,
        lambda x: rms_norm(x, (K,)) * x[0],
        lambda x: rms_norm(x, (K,)) * 2,
        lambda x: rms_norm(x, (K,)).add(x[0, 0], alpha=2),
    ]
    (layer,), xs = layers(1), [normal(SHAPE, F32, "cpu") + 1 for _ in lookalikes]
    calls = fused(lambda: [layer(f(x)) for f, x in zip(lookalikes, xs, strict=True)])
    assert set(calls.split()) == {"mm"}


def test_a_norms_weight_may_depend_on_the_sum():
    first, second = layers(2)

    def block(x):
        total = x + first(x)
        return second(rms_norm(total, (K,)) * total[:, :1]), total

    assert fused(block, normal(SHAPE, F32, "cpu")) == "mm norm_quantize+ mm"


def test_only_a_residual_like_the_result_is_added_by_the_product(device):
    (layer,), x = layers(1, "weight_only", device), normal(SHAPE, F32, device)

    def sums(a, b, c, d):
        return layer(a) + x, layer(b) + x[0], layer(c).add(x, alpha=2), (y := layer(d)) + y

    assert fused(sums, *(x + i for i in range(4))) == "fused_mm+ mm mm mm"


@pytest.mark.parametrize(
    ("rows", "dynamic", "expected"),
    [
        (1, False, "quantize mm norm_quantize+ mm"),
        (8, False, "mm norm_quantize+ mm"),
        (500, False, "mm norm_quantize+ fused_mm+"),
        (8, True, "mm norm_quantize+ fused_mm+"),
    ],
)
def test_the_passes_suit_the_number_of_rows(device, rows, dynamic, expected):
    first, second = layers(2, device=device)

    def block(x):
        x = x + first(x)
        return (x + second(rms_norm(x, [K]))).tanh()

    x = normal((rows, K), F32, device)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    assert fused(block, x) == expected


@pytest.mark.parametrize("form", ["row", "block", "capped", "mx", "static"])
@torch.no_grad()
def test_quantizing_a_few_rows_apart_changes_no_bit(device, form):
    (layer,) = layers(1, form, device, BF16)
    inputs = [normal((*sizes, K), BF16, device) for sizes in [(), (0,), (1, 1), (2, 2)]]
    results, graph = compiled(lambda: [layer(x) for x in inputs])
    assert summary(graph).split() == ["quantize", "mm"] * len(inputs)
    for y, x in zip(results, inputs, strict=True):
        assert_same_bits(y, layer(x))


def test_a_weight_that_comes_from_a_sibling_stays_behind_it():
    first, second = layers(2)

    def chained(x):
        y = first(x)
        options = {"w_scale": second.weight_scale, "bias": y[0, 0], "act_quant": "token"}
        return y, mirgemm.fp8_mm(x, second.weight, **options)

    assert fused(chained, normal(SHAPE, F32, "cpu")) == "quantize mm mm"


def test_invariant_products_are_left_as_they_are():
    (layer,) = layers(1)
    options = {"w_scale": layer.weight_scale, "act_quant": "token", "accum": "invariant"}

    def both(x):
        return layer(x), silu(mirgemm.fp8_mm(x, layer.weight, **options))

    assert fused(both, normal(SHAPE, F32, "cpu")) == "mm mm"


class Block(nn.Module):
    def __init__(self, form, device, dtype=F32):
        super().__init__()
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = layers(
            7, form, device, dtype
        )
        self.weight = nn.Parameter(1 + normal(K, dtype, device) / 4)

    def forward(self, x):
        normed = llama_norm(x, self.weight)
        x = x + self.o(self.q(normed) * self.k(normed).sin() + self.v(normed))
        normed = llama_norm(x, self.weight)
        return [x + self.down(silu(self.gate(normed)) * self.up(normed))]


BY_ROWS = "norm_quantize multi_mm mm norm_quantize+ fused_mm_quantize fused_mm+"


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("row", BY_ROWS),
        ("block", BY_ROWS),
        ("capped", BY_ROWS),
        ("mx", BY_ROWS),
        ("tensor", "multi_mm mm fused_mm fused_mm+"),
        ("weight_only", "multi_mm mm fused_mm fused_mm+"),
        ("static", "mm mm mm mm fused_mm mm fused_mm+"),
    ],
)
def test_a_block_with_each_form_of_layer(device, form, expected):
    assert fused(Block(form, device), normal(SHAPE, F32, device)) == expected


def test_a_fixed_scale_is_applied_by_the_producer(device):
    first, second = layers(2, "static", device)
    calls = fused(lambda x: [second(gelu(first(rms_norm(x, (K,)))))], normal(SHAPE, F32, device))
    assert calls == "norm_quantize fused_mm_quantize mm"


def test_under_autocast_the_residual_stream_stays_float32(device):
    block, x = Block("row", device), normal(SHAPE, F32, device)
    with torch.no_grad(), torch.autocast(device, F16):
        ((y,), graph), (expected,) = compiled(block, x), block(x)
    assert summary(graph) == "norm_quantize multi_mm mm norm_quantize fused_mm_quantize mm"
    assert y.dtype == F32
    assert_near(y.half(), expected.half())


@torch.no_grad()
def test_one_fused_graph_serves_every_batch(device):
    block, recorder = Block("block", device), Recorder()
    run = torch.compile(block, backend=recorder, fullgraph=True, dynamic=True)
    for shape in (2, 9), (3, 2), (5, 300):
        x = normal((*shape, K), F32, device)
        assert_near(run(x)[0], block(x)[0])
    assert list(map(summary, recorder.graphs)) == [BY_ROWS]


def test_gradients_are_those_of_eager_mode(device):
    block, x = Block("row", device), normal(SHAPE, F32, device).requires_grad_()
    inputs, grad = [x, block.weight, block.k.bias, block.up.bias], normal(SHAPE, F32, device)
    results, graph = compiled(block, x)
    assert "norm_quantize+ multi_mm gated_quantize" in summary(graph)
    gradients = (torch.autograd.grad(ys, inputs, grad) for ys in (results, block(x)))
    for actual, expected in zip(*gradients, strict=True):
        assert_near(actual, expected)


@torch.no_grad()
def test_inductor_generates_code_for_a_fused_block(device):
    block, x = Block("block", device), normal(SHAPE, F32, device)
    block.k.bias = block.down.bias = None

    def twice(x):
        return block(*block(x))

    (y,), (code,) = run_and_get_code(torch.compile(twice, fullgraph=True), x)
    assert_near(y.bfloat16(), twice(x)[0].bfloat16())
    assert code.count("= torch.ops.mirgemm.") == 2 * len(BY_ROWS.split())


class Counting(CustomGraphPass):
    def __init__(self, identity):
        self.identity, self.products = identity, []

    def __call__(self, graph):
        self.products.append(len(our_calls(graph)))

    def uuid(self):
        return self.identity


@pytest.mark.parametrize("wrap", [lambda own: own, lambda own: own.__call__], ids=["pass", "plain"])
def test_a_users_pass_runs_first(wrap):
    own, (first, second) = Counting("own"), layers(2)
    config.post_grad_custom_pre_pass = wrap(own)
    assert fused(lambda x: (first(x), second(x)), normal(SHAPE, F32, "cpu")) == "multi_mm"
    assert own.products == [2]


def test_the_key_of_inductors_caches_follows_both_passes(monkeypatch):
    def key(own):
        config.post_grad_custom_pre_pass = own
        install_passes()
        return getattr(config.post_grad_custom_pre_pass, "uuid", lambda: None)()

    keys = [key(None), key(Counting("a")), key(Counting("b"))]
    monkeypatch.setattr(inductor, "_hash_of_sources", lambda: b"another version")
    assert len({*keys, key(None), None}) == 5
    assert key(Counting(None)) is key(lambda graph: None) is None


def rotated(layer, x, angles):
    """Each of x's first dimension gets the same angles, as heads do."""
    y = layer(x)
    return y * (angles.cos() * 0.5).to(x.dtype)[None] + y.flip(-1) * angles.sin().to(x.dtype)


def stored_shapes(graph):
    calls = graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    return [tuple(node.meta["val"].shape) for node in calls]


@pytest.mark.parametrize(("is_ours", "tables"), [(True, 2), (False, 0)])
@torch.no_grad()
def test_only_a_converted_models_sines_are_stored(is_ours, tables):
    install_passes()
    shape = SHAPE[1:]
    layer = layers(1)[0] if is_ours else nn.Linear(K, K)
    _, graph = compiled(rotated, layer, normal(SHAPE, F32, "cpu"), normal(shape, F32, "cpu"))
    assert stored_shapes(graph) == [shape] * tables


@torch.no_grad()
def test_sines_that_are_read_once_are_not_stored():
    (layer,) = layers(1)
    _, graph = compiled(lambda x: layer(x) * x.sin(), normal(SHAPE, F32, "cpu"))
    assert stored_shapes(graph) == []


@torch.no_grad()
def test_a_slice_of_the_sines_keeps_its_place(device):
    (layer,) = layers(1, device=device, dtype=BF16)

    def function(x, angles):
        table = angles.cos().bfloat16()
        return layer(x) * table[4:].float().to(x.dtype), table

    inputs = normal(SHAPE, BF16, device), normal((SHAPE[1] + 4, K), F32, device)
    assert_near(torch.compile(function, fullgraph=True)(*inputs)[0], function(*inputs)[0])
    assert stored_shapes(compiled(function, *inputs)[1]) == []


def test_stored_sines_serve_any_length_and_have_gradients(device):
    (layer,) = layers(1, device=device)
    function = torch.compile(rotated, fullgraph=True, dynamic=True)
    for tokens in 9, 14:
        x, angles = (normal(shape, F32, device) for shape in [(2, tokens, K), (tokens, K)])
        inputs = x.requires_grad_(), angles.requires_grad_()
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = function(layer, *inputs), rotated(layer, *inputs)
        assert_near(*results)
        for pair in zip(*(torch.autograd.grad(y.sum(), inputs) for y in results), strict=True):
            assert_near(*pair)


def test_a_graph_without_a_layers_product_is_left_alone():
    install_passes()
    q, w = normal(SHAPE, E4M3, "cpu"), normal((K, K), E4M3, "cpu")
    assert fused(lambda: [silu(mirgemm.fp8_mm(q, w))]) == "mm"


def test_asking_for_eager_roundings_turns_the_passes_off():
    (layer,) = layers(1)
    with config.patch(emulate_precision_casts=True):
        assert fused(lambda x: [silu(layer(x))], normal(SHAPE, F32, "cpu")) == "mm"
