"""Bad calls are refused with one and the same message on real, meta and fake tensors."""

import re

import pytest
import torch
from torch._subclasses import FakeTensorMode

import mirgemm
from support.data import BF16, E4M3, E5M2, E8M0, F16, F32
from support.sketch import Sketch, agreed_outcome

F64, NAN = torch.float64, float("nan")
ONE = Sketch(())


def weight_only(**changes):
    return "fp8_mm", {"x": Sketch((1, 128), BF16), "w": Sketch((64, 128), E4M3), **changes}


def fp8_x(**changes):
    return weight_only(**{"x": Sketch((4, 128), E4M3), **changes})


def grouped(**changes):
    operands = {"x": Sketch((4, 128), BF16), "w": Sketch((3, 64, 128), E4M3)}
    return "fp8_grouped_mm", {**operands, "offsets": Sketch((3,), torch.int32), **changes}


def quantize(**changes):
    return "quantize", {"x": Sketch((4, 128), BF16), **changes}


def dequantize(**changes):
    return "dequantize", {"q": Sketch((4, 128), E4M3), **changes}


def tiled(a=(4, 16), b=(8, 16), **changes):
    a, b = (Sketch(value) if type(value) is tuple else value for value in (a, b))
    return "tiled_mm", {"a": a, "b": b, **changes}


def multi(**changes):
    w = [Sketch((64, 128), E4M3), Sketch((8, 128), E4M3)]
    lists = {"w": w, "x_scale": None, "w_scale": [], "bias": []}
    return "fp8_multi_mm", weight_only(**lists | changes)[1]


def fused(**changes):
    return "fp8_fused_mm_quantize", weight_only(**changes)[1]


def norm(**changes):
    return "norm_quantize", {"x": Sketch((2, 4, 128), BF16), **changes}


def gated(**changes):
    return "gated_quantize", {"gate": Sketch((4, 128), BF16), **changes}


UP = Sketch((64, 128), E4M3)

# Each call, and its message, in which * stands for any text.
BAD_CALLS = [
    (multi(w=[]), "w must hold at least one weight, got none"),
    (multi(w=[UP, Sketch((8, 64), E4M3)]), "x must have shape [..., 64] for w[1] of shape *"),
    (multi(w_scale=[ONE]), "w_scale must be empty or have the length of w, 2, got 1"),
    (multi(w_scale=[ONE, None], w_scale_divides=True), "w_scale_divides=True needs w_scale[1], *"),
    (multi(bias=[None, Sketch((64,))]), "bias[1] must have shape [8], got [64]"),
    (fused(up=Sketch((8, 128), E4M3)), "up must have the shape of w, [64, 128], got [8, 128]"),
    (fused(up=UP, merged=True), "up must be None with merged=True, got shape [64, 128]"),
    (fused(up=UP, up_bias=Sketch((8,))), "up_bias must have shape [64], got [8]"),
    (fused(up_scale=ONE), "up_scale needs up, got None"),
    (fused(w=Sketch((7, 128), E4M3), merged=True), "w must have an even number of rows *[7, 128]"),
    (fused(merged=True, residual=Sketch((1, 64))), "residual must have shape [1, 32], got [1, 64]"),
    (fused(activation="relu"), 'activation must be "none", *, got "relu"'),
    (fused(out_block=(2, 128)), "out_block must be [1, k] with k above 0, got [2, 128]"),
    (fused(out_scale=ONE, out_pow2=True), "out_pow2 must be False with a given scale, got True"),
    (norm(x=None, scale=ONE), "x must be a tensor, got None"),
    (norm(weight=Sketch((2, 128))), "weight must have shape [128] or [2, 1, 128] *, got [2, 128]"),
    (norm(eps=NAN), "eps must be at least 0, got nan"),
    (norm(weight_offset=1.0), "weight_offset must be 0 without weight, got 1"),
    (norm(norm="group"), 'norm must be "rms" or "layer", got "group"'),
    (gated(up=Sketch((4, 128), E4M3)), "up must be *float32, got torch.float8_e4m3fn"),
    (gated(scale=Sketch((4,))), "scale must have one element, got shape [4]"),
    (weight_only(x=None), "x must be a tensor, got None"),
    (weight_only(w=None), "w must be a tensor, got None"),
    (quantize(x=None, scale=ONE), "x must be a tensor, got None"),
    (dequantize(q=None, scale=ONE), "q must be a tensor, got None"),
    (weight_only(x=Sketch((1, 128), F64)), "x must be *float32, got torch.float64"),
    (weight_only(x=Sketch((1, 128), E8M0)), "x must be *, got torch.float8_e8m0fnu"),
    (weight_only(w=Sketch((64, 128), BF16)), "w must be *float8_e5m2, got torch.bfloat16"),
    (weight_only(w=Sketch((64, 128), torch.uint8)), "w must be *, got torch.uint8"),
    (weight_only(w=Sketch((64, 128), torch.float8_e4m3fnuz)), "w must be *e4m3fnuz"),
    (weight_only(out_dtype=E4M3), "out_dtype must be *, got torch.float8_e4m3fn"),
    (weight_only(out_dtype=F64), "out_dtype must be *, got torch.float64"),
    (weight_only(x=Sketch((), BF16)), "x must have at least 1 dimension, got shape []"),
    (weight_only(w=Sketch((128,), E4M3)), "w must be 2-D*, got shape [128]"),
    (weight_only(w=Sketch((2, 64, 128), E4M3)), "w must be 2-D*, got shape [2, 64, 128]"),
    (weight_only(w=Sketch((128, 64), E4M3)), "x must have shape [..., 64] *, got [1, 128]"),
    (weight_only(x=Sketch((0, 127), BF16)), "x must have shape [..., 128] *, got [0, 127]"),
    (weight_only(x=Sketch((2**31, 128), BF16)), "x must have fewer than 2^31 *[2147483648, 128]"),
    (weight_only(x=Sketch((2**16, 2**15, 128), BF16)), "x must have fewer than 2^31 *"),
    (weight_only(w=Sketch((2**31, 128), E4M3)), "w must have fewer than 2^31 *"),
    (weight_only(x=Sketch((1, 2**31), F16), w=Sketch((1, 2**31), E4M3)), "x must have fewer *"),
    (weight_only(bias=Sketch((64,), E4M3)), "bias must be *, got torch.float8_e4m3fn"),
    (weight_only(bias=Sketch((63,))), "bias must have shape [64], got [63]"),
    (weight_only(bias=Sketch((1, 64))), "bias must have shape [64], got [1, 64]"),
    (weight_only(bias=ONE), "bias must have shape [64], got []"),
    # The scale of w.
    (weight_only(w_scale=Sketch((), F64)), "w_scale must be *e8m0fnu, got torch.float64"),
    (weight_only(w_scale=Sketch((128,))), "w_scale must have one element, or *, got [128]*"),
    (weight_only(w_scale=Sketch((1, 64))), "w_scale must have one element, or *, got [1, 64]*"),
    (weight_only(w_scale=Sketch((0,))), "w_scale must have one element, or *, got [0]*"),
    (weight_only(w_scale=Sketch((2, 4))), "w_scale * got [2, 4]; * needs w_block"),
    (weight_only(w_scale=Sketch((3, 4)), w_block=(32, 32)), "w_scale * [2, 4] *, got [3, 4]"),
    (weight_only(w_scale=Sketch((2, 3)), w_block=(32, 32)), "w_scale * [2, 4] *, got [2, 3]"),
    (weight_only(w_scale=Sketch((4, 2)), w_block=(32, 32)), "w_scale * [2, 4] *, got [4, 2]"),
    (weight_only(w_scale=ONE, w_block=(128, 128)), "w_scale must have shape [1, 1] *, got []"),
    (weight_only(w_block=(32, 32)), "w_block needs w_scale, got None"),
    (weight_only(w_scale=ONE, w_block=(0, 32)), "w_block must be two positive sizes, got [0, 32]"),
    (weight_only(w_scale=ONE, w_block=(1, -1)), "w_block must be two positive *, got [1, -1]"),
    (weight_only(w_scale=ONE, w_block=(128,)), "w_block must be two positive *, got [128]"),
    (weight_only(w_scale=ONE, w_block=()), "w_block must be two positive *, got []"),
    (weight_only(w_scale=ONE, w_block=(1, 1, 1)), "w_block must be two positive *, got [1, 1, 1]"),
    (weight_only(w_scale_divides=True), "w_scale_divides=True needs w_scale, got None"),
    # The scale of an FP8 x.
    (fp8_x(x_scale=Sketch((64,))), "x_scale must have one element, or *, got [64]*"),
    (fp8_x(x_scale=Sketch((4, 2))), "x_scale * needs x_block"),
    (fp8_x(x_scale=Sketch((4,), torch.int32)), "x_scale must be *, got torch.int32"),
    (fp8_x(x_block=(1, 64)), "x_block needs x_scale, got None"),
    (fp8_x(x_scale=Sketch((2, 4)), x_block=(1, 64)), "x_scale * [4, 2] *, got [2, 4]"),
    (fp8_x(x=Sketch((2, 3, 128), E4M3), x_scale=Sketch((6,))), "x_scale * (shape [2, 3]*"),
    (
        fp8_x(x=Sketch((2, 4, 128), E4M3), x_scale=Sketch((2, 2, 1)), x_block=(2, 128)),
        "x_block must be 1 row high unless x is 2-D, got [2, 128] *",
    ),
    (
        fp8_x(x=Sketch((128,), E4M3), x_scale=Sketch((1,)), x_block=(2, 128)),
        "x_block must be 1 row high for a 1-D x, got [2, 128]",
    ),
    # Modes.
    (weight_only(act_quant="row"), 'act_quant must be "none", * or "static", got "row"'),
    (weight_only(accum="exact"), 'accum must be "precise", * got "exact"'),
    (weight_only(act_quant="tensor", accum="invariant"), 'accum must not be "invariant" *'),
    (fp8_x(act_quant="token"), 'act_quant must be "none" for an FP8 x, got "token"'),
    *(
        (
            weight_only(w=Sketch((64, 128), E5M2), act_quant=mode),
            f'act_quant * float8_e5m2 w, got "{mode}"*weight-only*call quantize*',
        )
        for mode in ("token", "group", "tensor", "static")
    ),
    *(
        (weight_only(x_scale=ONE, act_quant=mode), f'x_scale must be None *"{mode}", got shape []')
        for mode in ("none", "token", "group", "tensor")
    ),
    *(
        (
            weight_only(x_block=(1, 32), act_quant=mode),
            f'x_block must be None *"{mode}", got [1, 32]',
        )
        for mode in ("none", "token", "tensor", "static")
    ),
    (weight_only(act_quant="group", x_block=(2, 32)), "x_block must be 1 row high *, got [2, 32]"),
    (weight_only(act_quant="group", x_block=(1, 0)), "x_block must be two positive *, got [1, 0]"),
    (weight_only(act_quant="static"), 'act_quant="static" needs x_scale, got None'),
    (weight_only(act_quant="static", x_scale=Sketch((2,))), "x_scale must have one element *[2]"),
    (weight_only(act_quant="static", x_scale=Sketch((), F64)), "x_scale must be *float64"),
    (weight_only(act_pow2=True), 'act_pow2 must be False with act_quant="none", got True'),
    (weight_only(act_quant="static", x_scale=ONE, act_pow2=True), "act_pow2 must be False *"),
    (weight_only(act_amax_limit=1200.0), "act_amax_limit must be None *, got 1200"),
    (weight_only(act_quant="static", x_scale=ONE, act_amax_limit=0.5), "act_amax_limit *got 0.5"),
    (weight_only(act_quant="token", act_amax_limit=0.0), "act_amax_limit must be above 0, got 0"),
    # What fp8_grouped_mm does not share with fp8_mm.
    (grouped(offsets=None), "offsets must be a tensor, got None"),
    (grouped(offsets=Sketch((3,))), "offsets must be int32 or int64, got torch.float32"),
    (grouped(offsets=Sketch((3,), torch.int16)), "offsets must be *, got torch.int16"),
    (grouped(offsets=Sketch((4,), torch.int32)), "offsets must have shape [3], *, got [4]"),
    (grouped(offsets=Sketch((3, 1), torch.int64)), "offsets must have shape [3], *, got [3, 1]"),
    (grouped(offsets=Sketch((), torch.int64)), "offsets must have shape [3], *, got []"),
    (grouped(x=Sketch((128,), BF16)), "x must be 2-D, [T, K], got shape [128]"),
    (grouped(x=Sketch((3, 4, 128), BF16)), "x must be 2-D, [T, K], got shape [3, 4, 128]"),
    (grouped(w=Sketch((64, 128), E4M3)), "w must be 3-D, [E, N, K], got shape [64, 128]"),
    (grouped(w=Sketch((3, 128, 64), E4M3)), "x must have shape [T, 64] *, got [4, 128]"),
    (grouped(x=Sketch((2**31, 128), BF16)), "x must have fewer than 2^31 *"),
    (grouped(w=Sketch((2**31, 1, 128), E4M3)), "w must have fewer than 2^31 experts, *"),
    (grouped(w=Sketch((3, 2**31, 128), E4M3)), "w must have fewer than 2^31 *"),
    (grouped(bias=Sketch((64,))), "bias must have shape [3, 64], got [64]"),
    (grouped(w_scale=Sketch((64,))), "w_scale * each expert (shape [3] or [3, 1, 1])* got [64]*"),
    (grouped(w_scale=Sketch((3, 1))), "w_scale * each row of w (shape [3, 64]* got [3, 1]*"),
    (grouped(w_scale=Sketch((3,), F64)), "w_scale must be *, got torch.float64"),
    (grouped(w_scale=Sketch((3, 2, 4))), "w_scale * needs w_block"),
    (grouped(w_scale=Sketch((2, 4)), w_block=(32, 32)), "w_scale * [3, 2, 4] *, got [2, 4]"),
    (grouped(x=Sketch((4, 128), E4M3), x_scale=Sketch((3,))), "x_scale * row of x *, got [3]*"),
    (
        grouped(act_quant="static", x_scale=Sketch((4,))),
        "x_scale must have one element, or one for each expert (shape [3]), *, got shape [4]",
    ),
    (grouped(act_quant="static", x_scale=Sketch((3,), F64)), "x_scale must be *float64"),
    # quantize and dequantize.
    (quantize(x=Sketch((4, 128), E4M3)), "x must be *, got torch.float8_e4m3fn"),
    (quantize(x=ONE), "x must have at least 1 dimension, got shape []"),
    (quantize(x=Sketch((2**31,), F32)), "x must have fewer than 2^31 *"),
    (quantize(dtype=BF16), "dtype must be *float8_e5m2, got torch.bfloat16"),
    (quantize(block=(1, 0)), "block must be two positive sizes, got [1, 0]"),
    (
        quantize(x=Sketch((128,)), block=(2, 64)),
        "block must be 1 row high for a 1-D x, got [2, 64]",
    ),
    (quantize(block=(1, 64), per_tensor=True), "block must be None with per_tensor=True, *[1, 64]"),
    (quantize(scale=ONE, per_tensor=True), "per_tensor must be False with a given scale, got True"),
    (quantize(scale=ONE, pow2=True), "pow2 must be False with a given scale, got True"),
    (quantize(scale=ONE, amax_limit=1e10), "amax_limit must be None *, got 1e+10"),
    (quantize(amax_limit=-1.5), "amax_limit must be above 0, got -1.5"),
    (quantize(amax_limit=NAN), "amax_limit must be above 0, got nan"),
    (quantize(scale=Sketch((4, 2))), "scale * needs block"),
    (quantize(scale=Sketch((4, 1)), block=(1, 64)), "scale must have shape [4, 2] *, got [4, 1]"),
    (dequantize(q=Sketch((4, 128), BF16)), "q must be *, got torch.bfloat16"),
    (dequantize(q=Sketch((), E4M3)), "q must have at least 1 dimension, got shape []"),
    (dequantize(q=Sketch((2**31, 1), E4M3)), "q must have fewer than 2^31 *"),
    (dequantize(dtype=E5M2), "dtype must be *float32, got torch.float8_e5m2"),
    (dequantize(block=(1, 64)), "block needs scale, got None"),
    (dequantize(scale=Sketch((4, 2))), "scale * needs block"),
    (dequantize(scale=Sketch((4,), E4M3)), "scale must be *, got torch.float8_e4m3fn"),
    (dequantize(scale=Sketch((4, 1)), block=(3, 128)), "scale must have shape [2, 1] *[4, 1]"),
    # tiled_mm.
    (tiled(a=None), "a must be a tensor, got None"),
    (tiled(b=None), "b must be a tensor, got None"),
    (tiled(a=Sketch((4, 16), F64), b=Sketch((8, 16), F64)), "a must be *, got torch.float64"),
    (tiled(a=Sketch((4, 16), E4M3)), "a must be *float32, got torch.float8_e4m3fn"),
    (tiled(b=Sketch((8, 16), F16)), "b must have the dtype of a, torch.float32, got torch.float16"),
    (tiled(out_dtype=F64), "out_dtype must be *, got torch.float64"),
    (tiled(a=(16,)), "a must have at least 2 dimensions, got shape [16]"),
    (tiled(b=()), "b must have at least 2 dimensions, got shape []"),
    (tiled(b=(16, 8)), "b must have shape [..., N, 16] *, got [16, 8]; for a @ b, pass b.mT"),
    (tiled(a=(0, 15)), "b must have shape [..., N, 15] for a of shape [0, 15], got [8, 16]*"),
    (tiled(b=(1, 8, 16)), "b must be 2-D or have the leading sizes of a, [], got shape [1, 8, 16]"),
    (tiled(a=(3, 4, 16), b=(1, 8, 16)), "b must be 2-D or * [3], got shape [1, 8, 16]"),
    (tiled(a=(2, 3, 4, 16), b=(6, 8, 16)), "b must be 2-D or * [2, 3], got shape [6, 8, 16]"),
    (tiled(a=(2**31, 16)), "a must have fewer than 2^31 *, got shape [2147483648, 16]"),
    (tiled(a=(2**16, 2**15, 4, 16)), "a must have fewer than 2^31 matrices*"),
    (tiled(b=(2**31, 16)), "b must have fewer than 2^31 *"),
    (tiled(a=(1, 2**31), b=(1, 2**31)), "a must have fewer than 2^31 *"),
    (tiled(precision="high"), 'precision must be "fp32" or "tf32", got "high"'),
    (tiled(Sketch((4, 16), F16), Sketch((8, 16), F16), precision=""), 'precision must *, got ""'),
]


@pytest.mark.parametrize(
    ("call", "message"), BAD_CALLS, ids=[f"{call[0]}: {message}" for call, message in BAD_CALLS]
)
def test_bad_calls_are_refused(device, call, message):
    outcome = agreed_outcome(*call, device)
    assert isinstance(outcome, str), "the call was accepted"
    assert re.fullmatch("mirgemm: " + re.escape(message).replace(r"\*", ".*"), outcome), outcome


@pytest.mark.parametrize(
    ("n", "k", "w_scale", "w_block"),
    [(64, 128, (), None), (64, 128, (2, 4), (32, 32)), (65, 132, (3, 2), (32, 128))],
)
def test_the_nearest_good_calls_are_accepted(device, n, k, w_scale, w_block):
    call = weight_only(
        x=Sketch((1, k), BF16), w=Sketch((n, k), E4M3), w_scale=Sketch(w_scale), w_block=w_block
    )
    assert agreed_outcome(*call, device) == [((1, n), BF16, (n, 1))]


def test_the_largest_sizes_are_accepted():
    x, w = (torch.empty(2**31 - 1, 2**31 - 1, dtype=E4M3, device="meta")[:m] for m in (2, None))
    assert mirgemm.fp8_mm(x, w).shape == (2, 2**31 - 1)


MIXED_DEVICES = [
    (fp8_x(), "w"),
    (fp8_x(x_scale=ONE), "x_scale"),
    (fp8_x(w_scale=ONE), "w_scale"),
    (fp8_x(bias=Sketch((64,))), "bias"),
    (grouped(), "offsets"),
    (quantize(scale=ONE), "scale"),
    (dequantize(scale=ONE), "scale"),
    (tiled(), "b"),
]


@pytest.mark.parametrize(("call", "stray"), MIXED_DEVICES)
@pytest.mark.parametrize(
    ("home", "away"),
    [
        ("cpu", "meta"),
        pytest.param("cuda:0", "cpu", marks=pytest.mark.cuda),
        pytest.param("cpu", "cuda:0", marks=pytest.mark.cuda),
    ],
)
def test_tensors_must_share_a_device(call, stray, home, away):
    operator, sketches = getattr(mirgemm, call[0]), call[1]
    tensors = {
        name: sketch.on(away if name == stray else home) for name, sketch in sketches.items()
    }
    message = f"^mirgemm: {stray} must be on the device of [xqa], {home}, got {away}$"
    with pytest.raises(RuntimeError, match=message):
        operator(**tensors)
    mode = FakeTensorMode()
    fakes = {name: mode.from_tensor(tensor) for name, tensor in tensors.items()}
    with mode, pytest.raises(RuntimeError, match=message):
        operator(**fakes)
