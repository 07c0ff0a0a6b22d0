"""CPU tensors that end where a page begins which may not be read."""

import ctypes
import mmap

import torch

_LIBC = ctypes.CDLL(None)
_PROT_NONE = 0


def _fenced(tensor):
    source = tensor.new_empty(0).set_(tensor.untyped_storage())
    length = -(-source.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), dtype=tensor.dtype)
    fence = ctypes.c_void_p(pages.data_ptr() + length)
    assert _LIBC.mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE) == 0
    start = (length - source.nbytes) // tensor.itemsize
    pages[start : start + len(source)] = source
    return pages.as_strided(tensor.shape, tensor.stride(), start + tensor.storage_offset())


def fenced(arguments):
    """Moves the storage of each tensor among a call's keywords."""
    return {
        name: _fenced(value) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
