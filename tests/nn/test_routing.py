"""Sorting a block's rows by expert, which a compiled graph may do by counting."""

import pytest
import torch

from mirgemm.nn._routing import Routing

EXPERTS = 12


def sort(index):
    routing = Routing.of(index, EXPERTS)
    return routing.order, routing.offsets, routing.places()


@pytest.mark.parametrize(("top_k", "dtype"), [(1, torch.int32), (5, torch.int64)])
@pytest.mark.usefixtures("fresh_compiler")
def test_counting_gives_a_stable_sort(device, top_k, dtype):
    # Tokens repeat experts, and have choices for none. The last expert gets no rows.
    index = torch.randint(-1, EXPERTS + 1, (701, top_k), device=device, dtype=dtype)
    index[index == EXPERTS - 1] = 0
    keys = index.flatten().where(index.flatten() >= 0, EXPERTS)
    order = keys.argsort(stable=True)
    offsets = keys.bincount(minlength=EXPERTS)[:EXPERTS].cumsum(0).int()

    for run in sort, torch.compile(sort, fullgraph=True, dynamic=False):
        torch.testing.assert_close(run(index), (order, offsets, order.argsort()))
