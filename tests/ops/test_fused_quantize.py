"""norm_quantize and gated_quantize, against float64."""

import itertools

import pytest
import torch

import mirgemm
from support.checks import assert_same_bits, check_each
from support.data import BF16, E8M0, F16, F32, FLOATS, LAYOUTS, arrange, normal, scales
from support.fused import ACTIVATIONS, CHECKS
from support.poison import poisoned

both = pytest.mark.parametrize("name", ["norm_quantize", "gated_quantize"])
NAN, INF = float("nan"), float("inf")


def check(name, **call):
    with poisoned():
        results = getattr(mirgemm, name)(**call)
    CHECKS[name](results, call)


def operands(name, shape, dtype, device):
    """All that the operator takes, with rows of very different sizes."""
    first = (normal(shape, F32, device) * normal((*shape[:-1], 1), F32, device).exp()).to(dtype)
    if name == "gated_quantize":
        return {"gate": first, "up": normal(shape, dtype, device)}
    affine = {part: normal(shape[-1:], dtype, device) for part in ("weight", "bias")}
    return {"x": first, "residual": normal(shape, dtype, device), **affine}


def check_shapes(name, shapes, blocks, device):
    def check_case(case):
        index, (shape, block) = case
        norm = {"norm": ("rms", "layer")[index // 2 % 2]} if name == "norm_quantize" else {}
        dtype = F16 if index % 5 == 4 else BF16
        check(name, **operands(name, shape, dtype, device), block=block, **norm)

    check_each(list(enumerate(itertools.product(shapes, blocks))), check_case)


@both
def test_any_shape(device, name):
    shapes = [(1,), (8,), (7, 9), (2, 3, 264), (3, 1031), (0, 16), (4, 0), (2, 0, 8), (2, 40000)]
    check_shapes(name, shapes, [None, (1, 128), (1, 5)], device)


@both
@pytest.mark.cuda
def test_every_way_to_split_rows(name):
    # Clusters of each size, one packet for each thread and four, and the edges of each.
    few = itertools.product((1, 16, 20, 28, 32, 60, 70), (4104, 14336))
    widths = itertools.product((2,), (4096, 8192, 8200, 32768, 32776, 70000))
    many = (300, 4096), (5000, 264), (1100, 1000), (80, 14336), (140, 32768)
    check_shapes(name, [*few, *widths, *many], [None, (1, 128), None], "cuda")


@both
def test_any_block(device, name):
    shapes = [(3, 1000), *[(1100, 1000)] * (device == "cuda")]
    widths = 1, 8, 16, 32, 48, 64, 256, 512, 1000, 2**40
    check_shapes(name, shapes, [(1, width) for width in widths], device)


@both
@pytest.mark.parametrize("rows", ["few", "many"])
def test_any_operand_may_be_absent_or_of_another_type_or_layout(device, name, rows):
    count = 3 if rows == "few" else 1100 if device == "cuda" else 40
    call = operands(name, (count, 1000), BF16, device)
    first, *optional = call
    changes = [{part: None} for part in optional] + [dict.fromkeys(optional)]
    changes += [{part: call[part].to(dtype)} for part in call for dtype in (F16, F32)]
    changes += [{part: arrange(call[part], layout)} for part in call for layout in LAYOUTS[1:]]
    changes += [{part: call[part].to(F32) for part in call}, {first: -call[first].abs()}]
    check_each(range(len(changes)), lambda index: check(name, **call | changes[index]))


@both
@pytest.mark.parametrize("shape", [(3, 264), (2, 9000), (3, 21), (0, 8)], ids=str)
def test_the_options_of_quantize(device, name, shape):
    call = operands(name, shape, BF16, device)
    options = [{"pow2": True}, {"amax_limit": 0.5}, {"block": (1, 32), "pow2": True}]
    options += [{"scale": scales((), "tensor", device, dtype, 0.01)} for dtype in (*FLOATS, E8M0)]
    options += [{"scale": torch.full((1, 1), 0.004, device=device)}]
    check_each(options, lambda each: check(name, **call, **each))


@both
@pytest.mark.parametrize("block", [None, (1, 128)], ids=str)
@pytest.mark.parametrize("cols", [200, 203, 8200])
def test_a_bad_token_stays_visible_and_reaches_no_other(device, name, cols, block):
    call = operands(name, (6, cols), BF16, device)
    clean = getattr(mirgemm, name)(**call, block=block)
    next(iter(call.values()))[1::2, 130] = torch.tensor([NAN, INF, -INF], device=device)
    spoiled = getattr(mirgemm, name)(**call, block=block)
    for actual, expected in zip(spoiled, clean, strict=True):
        assert_same_bits(actual[::2], expected[::2])
    assert spoiled[0][1::2, 130].float().isnan().all()
    assert spoiled[1].isfinite().all()


@both
@pytest.mark.parametrize("block", [None, (1, 128)], ids=str)
@pytest.mark.parametrize("cols", [1000, 1001, 8192])
def test_a_rows_bits_do_not_depend_on_the_batch(device, name, cols, block):
    call = operands(name, (1200 if device == "cuda" else 40, cols), BF16, device)
    options = {"block": block} | ({"norm": "layer"} if name == "norm_quantize" else {})
    whole = getattr(mirgemm, name)(**call, **options)
    for rows in (1, 33):
        few = {part: value[:rows] if value.dim() == 2 else value for part, value in call.items()}
        for actual, expected in zip(getattr(mirgemm, name)(**few, **options), whole, strict=True):
            assert_same_bits(actual, expected[:rows])


@both
def test_zeros_stay_zeros(device, name):
    q, scale, *_ = getattr(mirgemm, name)(torch.zeros(2, 64, dtype=BF16, device=device))
    assert not q.float().any()
    assert (scale == 2.0**-126).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_activation_of_the_halves_of_a_merged_product(device, activation, dtype):
    for rows in (3, 1100 if device == "cuda" else 5):
        gate, up = normal((rows, 2000), dtype, device, 3).chunk(2, -1)
        check("gated_quantize", gate=gate, up=up, activation=activation)


@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("shape", [(3, 5, 264), (1, 4, 9), (3, 1, 16), (4, 300, 1000)], ids=str)
def test_each_batch_may_have_a_weight_and_bias(device, norm, shape):
    batches, _, cols = shape
    x, shared = normal(shape, BF16, device), normal(cols, F32, device)
    weight, bias = normal((batches, 1, 2 * cols), BF16, device).chunk(2, -1)
    for affine in ({"weight": weight, "bias": bias}, {"weight": shared, "bias": bias}):
        check("norm_quantize", x=x, **affine, norm=norm, weight_offset=1.0, eps=0.25)


@pytest.mark.parametrize("cols", [1000, 1001])
def test_a_large_mean_does_not_cancel_the_variance(device, cols):
    x = (normal((3, cols), F32, device) + 500).to(F16)
    check("norm_quantize", x=x, norm="layer")


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [1, 32, 2048])
def test_kernels_that_start_early_wait_for_their_inputs(rows):
    x, weight = normal((rows, 8192), BF16, "cuda"), normal(8192, BF16, "cuda")

    def chain(wait):
        y = x
        for _ in range(10):
            q, scale, _ = wait(mirgemm.norm_quantize(y, weight, residual=x))
            y = wait(mirgemm.dequantize(q, scale))
            y = wait(mirgemm.dequantize(*wait(mirgemm.gated_quantize(y, x))))
        return y

    expected = chain(lambda results: torch.cuda.synchronize() or results)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = chain(lambda results: results)
    for _ in range(3):
        graph.replay()
        assert_same_bits(actual, expected)
