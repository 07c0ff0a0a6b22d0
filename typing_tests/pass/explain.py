"""Checked by mypy and never run: what users' type checkers see of explain and Plan."""

# mypy: disallow-any-expr

from typing import Literal

import torch
from typing_extensions import assert_type

import mirgemm

w, scale = mirgemm.quantize(torch.randn(4, 256), per_tensor=True)

assert_type(mirgemm.explain(mirgemm.fp8_mm, w, w, w_scale=scale, target="h100"), mirgemm.Plan)
assert_type(mirgemm.explain(mirgemm.scaled_mm, w, w.t(), scale, scale), mirgemm.Plan)

plan = mirgemm.explain(mirgemm.fp8_mm, w, w, target=None)
assert_type(plan.device, str)
assert_type(plan.kernel, str | None)
assert_type(plan.tile, tuple[int, int, int])
assert_type(plan.stages, int)
assert_type(plan.cluster, int)
assert_type(plan.split_k, int)
assert_type(plan.grid, int)
assert_type(plan.waves, int)
assert_type(plan.threads, int)
assert_type(plan.shared_bytes, int)
assert_type(plan.blocks_per_sm, int)
assert_type(plan.store, Literal["tma", "direct"] | None)
assert_type(plan.bound, Literal["memory", "arithmetic"] | None)
assert_type(plan.quantizes_x, Literal["inside", "before"] | None)
assert_type(plan.copies_x, bool)
assert_type(plan.copies_w, bool)
assert_type(plan.reasons, tuple[str, ...])
