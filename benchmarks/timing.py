"""Times several contenders against each other, in shuffled rounds."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch

from benchmarks.contender import Call, Work
from benchmarks.contention import Holder

# Gives a sample's seconds per call, once the device has finished.
_Reading: TypeAlias = Callable[[], float]

# Long enough that starting a sample costs under 1% of it, and short, as there are thousands.
_GPU_SAMPLE_SECONDS = 1e-3
_CPU_SAMPLE_SECONDS = 20e-3

# A call launches a few kernels at most, and the host blocks once about a thousand are queued.
_HOST_BATCH_CALLS = 100
_HOST_SAMPLE_BATCHES = 5

_LEAST_FREE_SHARE = 0.6  # of a GPU's memory


@dataclass(frozen=True)
class Timing:
    seconds: float  # for one call: the median of the rounds
    rerun: Call  # runs what was timed once more; the result holds until any other rerun


@dataclass(frozen=True)
class Conditions:
    """What goes on around a case's samples."""

    # Read before each sample on a GPU, where a weight's copies alone would stay in its cache.
    eviction_bytes: int = 0
    holder: Holder | None = None
    # Called on an idle device before each round and after the last, to let another process have it.
    pause: Callable[[], None] | None = None


Timer: TypeAlias = Callable[[Sequence[Work], torch.device, int, Conditions], list[Timing]]


class _Sampler(Protocol):
    def sample(self) -> _Reading: ...

    def run(self) -> Any: ...


def time_together(
    works: Sequence[Work], device: torch.device, rounds: int, conditions: Conditions
) -> list[Timing]:
    """Times what the device does. Each work's samples rotate through its calls."""
    if device.type != "cuda":
        return _run_rounds([_WallClock(work) for work in works], rounds, conditions)
    with _ready_to_capture() as pool:
        return _run_rounds([_GraphReplay(w, pool, conditions) for w in works], rounds, conditions)


def time_host(
    works: Sequence[Work], device: torch.device, rounds: int, conditions: Conditions
) -> list[Timing]:
    """Times how long an eager call holds the host. On a CPU, that includes the product."""
    return _run_rounds([_HostBatches(work, device) for work in works], rounds, conditions)


def time_wall_clock(
    works: Sequence[Work], device: torch.device, rounds: int, conditions: Conditions
) -> list[Timing]:
    """Times whole calls, each of which must wait for the device before it returns."""
    return _run_rounds([_WallClock(work) for work in works], rounds, conditions)


def time_briefly(
    works: Sequence[Work], device: torch.device, calls_each: int, rounds: int
) -> list[float]:
    """Seconds per call from a few calls of each work, in the order given: rough, but cheap.

    Nothing is checked, and a time includes its share of what marking a start and an end costs.
    """
    # The works take turns through the same copies of a weight, so that none finds one cached.
    turns = itertools.count()

    def call_all(mark: Callable[[int], object]) -> None:
        mark(0)
        for index, work in enumerate(works):
            with work.context():
                for turn in itertools.islice(turns, calls_each):
                    work.calls[turn % len(work.calls)]()
            mark(index + 1)

    samples: list[list[float]] = []
    if device.type == "cuda":
        # One graph holds every work, with events between them. A graph for each would cost more
        # to make than to run, and would end before the host had launched the next.
        events = [
            torch.cuda.Event(enable_timing=True, external=True) for _ in range(len(works) + 1)
        ]
        with _ready_to_capture() as pool:
            with _captured(pool) as graph:
                call_all(lambda index: events[index].record())
            for _ in range(rounds):
                graph.replay()
                torch.cuda.synchronize()
                samples.append([a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise(events)])
    else:
        clock: list[float] = []
        for _ in range(rounds):
            clock.clear()
            call_all(lambda _: clock.append(time.perf_counter()))
            samples.append([b - a for a, b in itertools.pairwise(clock)])
    return [statistics.median_low(own) / calls_each for own in zip(*samples, strict=True)]


def _run_rounds(samplers: Sequence[_Sampler], rounds: int, conditions: Conditions) -> list[Timing]:
    def pause() -> None:
        if conditions.pause:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            conditions.pause()

    pause()
    for sampler in samplers:
        sampler.sample()  # brings the clocks to where this load holds them
    # A hungry kernel slows the next one, so nobody keeps the same neighbour. Nothing is read
    # until the end, so a GPU never waits for the host.
    readings: dict[_Sampler, list[_Reading]] = {sampler: [] for sampler in samplers}
    for _ in range(rounds):
        pause()
        if conditions.pause and samplers:
            random.choice(samplers).sample()  # the first after a pause does wait, and is not read
        for sampler in random.sample(samplers, len(samplers)):
            readings[sampler].append(sampler.sample())
    pause()
    return [
        Timing(statistics.median(read() for read in readings[sampler]), sampler.run)
        for sampler in samplers
    ]


class _WallClock:
    def __init__(self, work: Work) -> None:
        self._calls = itertools.cycle(work.calls)
        self._context = work.context

    def sample(self) -> _Reading:
        count, elapsed = 0, 0.0
        with self._context():
            start = time.perf_counter()
            while elapsed < _CPU_SAMPLE_SECONDS:
                next(self._calls)()
                count, elapsed = count + 1, time.perf_counter() - start
        return lambda: elapsed / count

    def run(self) -> Any:
        with self._context():
            return next(self._calls)()


class _HostBatches(_WallClock):
    """Batches of calls that start on an idle device, and end without waiting for it."""

    def __init__(self, work: Work, device: torch.device) -> None:
        super().__init__(work)
        self._device = device

    def sample(self) -> _Reading:
        with self._context():
            seconds = statistics.median(self._time_batch() for _ in range(_HOST_SAMPLE_BATCHES))
        return lambda: seconds / _HOST_BATCH_CALLS

    def _time_batch(self) -> float:
        batch = list(itertools.islice(self._calls, _HOST_BATCH_CALLS))
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for call in batch:
            call()
        return time.perf_counter() - start


class _GraphReplay:
    """A CUDA graph of whole passes through the calls, which leaves the host's time out."""

    def __init__(self, work: Work, pool: Any, conditions: Conditions) -> None:
        self._conditions = conditions
        # The trial graph is kept too: destroying one may free a cuBLAS workspace that others use.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        calls = work.calls
        with work.context():
            calls[0]()  # libraries make their workspace for this stream outside the capture
            self._capture(calls, pool)
            self._graphs[-1].replay()  # a first replay also uploads the graph
            if conditions.eviction_bytes:
                return  # a second pass would find the weights cached
            pass_seconds = self.sample()() * len(calls)
            if pass_seconds < _GPU_SAMPLE_SECONDS:
                self._capture([*calls] * math.ceil(_GPU_SAMPLE_SECONDS / pass_seconds), pool)

    def sample(self) -> _Reading:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with self._set_up():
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
        with self._set_up():
            self._graphs[-1].replay()
        return self._output

    def _set_up(self) -> AbstractContextManager[None]:
        if self._conditions.eviction_bytes:
            _ballast(self._conditions.eviction_bytes).sum()  # a write would leave dirty lines
        holder = self._conditions.holder
        return holder.holding() if holder else nullcontext()

    def _capture(self, calls: Sequence[Call], pool: Any) -> None:
        with _captured(pool) as graph:
            for call in calls:
                self._output = call()
        self._graphs.append(graph)
        self._call_count = len(calls)


@contextmanager
def _ready_to_capture() -> Iterator[Any]:
    """Moves to a stream that can be captured, and yields a memory pool for the graphs."""
    torch.cuda.synchronize()
    # Memory of earlier graphs cannot be reclaimed during a capture. Freeing it for every case, and
    # allocating it anew, would take longer than a small case's samples.
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    if free_bytes < total_bytes * _LEAST_FREE_SHARE:
        torch.cuda.empty_cache()
    with torch.cuda.stream(_capture_stream()):
        yield torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()


@contextmanager
def _captured(pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    # torch.cuda.graph would empty the allocator's cache for each of hundreds of graphs.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        yield graph
    finally:
        graph.capture_end()


@functools.cache
def _ballast(size_bytes: int) -> torch.Tensor:
    return torch.ones(size_bytes // 4, device="cuda")


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
