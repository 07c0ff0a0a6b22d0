"""The cases that each kernel is held to, as far as it can take them."""

import random
from itertools import product

from support.cases import BLOCKS, ROWS, Case
from support.data import BF16, E8M0, F16, F32, FLOATS, LAYOUTS, SCALE_DTYPES

_BOTH_SCALINGS = (ROWS, BLOCKS)
_FINE_BLOCKS = {"x_scale": (1, 32), "w_scale": (32, 32)}
_TMA_LAYOUTS = ("padded", "transposed")
_COMMON_FORMS = (None, "tensor", "row", (1, 128), (128, 128))
_RARE_FORMS = ((64, 256), (16, 128), (1, 32), (48, 96), (3, 5), (1, 1), (8, 2**40), (2**40, 128))


def _ragged_edges():
    """Either side of each tile size, with odd tile counts that leave a cluster half empty."""
    sizes = [
        (1, 1), (1, 1031), (2, 3), (3, 520), (5, 256), (8, 129), (9, 127), (16, 64), (17, 65),
        (33, 46), (63, 255), (64, 257), (65, 16), (127, 9), (128, 128), (129, 385), (256, 256),
        (257, 113), (385, 1), (513, 641),
    ]  # fmt: skip
    return [Case(m, n, 272, **scaling) for (m, n), scaling in product(sizes, _BOTH_SCALINGS)]


def _depths():
    """From part of one K step to several laps of the pipeline and of the scale prefetch."""
    depths = (1, 7, 16, 33, 64, 127, 128, 129, 256, 400, 640, 896, 1024, 1025, 1152, 2177, 4100)
    scalings = (*_BOTH_SCALINGS, _FINE_BLOCKS, {"x_scale": (1, 384), "w_scale": (1, 256)})
    return [Case(19, 139, k, **scaling) for k, scaling in product(depths, scalings)]


def _scale_forms():
    """Every form of one scale with every form of the other, stored in ways drawn at random."""
    draw = random.Random(0).choice
    forms = _COMMON_FORMS + _RARE_FORMS
    return [
        Case(
            133,
            300,
            600,
            x_scale=x_form,
            w_scale=w_form,
            scale_dtype=draw(SCALE_DTYPES),
            scale_layout=draw(LAYOUTS),
            divides=draw((False, True)),
            out=draw((F32, F32, F16, BF16)),
        )
        for x_form, w_form in product(forms, forms)
    ]


def _scale_storage():
    return [
        Case(37, 270, 1200, scale_dtype=dtype, scale_layout=layout, **scaling)
        for dtype, layout, scaling in product(SCALE_DTYPES, LAYOUTS, _BOTH_SCALINGS)
    ]


def _aligned_scales():
    """Grids with aligned rows or columns, which Hopper fetches by TMA, 8 K steps at a time."""
    return [
        Case(m, 270, k, scale_layout=layout, **scaling)
        for m, k in product((4, 128, 260), (200, 1024, 1100, 2500))
        for layout, scaling in product(_TMA_LAYOUTS, _BOTH_SCALINGS)
    ]


def _small_blocks():
    """Either side of a chunk, a K step and a slab. Some grids are fetched as words or vectors."""
    draw = random.Random(0).choice
    forms = (128, 128), (1, 128), (64, 64), (32, 32), (1, 32)
    return [
        Case(m, n, k, x_scale=(1, w_form[1]), w_scale=w_form, scale_dtype=dtype, out=draw(FLOATS))
        for m, n, k in (
            (1, 70, 40),
            (16, 129, 1024),
            (33, 64, 1152),
            (140, 150, 1000),
            (131, 70, 1500),
            (150, 270, 2400),
            (9, 200, 2560),
        )
        for w_form, dtype in product(forms, (F32, E8M0))
    ]


def _unaligned_weights():
    """Rows of w that start at every place in a vector, and end on either side of a K step."""
    draw = random.Random(0).choice
    depths = (1, 15, 64, 113, 127, 128, 129, 130, 143, 144, 260, 1104, 1368, 3420)
    return [
        Case(
            draw((1, 19, 140)), draw((7, 64, 139)), k, w_layout=layout, **draw((ROWS, ROWS, BLOCKS))
        )
        for k, layout in product(depths, ("contiguous", "offset", "broadcast"))
    ]


def _outputs():
    """Rows of y that are aligned to 16 bytes, to one pair of elements and to nothing."""
    draw = random.Random(0).choice
    return [
        Case(70, n, 144, out=out, bias=bias, bias_layout=draw(LAYOUTS), **draw(_BOTH_SCALINGS))
        for n, out, bias in product((264, 262, 261), FLOATS, (None, *FLOATS))
    ]


def _operand_layouts():
    # Two broadcast operands make one sum, which is too few for a bound on the norm of errors.
    crossed = [
        Case(
            13 if x_layout == w_layout == "broadcast" else 21,
            75,
            k,
            x_layout=x_layout,
            w_layout=w_layout,
            **scaling,
        )
        for x_layout, w_layout in product(LAYOUTS, LAYOUTS)
        for k, scaling in ((320, ROWS), (203, BLOCKS))
    ]
    batched = [
        Case(5, 75, 272, batch=(2, 3), x_layout=layout, scale_layout=layout, **scaling)
        for layout, scaling in product(LAYOUTS, _BOTH_SCALINGS)
    ]
    return crossed + batched


def _long_sums():
    """All-positive data exposes sums that stay too long in the tensor cores."""
    return [
        Case(16, 64, 65536, out=out, positive=positive, **scaling)
        for out, positive, scaling in product(FLOATS, (False, True), _BOTH_SCALINGS)
    ]


def _magnitudes():
    """Operands far outside float16's range, which a kernel must not pass them through."""
    gains = ((2.0**40, 2.0**-40), (2.0**-40, 2.0**40), (2.0**30, 2.0**30), (2.0**-30, 2.0**-30))
    return [
        Case(20, 70, 400, out=out, x_gain=x_gain, w_gain=w_gain, **scaling)
        for (x_gain, w_gain), out, scaling in product(gains, (F32, BF16), _BOTH_SCALINGS)
    ]


def _fast_accumulation():
    return [
        Case(70, 200, k, out=out, bias=F32, accum="fast", **scaling)
        for k, out, scaling in product((100, 384, 1100), (F32, BF16), _BOTH_SCALINGS)
    ]


SUITES = {
    "ragged_edges": _ragged_edges(),
    "depths": _depths(),
    "scale_forms": _scale_forms(),
    "scale_storage": _scale_storage(),
    "aligned_scales": _aligned_scales(),
    "small_blocks": _small_blocks(),
    "unaligned_weights": _unaligned_weights(),
    "outputs": _outputs(),
    "operand_layouts": _operand_layouts(),
    "long_sums": _long_sums(),
    "magnitudes": _magnitudes(),
    "fast_accumulation": _fast_accumulation(),
}


def many_tiles(device):
    """Several of the largest tiles for each SM or thread, so state must carry over between them."""
    sizes = {
        "cpu": [(300, 1100, 1300), (3, 9001, 300), (2100, 40, 100)],
        "cuda": [(4200, 4360, 1300), (5300, 5301, 100), (5, 100_001, 400), (70_001, 40, 1100)],
    }
    cases = [
        Case(*size, bias=BF16, out=(BF16, F32)[(i + j) % 2], **scaling)
        for i, size in enumerate(sizes[device])
        for j, scaling in enumerate(_BOTH_SCALINGS)
    ]
    if device == "cuda":
        cases += [Case(4200, 4360, 200, out=F16, bias=F16)]  # whole tiles staged back to back
        cases += [Case(4110, 4360, 400, out=F16, **BLOCKS)]  # the shortest that hide their stores
        cases += [Case(4200, 2104, 2100, scale_layout=name, **BLOCKS) for name in _TMA_LAYOUTS]
        cases += [Case(2100, 2104, 1280, scale_dtype=E8M0, x_scale=(1, 32), w_scale=(1, 32))]
        cases += [
            Case(2100, 2104, 1101, w_layout="contiguous"),
            *(Case(2100, 2104, k, **_FINE_BLOCKS) for k in (900, 1000)),
        ]
    return cases
