"""What ``explain`` returns."""

import textwrap
from dataclasses import dataclass
from typing import Literal

_REPORT_WIDTH = 100


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a call would run, and why. ``str()`` gives a short report.

    The sizes describe a GPU launch, and keep their defaults if there is none of ours. For
    ``tiled_mm``, x is ``a``, w is ``b`` and y is the result. For ``fp8_grouped_mm``, ``waves``
    and ``bound`` are estimates for rows routed at random.

    ``split_k`` counts only the blocks of a cluster: the reasons tell of stream-K, which needs none.
    ``bound`` leaves out the fixed cost of a launch, which dominates a tiny call. A grouped call's
    ``grid`` is enough for any routing. ``blocks_per_sm`` comes from a present GPU's CUDA runtime.
    For a target it follows from threads, shared memory and registers, which for the portable
    kernels are those that CUDA 13.0 allots. The target ``"h100"`` is an H100 SXM.

    Attributes:
        device: What the plan is for: a target such as ``"h100"``, or a device such as ``"cuda:0"``.
        kernel: The kernel's name, or None if the output is empty or there are no experts.
        tile: The ``(m, n)`` of y that a block makes at a time, and its step along K.
        stages: K steps that a block buffers in its pipeline, or 0 if it has none.
        cluster: Blocks that work together.
        split_k: Blocks that share the K of one tile.
        grid: Blocks launched.
        waves: Rounds that the GPU needs for all tiles.
        threads: Threads of one block.
        shared_bytes: Shared memory of one block.
        blocks_per_sm: Blocks that fit on one SM at once.
        store: Whether TMA stores y, or threads do so directly.
        bound: Which of the two takes longer, by the planner's estimate. None on a CPU.
        quantizes_x: Whether ``act_quant`` happens inside the kernel or before it, if at all.
        copies_x: Whether x is first copied to another layout.
        copies_w: The same for w, which only ``tiled_mm`` ever copies.
        reasons: Sentences that account for the plan, and say what would allow a faster one.
    """

    device: str
    kernel: str | None = None
    tile: tuple[int, int, int] = (0, 0, 0)
    stages: int = 0
    cluster: int = 1
    split_k: int = 1
    grid: int = 0
    waves: int = 0
    threads: int = 0
    shared_bytes: int = 0
    blocks_per_sm: int = 0
    store: Literal["tma", "direct"] | None = None
    bound: Literal["memory", "arithmetic"] | None = None
    quantizes_x: Literal["inside", "before"] | None = None
    copies_x: bool = False
    copies_w: bool = False
    reasons: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.kernel or 'No kernel'} on {self.device}"]
        if self.grid:
            lines += [f"  {label:<8}{text}" for label, text in self._launch_facts().items()]
        for reason in self.reasons:
            lines += textwrap.wrap(
                reason, _REPORT_WIDTH, initial_indent="- ", subsequent_indent="  "
            )
        return "\n".join(lines)

    def _launch_facts(self) -> dict[str, str]:
        stages = f", {self.stages} stages" if self.stages else ""
        return {
            "tile": " x ".join(map(str, self.tile)) + stages,
            "grid": f"{_count(self.grid, 'block')}, {_count(self.waves, 'wave')}, "
            f"cluster {self.cluster}, split-K {self.split_k}",
            "block": f"{self.threads} threads, {self.shared_bytes} bytes of shared memory, "
            f"{self.blocks_per_sm} per SM",
            "store": "TMA" if self.store == "tma" else "direct",
            "bound": str(self.bound),
        }


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
