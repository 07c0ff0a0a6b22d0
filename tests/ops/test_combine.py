"""`_combine`, which sums each token's rows in a block of experts that is being trained."""

from itertools import product

import torch

from support.checks import assert_same_bits, check_each
from support.data import BF16, F32, FLOATS, LAYOUTS, arrange, normal
from support.poison import poisoned


def check(rows, places):
    """A place that is no row adds nothing, and the rest are added in order, in float32."""
    with poisoned():
        y = torch.ops.mirgemm._combine(rows, places)
    padded = torch.cat([rows.float(), rows.new_zeros(1, rows.shape[1], dtype=F32)])
    expected = padded.new_zeros(len(places), rows.shape[1])
    for column in places.where((places >= 0) & (places < len(rows)), len(rows)).T:
        expected += padded[column]
    assert_same_bits(y, expected.to(rows.dtype))


def draw_places(tokens, top_k, rows, device):
    return torch.randint(-2, rows + 2, (tokens, top_k), device=device, dtype=torch.int32)


def test_any_size(device):
    def check_case(case):
        rows, cols, tokens, top_k = case
        check(normal((rows, cols), BF16, device), draw_places(tokens, top_k, rows, device))

    check_each(list(product([0, 1, 50], [0, 13, 1032], [0, 7], [0, 1, 8, 11])), check_case)


def test_any_dtype_and_layout(device):
    def check_case(case):
        dtype, layout = case
        rows = arrange(normal((50, 136), dtype, device), layout)
        check(rows, draw_places(3, 9, 50, device).T)

    check_each(list(product(FLOATS, LAYOUTS)), check_case)
