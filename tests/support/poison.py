"""Poisons new memory, so that an unwritten output cannot pass on what an earlier call left."""

import ctypes
from contextlib import contextmanager
from pathlib import Path

import torch

# The stable ABI allocates CPU tensors below the dispatcher, where the deterministic mode's fill
# does not reach. The CPU allocator has a fill of its own, with no switch in Python.
_C10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
_CPU_JUNK_FILL = ctypes.c_bool.in_dll(_C10, "FLAGS_caffe2_cpu_allocator_do_junk_fill")


@contextmanager
def poisoned():
    """Fills outputs and scratch memory with NaN as they are allocated."""
    previous = torch.get_deterministic_debug_mode(), _CPU_JUNK_FILL.value
    torch.set_deterministic_debug_mode("error")
    _CPU_JUNK_FILL.value = True
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous[0])
        _CPU_JUNK_FILL.value = previous[1]
