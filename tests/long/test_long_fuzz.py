"""20,000 random calls on the GPU, or else on the CPU, forcing each unfused kernel 100 times."""

import os

import pytest
import torch

from support.fuzz.campaign import campaign, kernels_for
from support.fuzz.judging import PLANNERS_CHOICE, check_call, check_repeats

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEED = int(os.environ.get("SEED", "0"))
CALLS, REACH, SHARDS = 20_000, 100, 50
LARGEST = {"cuda": 2**23, "cpu": 2**19}[DEVICE]
REPEATED = 40  # calls of each shard


@pytest.mark.parametrize("shard", range(SHARDS), ids=f"{DEVICE}-{{:02}}".format)
def test_random_calls(shard):
    torch.manual_seed(seed := SEED * SHARDS + shard)
    share = {"calls": CALLS // SHARDS, "reach": REACH // SHARDS}
    runs = list(campaign(seed, kernels_for(DEVICE), largest=LARGEST, **share))
    for call, kernels in runs:
        check_call(call, kernels, DEVICE)
    repeated = [(call, [*kernels, PLANNERS_CHOICE][0]) for call, kernels in runs[:REPEATED]]
    check_repeats(repeated, DEVICE)
