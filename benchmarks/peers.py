"""The products that mirgemm is compared with."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import operands as forms
from benchmarks.contender import Call, Contender, Work
from benchmarks.operands import Form, Operands, Stored

# Peers promise no accuracy. This passes fast accumulation, and fails a misplaced scale.
ERROR_BOUND = 1e-2


def _peer(name: str, x: Form, w: Form, bind: Callable[[Stored, Stored], Call]) -> Contender:
    def prepare(operands: Operands) -> Work:
        calls = [bind(operands.x(x), copy) for copy in operands.weights.copies(w)]
        return Work(calls, partial(operands.product_error, x, w), ERROR_BOUND)

    return Contender(name, prepare, is_peer=True)


def _linear(x: Stored, w: Stored) -> Call:
    return partial(F.linear, x.values, w.values)


def _scaled_mm(x: Stored, w: Stored, *, fast: bool = False) -> Call:
    assert x.scale is not None
    assert w.scale is not None
    arguments = x.values, w.values.t(), x.scale, w.scale.t()
    return partial(torch._scaled_mm, *arguments, out_dtype=torch.bfloat16, use_fast_accum=fast)


def _deep_gemm(x: Stored, w: Stored) -> Call:
    multiply = importlib.import_module("deep_gemm").fp8_gemm_nt

    def call() -> Tensor:
        y = x.values.new_empty(len(x.values), len(w.values), dtype=torch.bfloat16)
        multiply((x.values, x.scale), (w.values, w.scale), y)
        return y

    return call


BF16 = _peer("bf16", forms.BF16, forms.BF16, _linear)
FLOAT32 = _peer("float32", forms.FLOAT32, forms.FLOAT32, _linear)

# cuBLASLt with the easiest scales: the fastest precise FP8 product that PyTorch has.
RULER = _peer("ruler", forms.TENSOR, forms.TENSOR, _scaled_mm)
PADDED_RULER = _peer(
    "ruler_padded",
    Form(per_tensor=True, pad_to=(1, 16)),
    Form(per_tensor=True, pad_to=(16, 16)),
    _scaled_mm,
)

TORCH_ROW = _peer("torch_row", forms.ROW, forms.ROW, _scaled_mm)

FP8 = (
    TORCH_ROW,
    _peer("torch_row_fast", forms.ROW, forms.ROW, partial(_scaled_mm, fast=True)),
    _peer("cublas_block", forms.GROUP_M_MAJOR, forms.BLOCK, _scaled_mm),
    *(
        [_peer("deepgemm", forms.GROUP_M_MAJOR, forms.BLOCK, _deep_gemm)]
        if importlib.util.find_spec("deep_gemm")
        else []
    ),
)
