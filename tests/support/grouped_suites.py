"""The cases of fp8_grouped_mm that each kernel is held to, as far as it can take them."""

import random
from itertools import product

import torch

from support.cases import BLOCKS, ROWS
from support.data import BF16, F16, F32, FLOATS, LAYOUTS, SCALE_DTYPES
from support.grouped import GroupedCase, routed

_BOTH_SCALINGS = (ROWS, BLOCKS)
# The starts after the first are odd, or 2 more than a multiple of 4.
MIXED_SIZES = (5, 0, 70, 3, 137, 0, 18)


def _random_sizes(experts, largest):
    """About a quarter of them are empty."""
    draw = random.Random(experts).randint
    return [max(draw(-largest // 3, largest), 0) for _ in range(experts)]


def tile_edges(kernel):
    """Experts that end on either side of each place where a kernel divides its rows."""
    tile = kernel.tile[0] or 64
    edges = [0, 1, tile - 1, tile, tile + 1, tile // 2, tile // 2 + 1, 0, 0, 3 * tile + 5, 2 * tile]
    # Hopper has one way to store 16-bit rows that are aligned, and another for the rest.
    return [
        routed(sizes, 264, 400, unrouted=unrouted, out=out, bias=F32, **scaling)
        for sizes, unrouted in ((edges, 0), (edges[::-1], tile + 3), ([tile] * 3, 0))
        for out, scaling in product((F32, BF16), _BOTH_SCALINGS)
    ]


def _skewed_routings():
    """Also more experts than a warp, or a block, has threads to look at in one go."""
    sparse = [0] * 256
    for expert in (0, 31, 32, 32, 100, 200, 255, 255):
        sparse[expert] += 1
    routings = [
        ((5, 0, 3), 0),
        ((300,), 0),
        ((300, 0, 0), 0),
        ((0,) * 40 + (300,), 0),
        ((0,) * 5, 150),
        ((20, 0), 700),
        (sparse, 0),
        ((1,) * 32, 1),
        (_random_sizes(33, 40), 0),
        (_random_sizes(300, 5), 9),
    ]
    return [
        routed(sizes, 136, 144, unrouted=unrouted, out=BF16, bias=BF16, **scaling)
        for (sizes, unrouted), scaling in product(routings, _BOTH_SCALINGS)
    ]


def _ragged_weights():
    """A tile that passes the end of one expert's N or K finds the next expert's weights there."""
    sizes = [(1, 16), (9, 1), (65, 127), (129, 272), (262, 1025), (385, 2192)]
    return [
        routed(MIXED_SIZES, n, k, unrouted=2, w_layout=layout, **scaling)
        for (n, k), layout, scaling in product(sizes, ("padded", "contiguous"), _BOTH_SCALINGS)
    ]


def _outputs():
    """Rows of y that are aligned to 16 bytes, to one pair of elements and to nothing."""
    draw = random.Random(0).choice
    return [
        routed(
            MIXED_SIZES, n, 144, unrouted=11, out=out, bias=bias, bias_layout=draw(LAYOUTS), **ROWS
        )
        for n, out in product((264, 262, 261), FLOATS)
        for bias in (None, draw(FLOATS))
    ]


def _scale_forms():
    """The common forms in all pairs and the others in a few, stored in ways drawn at random."""
    draw = random.Random(0).choice
    common = (None, "tensor", "row", (128, 128))
    pairs = [*product((*common, (1, 128)), (*common, "expert"))]
    for form in (1, 128), (64, 256), (16, 128), (1, 32), (48, 96), (3, 5), (8, 2**40), (2**40, 128):
        pairs += [(form, "row"), ("row", form)]
    return [
        routed(
            MIXED_SIZES,
            300,
            400,
            x_scale=x_form,
            w_scale=w_form,
            scale_dtype=draw(SCALE_DTYPES),
            scale_layout=draw(LAYOUTS),
            divides=draw((False, True)),
            out=draw((F32, F32, F16, BF16)),
        )
        for x_form, w_form in pairs
    ]


def _aligned_scales():
    """Grids that TMA can fetch, row-major and M-major, although no expert starts where they do."""
    return [
        routed(MIXED_SIZES, 270, k, unrouted=3, scale_layout=layout, **scaling)
        for k, layout in product((200, 1024, 2500), ("padded", "transposed"))
        for scaling in _BOTH_SCALINGS
    ]


def _layouts():
    fields = [{name: layout} for name in ("x_layout", "w_layout") for layout in LAYOUTS]
    fields += [{"expert_layout": layout} for layout in ("columns", "skewed")]
    fields += [
        {"offsets": dtype, "offsets_layout": layout}
        for dtype in (torch.int32, torch.int64)
        for layout in ("offset", "strided", "broadcast")
    ]
    return [routed(MIXED_SIZES, 75, 320, bias=F32, **each) for each in fields]


def _long_sums():
    """All-positive data exposes sums that stay too long in the tensor cores."""
    cases = [routed((9, 7), 64, 65536, positive=True, **scaling) for scaling in _BOTH_SCALINGS]
    return cases + [routed(MIXED_SIZES, 200, k, out=BF16, accum="fast") for k in (100, 1100)]


SUITES = {
    "skewed_routings": _skewed_routings(),
    "ragged_weights": _ragged_weights(),
    "outputs": _outputs(),
    "scale_forms": _scale_forms(),
    "aligned_scales": _aligned_scales(),
    "layouts": _layouts(),
    "long_sums": _long_sums(),
}


def many_tiles(device):
    """Several tiles for each SM or thread, some of them only one K step long."""
    if device == "cpu":
        shapes = [(_random_sizes(9, 90), 600, 300), ((1100, 0, 9), 70, 40), ((2, 1, 0), 3000, 300)]
    else:
        shapes = [
            (_random_sizes(70, 300), 1304, 128),
            (_random_sizes(12, 900), 2100, 1100),
            (_random_sizes(64, 6), 4200, 400),
            ((5000, 0, 2100), 1304, 272),
        ]
    return [
        routed(*shape, unrouted=140, bias=BF16, out=(BF16, F32)[(i + j) % 2], **scaling)
        for i, shape in enumerate(shapes)
        for j, scaling in enumerate(_BOTH_SCALINGS)
    ]


def wild_offsets():
    """Those that a GPU mends. Some would look tame if they were cut to 32 bits."""
    noise = random.Random(0)
    int32 = [
        (90, 20, 150, 149, 0),
        (-5, 30, -(2**31), 100),
        (-1, -7),
        (10, 201, 50, 300),
        (10, 2**31 - 1, -(2**31), 2**31 - 1),
        (0,) * 31 + (150, 40, 160) + (3,) * 40,
        tuple(expert * 2 // 3 + noise.randint(-30, 4) for expert in range(300)),
    ]
    int64 = [(20, 2**32 + 50, 100), (-(2**32) + 50, 20, -(2**63), 90), (7, 2**63 - 1, 9)]
    return [
        GroupedCase(200, 136, 144, ends=ends, offsets=dtype, bias=F32)
        for dtype, lists in ((torch.int32, int32), (torch.int64, int64))
        for ends in lists
    ]
