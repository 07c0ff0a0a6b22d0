"""The kernel catalogue and the planner, for this project's tests, benchmarks and examples."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch import Tensor

from mirgemm._explain import Target
from mirgemm._library import ops

Family: TypeAlias = Literal[
    "sm90",
    "sm90_swap_ab",
    "portable_fp8",
    "portable_mma",
    "portable_stream",
    "portable_fma",
    "cpu_dot",
    "cpu_panel",
    "torch_scaled_mm",
    "torch_linear",
]
Element: TypeAlias = Literal["e4m3", "e5m2", "bf16", "f16", "f32"]
Product: TypeAlias = Literal["fp8_mm", "fp8_grouped_mm", "tiled_mm"]


@dataclass(frozen=True)
class Kernel:
    """One compiled configuration. ``x`` and ``w`` are None where it takes any element type."""

    name: str
    family: Family
    x: Element | None
    w: Element | None
    scaling: Literal["none", "epilogue", "k_loop", "operand"]
    tile: tuple[int, int, int]  # m, n, k
    cluster: int  # blocks
    split_k: int  # of those blocks, how many share a tile
    is_stream_k: bool  # cuts the last wave's tiles along K
    quantizes: bool  # takes a float x and `act_quant`
    resident_k: int  # if it does so for whole rows of x at once, the longest that it has room for
    takes_siblings: bool  # several weights in one launch
    gathers: bool  # for the first product of an expert block
    fuses: bool  # for that, or else for fp8_fused_mm
    is_gated: bool  # and there for a product with `up`
    grouped: bool  # a Hopper kernel for fp8_grouped_mm
    bf16x3: bool  # keeps float32's accuracy, by splitting its operands
    aligns: bool  # a Hopper kernel for a w whose rows start at any byte
    w_is_transposed: bool  # one for a column-major FP8 w alone
    is_fast: bool  # for accum="fast" alone
    is_fine: bool  # a Hopper kernel for small blocks of scales
    stages: int
    shared_bytes: int
    isa: str | None


@dataclass(frozen=True)
class Candidate:
    """A kernel that the planner weighed: its estimated cost, or else why it cannot run."""

    name: str
    cycles: int | None
    obstacle: str | None
    suits: bool  # the device, so that it is weighed without being forced


@dataclass(frozen=True)
class Plan:
    """The planner's choice for one call. ``kernel`` is None if the output is empty."""

    kernel: str | None
    cycles: int
    blocks: int
    candidates: tuple[Candidate, ...]


@dataclass(frozen=True)
class Estimate:
    """A kernel's cost on one call, and its derivative by the logarithm of each fitted constant."""

    cycles: float
    slopes: Mapping[str, float]


def catalogue() -> list[Kernel]:
    """Lists every kernel, whether or not this machine can run it."""
    return [
        Kernel(**entry | {"tile": tuple(entry["tile"])}) for entry in json.loads(ops._catalogue())
    ]


@contextmanager
def forced(pattern: str) -> Iterator[None]:
    """Limits this thread's planner to the kernels whose names match a glob, or one of several.

    Spaces separate the globs. A call that none of the kernels can run raises. A ``cpu_<isa>_*``
    pattern also sets the instruction set of ``quantize`` and ``dequantize``.
    """
    previous = ops._force_kernel(pattern)
    try:
        yield
    finally:
        ops._force_kernel(previous)


def plan(
    *args: Tensor | None, op: Product = "fp8_mm", target: Target | None = None, **kwargs: object
) -> Plan:
    """Plans ``op(*args, **kwargs)`` and launches nothing.

    With a ``target``, the plan is for that GPU and the tensors may be on the meta device.
    """
    found = json.loads(getattr(ops, f"_plan_{op}")(*args, **kwargs, target=target or ""))
    candidates = tuple(Candidate(**entry) for entry in found["candidates"])
    return Plan(found["kernel"], found["cycles"], found["blocks"], candidates)


def estimate(
    kernels: Sequence[str], *args: Tensor | None, op: Product = "fp8_mm", **kwargs: object
) -> dict[str, Estimate]:
    """What ``op(*args, **kwargs)`` would cost on an H100, for those kernels that can run it."""
    found = json.loads(getattr(ops, f"_slopes_{op}")(*args, **kwargs, kernels=" ".join(kernels)))
    return {name: Estimate(**entry) for name, entry in found.items()}


def cost_constants() -> dict[str, float]:
    return dict(json.loads(ops._cost_constants()))


def set_cost_constant(name: str, value: float) -> None:
    """Holds for the whole process, but not for calls whose plan a thread remembers."""
    ops._set_cost_constant(name, value)
