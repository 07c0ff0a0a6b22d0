"""Holds some SMs from another stream, as a collective does while a product overlaps it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

HELD_SMS = 8
_THREADS = 512
_SHARED_BYTES = 120 * 1024  # over half of an SM's, so that no two blocks share one
_PATIENCE_MS = 1000

# Holds are numbered from 1. Once one has run out of time, every later one ends at once.
_SOURCE = r"""
struct State {
  int arrived;    // blocks of `hold`, over all holds
  int released;   // the last hold that may end
  int timed_out;
  int sms[HELD_SMS];
};

__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ void spin_until(volatile State* state, volatile int* counter, int value) {
  const unsigned long long deadline = now_ns() + PATIENCE_MS * 1000000ull;
  while (*counter < value && !state->timed_out) {
    if (now_ns() > deadline) state->timed_out = 1;
    __nanosleep(200);
  }
}

extern "C" __global__ void hold(State* state, int number) {
  if (threadIdx.x == 0) {
    int sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    state->sms[blockIdx.x] = sm;
    atomicAdd(&state->arrived, 1);
    spin_until(state, &state->released, number);
  }
  __syncthreads();
}

extern "C" __global__ void await_hold(State* state, int number) {
  spin_until(state, &state->arrived, number * HELD_SMS);
}

extern "C" __global__ void release(volatile State* state, int number) {
  state->released = number;
}
"""
_TIMED_OUT, _SMS = 2, 3  # places in State


class Holder:
    """Its kernels are compiled at run time, so the library needs no part in this."""

    def __init__(self) -> None:
        options = [f"-DHELD_SMS={HELD_SMS}", f"-DPATIENCE_MS={_PATIENCE_MS}"]
        self._kernels: dict[str, Any] = {
            name: torch.cuda._compile_kernel(_SOURCE, name, nvcc_options=options)
            for name in ("hold", "await_hold", "release")
        }
        self._kernels["hold"].set_shared_memory_config(_SHARED_BYTES)
        self._stream = torch.cuda.Stream()
        self._state = torch.zeros(_SMS + HELD_SMS, dtype=torch.int32, device="cuda")
        self._count = 0
        torch.cuda.synchronize()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """The SMs are held from before the work queued in here starts until after it has ended.

        The host does not wait for any of this.
        """
        self._count += 1
        arguments = [self._state, self._count]
        self._stream.wait_stream(torch.cuda.current_stream())
        self._kernels["hold"](
            grid=(HELD_SMS, 1, 1),
            block=(_THREADS, 1, 1),
            args=arguments,
            shared_mem=_SHARED_BYTES,
            stream=self._stream,
        )
        self._kernels["await_hold"](args=arguments)
        try:
            yield
        finally:
            self._kernels["release"](args=arguments)

    def check(self) -> None:
        """Raises unless every hold so far lasted to its end, and the last had an SM a block."""
        torch.cuda.synchronize()
        state = self._state.tolist()
        if state[_TIMED_OUT]:
            raise RuntimeError(
                f"a sample had not ended after {_PATIENCE_MS} ms with {HELD_SMS} SMs held: "
                "does one of its kernels wait for blocks that cannot start?"
            )
        if self._count and len(set(state[_SMS:])) != HELD_SMS:
            raise RuntimeError(f"expected to hold {HELD_SMS} SMs, got {state[_SMS:]}")
