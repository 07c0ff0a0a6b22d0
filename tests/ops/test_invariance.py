"""With accum="invariant", a row's bits do not depend on the batch around it."""

import pytest

from support import reference
from support.cases import BLOCKS, ROWS, Case, multiply
from support.checks import assert_accurate, assert_same_bits, check_each
from support.data import BF16, E5M2, E8M0, F16, F32, arrange

WEIGHTS = {
    "aligned": {"n": 264, "k": 1424},
    "narrow and deep": {"n": 24, "k": 8320},
    "unaligned": {"n": 131, "k": 523, "w_layout": "contiguous"},
}
CALLS = {
    "row scales": (ROWS, "none"),
    "block scales": (BLOCKS, "none"),
    "fine blocks": ({"x_scale": (1, 32), "w_scale": (32, 32)}, "none"),
    "MXFP8": ({"x_scale": (1, 32), "w_scale": (1, 32), "scale_dtype": E8M0}, "none"),
    "fine weight-only": ({"x": BF16, "w_scale": (1, 32), "out": BF16}, "none"),
    "odd blocks": ({"x_scale": (1, 50), "w_scale": (3, 5)}, "none"),
    "e5m2": ({"x": E5M2, "w": E5M2}, "none"),
    "bf16 weight-only": ({"x": BF16, **BLOCKS}, "none"),
    "f16 weight-only": ({"x": F16}, "none"),
    "f32 weight-only": ({"x": F32}, "none"),
    "token": ({"x": BF16}, "token"),
    "group": ({"x": BF16, **BLOCKS}, "group"),
}


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("call", CALLS)
def test_rows_keep_their_bits_in_any_batch(device, call, weight):
    fields, act_quant = CALLS[call]
    m = 4500 if device == "cuda" else 150
    case = Case(m, **WEIGHTS[weight], **fields, bias=F32, accum="invariant")
    arguments = case.arguments(device) | {"act_quant": act_quant}
    whole = multiply(**arguments)
    if act_quant == "none":
        assert_accurate(whole, reference.fp8_mm(**arguments))

    def check(part):
        rows, layout = part
        x, x_scale = arguments["x"], arguments["x_scale"]
        batch = {
            "x": arrange(x[rows], layout),
            "x_scale": None if x_scale is None else arrange(x_scale[rows], layout),
        }
        assert_same_bits(multiply(**arguments | batch), whole[rows])

    sizes = [size for size in (1, 2, 3, 5, 8, 16, 17, 40, 64, 130, 300, 1025, 4096) if size < m]
    parts = [(slice(m - size - 7, m - 7), "contiguous") for size in sizes]
    parts += [(slice(3, 14), layout) for layout in ("padded", "offset", "transposed", "strided")]
    check_each([*parts, (m - 1, "contiguous")], check)
