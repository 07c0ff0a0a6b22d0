"""torch.vmap over x. test_operators.py maps every other argument too."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import mirgemm
from support.cases import Case
from support.checks import assert_same_bits
from support.data import BF16, E4M3, F32, normal


def layer(device="cpu", **options):
    arguments = Case(1, 24, 200, x=BF16, bias=F32).arguments(device) | options
    return lambda x, x_scale=arguments["x_scale"]: mirgemm.fp8_mm(
        **arguments | {"x": x, "x_scale": x_scale}
    )


@pytest.mark.parametrize("mode", ["none", "token", "group", "tensor"])
@pytest.mark.parametrize("sample", [(200,), (5, 200)], ids=str)
def test_each_sample_is_quantized_on_its_own(device, mode, sample):
    # Either way a sample's bits do not depend on the batch.
    f = layer(device, act_quant=mode, accum="precise" if mode == "tensor" else "invariant")
    samples = [normal(sample, BF16, device, spread) for spread in (1, 1000, 0.001)]
    y = torch.vmap(f, in_dims=1)(torch.stack(samples, 1))
    assert_same_bits(y, torch.stack([f(x) for x in samples]))


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    ("sample", "cells", "block"),
    [
        ((3, 200), (), None),
        ((3, 200), (1, 1, 1), None),
        ((3, 200), (3,), None),
        ((3, 200), (3, 1), None),
        ((3, 200), (3, 2), (1, 128)),
        ((3, 200), (2, 2), (2, 128)),
        ((200,), (1,), None),
        ((200,), (2,), (1, 128)),
    ],
    ids=str,
)
def test_the_scale_of_an_fp8_x_may_be_mapped_or_shared(sample, cells, block, mapped):
    f = layer(x_block=block, accum="invariant")
    x, scales = normal((3, *sample), E4M3, "cpu"), torch.rand(3, *cells) + 0.5
    y = torch.vmap(f, (0, 0))(x, scales) if mapped else torch.vmap(f, (0, None))(x, scales[0])
    assert_same_bits(y, torch.stack([f(x[i], scales[i if mapped else 0]) for i in range(3)]))


def test_nested_maps_make_one_call():
    f, x = layer(act_quant="token"), normal((3, 4, 5, 200), BF16, "cpu")
    graph = make_fx(torch.vmap(torch.vmap(lambda x: f(x))))(x)
    assert sum("mirgemm" in str(node.target) for node in graph.graph.nodes) == 1
    assert_same_bits(graph(x), f(x))


@pytest.mark.parametrize("mode", ["token", "tensor"])
def test_there_may_be_no_samples(mode):
    assert torch.vmap(layer(act_quant=mode))(normal((0, 5, 200), BF16, "cpu")).shape == (0, 5, 24)


def test_a_call_that_is_bad_for_one_sample_is_refused():
    with pytest.raises(RuntimeError, match="x must have at least 1 dimension"):
        torch.vmap(layer())(normal((200,), BF16, "cpu"))
    with pytest.raises(RuntimeError, match="block must be 1 row high for a 1-D x"):
        torch.vmap(lambda x: mirgemm.quantize(x, (2, 4)))(torch.ones(4, 8))


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles():
    f, x = torch.vmap(layer(act_quant="token")), normal((3, 5, 200), BF16, "cpu")
    assert_same_bits(torch.compile(f, fullgraph=True)(x), f(x))
