"""The fake kernels agree with the real ones, and leave dynamic sizes dynamic."""

import itertools
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import mirgemm
from support.cases import BLOCKS, Case
from support.checks import check_each
from support.data import BF16, E4M3, F32, FLOATS, FP8S, LAYOUTS, SCALE_DTYPES, normal, scale_shape
from support.sketch import Sketch, agreed_outcome


class RandomCalls:
    """Draws calls whose arguments are each plausible, and which together are often illegal."""

    def __init__(self):
        self.draw = random.Random(0).choice

    def rarely(self, value, usual=None):
        return self.draw([value] + [usual] * 7)

    def size(self):
        return self.draw([0, 1, 1, 2, 3, 5])

    def shape(self):
        return tuple(self.size() for _ in range(self.draw([1, 2, 2, 3])))

    def tensor(self, shape, dtypes):
        return Sketch(self.rarely(self.shape(), shape), self.draw(dtypes), self.draw(LAYOUTS))

    def block(self):
        return self.draw([1, 1, 2]), self.draw([1, 2, 4])

    def scale(self, shape):
        form = self.draw([None, "tensor", "row", self.block()])
        block = form if isinstance(form, tuple) else self.rarely(self.block())
        return self.tensor(scale_shape(shape, form), SCALE_DTYPES) if form else None, block

    def fp8_mm(self):
        x = self.tensor(self.shape(), FP8S + FLOATS)
        w = self.tensor((self.size(), x.shape[-1]), (E4M3, *FP8S))
        act_quant = self.draw(["none", "token", "group", "tensor", "static"])
        x_scale, x_block = self.scale(x.shape)
        if x.dtype in FP8S:
            act_quant = self.rarely(act_quant, "none")
        elif act_quant != "static":
            x_scale, x_block = self.rarely(x_scale), self.draw([x_block, None])
        w_scale, w_block = self.scale(w.shape)
        return {
            "x": x,
            "w": w,
            "x_scale": x_scale,
            "w_scale": w_scale,
            "bias": self.draw([None, self.tensor(w.shape[:1], FLOATS)]),
            "x_block": x_block,
            "w_block": w_block,
            "w_scale_divides": self.rarely(True, False),
            "act_quant": act_quant,
            "act_pow2": self.rarely(True, False),
            "act_amax_limit": self.rarely(2.0),
            "out_dtype": self.draw([None, *FLOATS]),
            "accum": self.draw(["precise", "fast", "invariant"]),
        }

    def quantize(self):
        x = self.tensor(self.shape(), FLOATS)
        scale, block = self.scale(x.shape)
        return {
            "x": x,
            "block": block,
            "scale": self.draw([scale, None]),
            "per_tensor": self.rarely(True, False),
            "dtype": self.draw([None, *FP8S]),
            "pow2": self.rarely(True, False),
            "amax_limit": self.rarely(2.0),
        }

    def dequantize(self):
        q = self.tensor(self.shape(), FP8S)
        scale, block = self.scale(q.shape)
        return {"q": q, "scale": scale, "block": block, "dtype": self.draw([None, *FLOATS])}


@pytest.mark.parametrize(
    ("name", "count"), [("fp8_mm", 400), ("quantize", 150), ("dequantize", 150)]
)
def test_random_calls_have_the_same_outcome(device, name, count):
    draw = getattr(RandomCalls(), name)
    outcomes = []
    check_each(
        [draw() for _ in range(count)],
        lambda arguments: outcomes.append(agreed_outcome(name, arguments, device)),
    )
    refused = sum(isinstance(outcome, str) for outcome in outcomes)
    assert count / 10 < refused < count * 3 / 4


def samples(device):
    ops = torch.ops.mirgemm
    x = normal((2, 5, 200), BF16, device).mT.contiguous().mT
    q, scale = mirgemm.quantize(x, (2, 128))
    return {
        "rows": (ops.fp8_mm, Case(5, 24, 200, bias=F32, x_layout="transposed").arguments(device)),
        "blocks": (ops.fp8_mm, Case(5, 24, 200, batch=(2,), **BLOCKS).arguments(device)),
        "token": (ops.fp8_mm, Case(5, 24, 200, x=BF16).arguments(device) | {"act_quant": "token"}),
        "quantize": (ops.quantize, {"x": x, "block": (2, 128)}),
        "quantize by a scale": (ops.quantize, {"x": x, "block": (2, 128), "scale": scale}),
        "dequantize": (ops.dequantize, {"q": q, "scale": scale, "block": (2, 128)}),
    }


@pytest.mark.parametrize(
    "sample", ["rows", "blocks", "token", "quantize", "quantize by a scale", "dequantize"]
)
def test_opcheck(device, sample, monkeypatch):
    # The schema test looks for mutation with allclose, which has no FP8 kernels.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **kw: allclose(a.float(), b.float(), **kw))
    operator, arguments = samples(device)[sample]
    results = torch.library.opcheck(operator.default, (), arguments)
    assert set(results.values()) == {"SUCCESS"}


def through_every_operator(x, w, block):
    q, scale = mirgemm.quantize(x, block)
    again, _ = mirgemm.quantize(mirgemm.dequantize(q, scale, block), block, scale)
    return mirgemm.fp8_mm(again, w, scale if block else scale.squeeze(-1), x_block=block)


@pytest.mark.parametrize("block", [None, (1, 128)], ids=str)
def test_a_dynamic_m_gets_no_guard(block):
    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    x = mode.from_tensor(torch.zeros(7, 3, 256), static_shapes=False)
    w = mode.from_tensor(torch.zeros(24, 256, dtype=E4M3), static_shapes=True)
    with mode:
        torch._check(x.shape[-1] == 256)
        before = list(shapes.guards)
        y = through_every_operator(x, w, block)
    assert shapes.guards == before
    assert str(y.shape) == str(torch.Size([*x.shape[:-1], 24]))


@pytest.mark.parametrize("block", [None, (1, 128), (128, 128)], ids=str)
def test_m_may_depend_on_data(block):
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        x = torch.zeros(9, 256)[torch.zeros(9, dtype=torch.bool)]
        y = through_every_operator(x, torch.zeros(24, 256, dtype=E4M3), block)
    assert str(y.shape) == str(torch.Size([x.shape[0], 24]))


def test_two_data_dependent_sizes_are_compared_at_run_time():
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        m, cells = (torch.zeros(9).nonzero().shape[0] for _ in range(2))
        x, w = (torch.zeros(rows, 16, dtype=E4M3) for rows in (m, 8))
        mirgemm.fp8_mm(x, w, torch.ones(cells, 1))
    conditions = itertools.chain(*shapes.deferred_runtime_asserts.values())
    assert any(len(condition.expr.free_symbols) == 2 for condition in conditions)
