"""Finds the tensors of a model that share memory."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations

import torch
from torch import Tensor, nn


def tied_tensors(model: nn.Module) -> dict[str, str]:
    """Maps the name of each parameter or buffer that shares memory to one that it shares with."""
    by_storage = defaultdict(list)
    for name, tensor in _tensors(model):
        if type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided:
            # Unlike its address, a storage's identity also tells meta tensors apart.
            by_storage[tensor.untyped_storage()].append((name, _bytes_of(tensor)))

    ties: dict[str, str] = {}
    for users in by_storage.values():
        # Tensors that were loaded from one buffer share a storage, but no bytes.
        for (name, own), (other_name, other) in permutations(users, 2):
            if max(own.start, other.start) < min(own.stop, other.stop):
                ties.setdefault(name, other_name)
    return ties


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Lists a tensor once for each module that holds it, however many names that module has."""
    for prefix, module in model.named_modules():
        yield from module.named_parameters(prefix, recurse=False, remove_duplicate=False)
        yield from module.named_buffers(prefix, recurse=False, remove_duplicate=False)


def _bytes_of(tensor: Tensor) -> range:
    """The part of its storage between a tensor's first and last byte."""
    first = int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = first + sum((size - 1) * stride for size, stride in steps)
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)
