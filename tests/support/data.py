"""Random tensors, and the ways to lay them out in memory."""

import math

import torch

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FP8S = (E4M3, E5M2)
FLOATS = (BF16, F16, F32)
SCALE_DTYPES = (*FLOATS, E8M0)

LAYOUTS = ("contiguous", "padded", "offset", "transposed", "strided", "broadcast")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def short_name(value):
    """Spells dtypes briefly, for test ids and failure messages."""
    return str(value).replace("torch.", "").replace("float8_", "")


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.itemsize])


def normal(shape, dtype, device, spread=1.0):
    return (torch.randn(shape, device=device) * spread).to(dtype)


def every_byte(dtype, device):
    return torch.arange(256, device=device).to(torch.uint8).view(dtype)


def scale_shape(shape, form):
    """The shape of a scale whose `form` is "tensor", "expert", "row" or a block."""
    if form == "tensor":
        return ()
    if form == "expert":
        return (shape[0], 1, 1)
    if form == "row":
        return (*shape[:-1], 1)
    cells = [-(-size // block) for size, block in zip(shape[::-1], form[::-1], strict=False)]
    return (*shape[:-2], *cells[::-1])


def block_of(form):
    return form if isinstance(form, tuple) else None


def scales(shape, form, device, dtype=F32, around=1.0):
    """Scales for a tensor of `shape`, each cell with its own value as far as `dtype` allows."""
    if form is None:
        return None
    grid = scale_shape(shape, form)
    cells = math.prod(grid)
    position = ((torch.randperm(cells, device=device) + 0.3) / max(cells, 1)).view(grid)
    if dtype == E8M0:
        return (position * 7 + math.log2(around) + 124).to(torch.uint8).view(E8M0)
    return ((position * 1.5 + 0.5) * around).to(dtype)


def _dense_strides(shape):
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def arrange(tensor, layout):
    """Copies a tensor into one of `LAYOUTS`. "broadcast" repeats its first slice; None keeps it.

    "padded_columns" gives a matrix the aligned columns that some kernels need.
    Every byte around the elements is 0xFF, a NaN in each dtype, so that a stray read shows.
    """
    if tensor is None or layout is None or tensor.dim() == 0 or tensor.numel() == 0:
        return tensor
    *outer, cols = shape = tensor.shape
    if layout == "broadcast":
        return tensor[:1].expand(shape)
    if layout == "padded_columns":
        return arrange(tensor.mT, "padded").mT
    strides, offset = {
        "contiguous": (_dense_strides(shape), 0),
        "padded": (_dense_strides([*outer, cols // 16 * 16 + 32]), 16),  # rows stay aligned
        "offset": (_dense_strides(shape), 1),
        "transposed": (_dense_strides(shape[::-1])[::-1], 0),
        "strided": ([3 * stride for stride in _dense_strides(shape)], 0),
    }[layout]
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.full(
        ((last + 256) * tensor.itemsize,), 0xFF, dtype=torch.uint8, device=tensor.device
    )
    view = storage.view(tensor.dtype).as_strided(shape, strides, offset)
    bits(view).copy_(bits(tensor))
    return view
