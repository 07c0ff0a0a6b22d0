"""Times several contenders against each other, in shuffled rounds."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch

from benchmarks.contender import Call

# Gives a sample's seconds per call, once the device has finished.
_Reading: TypeAlias = Callable[[], float]

# Long enough that starting a sample costs under 1% of it, and short, as there are thousands.
_GPU_SAMPLE_SECONDS = 1e-3
_CPU_SAMPLE_SECONDS = 20e-3


@dataclass(frozen=True)
class Timing:
    seconds: float  # for one call: the median of the rounds
    rerun: Call  # runs what was timed once more; the result holds until any other rerun


class _Sampler(Protocol):
    def sample(self) -> _Reading: ...

    def run(self) -> Any: ...


def time_together(
    contenders: Sequence[Sequence[Call]], device: torch.device, rounds: int
) -> list[Timing]:
    """Each contender is a list of equivalent calls, which its samples rotate through."""
    if device.type != "cuda":
        return _run_rounds([_WallClock(calls) for calls in contenders], rounds)
    # Memory of earlier graphs cannot be reclaimed during a capture.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    pool = torch.cuda.graph_pool_handle()
    with torch.cuda.stream(_capture_stream()):
        timings = _run_rounds([_GraphReplay(calls, pool) for calls in contenders], rounds)
    torch.cuda.synchronize()
    return timings


def _run_rounds(samplers: Sequence[_Sampler], rounds: int) -> list[Timing]:
    for sampler in samplers:
        sampler.sample()  # brings the clocks to where this load holds them
    # A hungry kernel slows the next one, so nobody keeps the same neighbour. Nothing is read
    # until the end, so a GPU never waits for the host.
    readings: dict[_Sampler, list[_Reading]] = {sampler: [] for sampler in samplers}
    for _ in range(rounds):
        for sampler in random.sample(samplers, len(samplers)):
            readings[sampler].append(sampler.sample())
    return [
        Timing(statistics.median(read() for read in readings[sampler]), sampler.run)
        for sampler in samplers
    ]


class _WallClock:
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = itertools.cycle(calls)

    def sample(self) -> _Reading:
        start = time.perf_counter()
        count, elapsed = 0, 0.0
        while elapsed < _CPU_SAMPLE_SECONDS:
            self.run()
            count, elapsed = count + 1, time.perf_counter() - start
        return lambda: elapsed / count

    def run(self) -> Any:
        return next(self._calls)()


class _GraphReplay:
    """A CUDA graph of whole passes through the calls, which leaves the host's time out."""

    def __init__(self, calls: Sequence[Call], pool: Any) -> None:
        # The trial graph is kept too: destroying one may free a cuBLAS workspace that others use.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        calls[0]()  # libraries make their workspace for this stream outside the capture
        self._capture(calls, pool)
        self._graphs[-1].replay()  # a first replay also uploads the graph
        pass_seconds = self.sample()() * len(calls)
        if pass_seconds < _GPU_SAMPLE_SECONDS:
            self._capture([*calls] * math.ceil(_GPU_SAMPLE_SECONDS / pass_seconds), pool)

    def sample(self) -> _Reading:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self._graphs[-1].replay()
        end.record()

        def read() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3 / self._call_count

        return read

    def run(self) -> Any:
        # The graphs share memory, so a right answer that is already there may be another's.
        for tensor in self._output if isinstance(self._output, tuple) else [self._output]:
            tensor.view(-1).view(torch.uint8).fill_(0xFF)  # NaN, in every float type
        self._graphs[-1].replay()
        return self._output

    def _capture(self, calls: Sequence[Call], pool: Any) -> None:
        # torch.cuda.graph would empty the allocator's cache for each of hundreds of graphs.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=pool)
        try:
            for call in calls:
                self._output = call()
        finally:
            graph.capture_end()
        self._graphs.append(graph)
        self._call_count = len(calls)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
