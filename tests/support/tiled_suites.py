"""The cases that each of tiled_mm's kernels is held to, as far as it can take them."""

from dataclasses import replace
from itertools import product

from support.data import BF16, F16, FLOATS, LAYOUTS
from support.tiled import DATA, MODES, SPACINGS, TiledCase

# a @ b.mT, a @ b, a.mT @ b.mT and a.mT @ b.
ORDERS = [{"a_layout": a, "b_layout": b} for a, b in product(("padded", "columns"), repeat=2)]
_ROWS, _COLUMNS = ORDERS[0], ORDERS[-1]


def _ragged_edges():
    """Either side of each tile size, with odd tile counts that leave a cluster half empty."""
    sizes = [
        (1, 1), (1, 1031), (2, 3), (8, 129), (16, 64), (17, 65), (33, 46), (63, 255), (64, 257),
        (65, 16), (127, 9), (128, 128), (129, 385), (256, 256), (385, 1), (513, 641),
    ]  # fmt: skip
    return [TiledCase(m, n, 136, **order) for (m, n), order in product(sizes, (_ROWS, _COLUMNS))]


def _depths():
    """From fewer K steps than there are blocks to split them, to several laps of the pipeline."""
    depths = (1, 3, 8, 31, 32, 33, 64, 65, 100, 200, 450, 1025, 4100)
    return [TiledCase(19, 139, k) for k in depths] + [
        TiledCase(19, 139, k, **_COLUMNS) for k in (5, 65, 1025)
    ]


def _layouts():
    orders = [
        TiledCase(*size, **order)
        for size, order in product(((256, 256, 128), (200, 331, 77), (70, 130, 1100)), ORDERS)
    ]
    return orders + [
        TiledCase(21, 75, 203, **{operand: layout})
        for operand, layout in product(("a_layout", "b_layout"), LAYOUTS)
    ]


def _batches():
    """Ragged matrices, so that a tile which spills over lands in the next one."""
    spacings = [(spacing, spacing) for spacing in SPACINGS]
    spacings += [(spacing, "shared") for spacing in SPACINGS]
    spacings += [("dense", "expanded"), ("expanded", "dense")]
    cases = [
        TiledCase(37, 72, 100, batch, a_spacing=a, b_spacing=b, **order)
        for (a, b), (batch, order) in product(spacings, (((3,), _ROWS), ((2, 3), _COLUMNS)))
    ]
    return [
        *cases,
        TiledCase(130, 264, 100, (3,), a_spacing="interleaved", b_layout="columns"),
        TiledCase(1, 72, 100, (5,)),
        TiledCase(1, 72, 100, (5,), a_spacing="sliced", b_spacing="shared"),
        # These are too tall to be copied into one matrix.
        *(
            TiledCase(520, 72, 100, (3,), a_spacing="sliced", b_spacing="shared", **o)
            for o in ORDERS
        ),
    ]


def _outputs():
    """Rows of c that are aligned to 16 bytes, to one pair of elements and to nothing."""
    return [
        TiledCase(71, n, 72, batch, out=out)
        for n, batch, out in product((264, 262, 261), ((), (3,)), FLOATS)
    ]


SUITES = {
    "ragged_edges": _ragged_edges(),
    "depths": _depths(),
    "layouts": _layouts(),
    "batches": _batches(),
    "outputs": _outputs(),
}

# Every kind of data, and then sums so long that plain float32 additions would show.
HARD_SUMS = [
    *(TiledCase(24, 72, k, data=data) for data, k in product(DATA, (1, 32, 500))),
    *(
        TiledCase(16, 16, k, data=data)
        for data, k in product(("normal", "positive", "constant"), (4096, 70_000))
    ),
]


def many_tiles(device):
    """Several of the largest tiles for each SM or thread, so state must carry over between them."""
    if device == "cpu":
        return [
            TiledCase(600, 300, 600, b_layout="columns"),
            TiledCase(3, 9001, 100, out=BF16),
            TiledCase(2100, 40, 100, out=F16),
            TiledCase(2, 8, 8, (3000,)),
        ]
    return [
        TiledCase(4200, 4360, 100, out=BF16),  # whole tiles staged back to back
        TiledCase(3300, 3301, 700, **_COLUMNS),
        TiledCase(5, 100_001, 200, out=F16),
        TiledCase(70_001, 40, 200),
        TiledCase(130, 264, 300, (100,), b_layout="columns"),
        TiledCase(260, 520, 264, (60,), out=F16),  # batches, whose stores hide behind one another
        TiledCase(2, 8, 8, (70_000,)),  # more than a grid is high
    ]


def modes_of(kernel):
    if kernel.x is None:
        return ["fp32", "bf16", "f16"]
    if kernel.x == "f32":
        return ["fp32" if kernel.bf16x3 else "tf32"]
    return [kernel.x]


def in_its_modes(kernel, *cases):
    return [replace(case, **MODES[mode]) for mode in modes_of(kernel) for case in cases]
