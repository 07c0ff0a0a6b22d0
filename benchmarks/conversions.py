"""``quantize``, ``dequantize`` and the copy whose bytes per second they are measured against."""

from functools import partial

import torch
from torch import Tensor

import mirgemm
from benchmarks.contender import Contender, Work
from benchmarks.operands import BF16, Form, Operands, Stored, relative_error

# Rounding normal data costs 0.0265 with e4m3's four significant bits, and 0.0017 with bf16's eight.
_E4M3_BOUND = 0.03
_BF16_BOUND = 0.002


def quantize(name: str, form: Form) -> Contender:
    def prepare(operands: Operands) -> Work:
        sources = operands.weights.copies(BF16)

        def error_of(result: tuple[Tensor, Tensor]) -> float:
            return relative_error(Stored(*result, form.block).exact(), sources[0].exact())

        convert = partial(mirgemm.quantize, block=form.block, per_tensor=form.per_tensor)
        calls = [partial(convert, source.values) for source in sources]
        bytes_moved = sources[0].nbytes + form.store(sources[0].values).nbytes
        return Work(calls, error_of, _E4M3_BOUND, bytes_moved)

    return Contender(name, prepare)


def dequantize(name: str, form: Form) -> Contender:
    def prepare(operands: Operands) -> Work:
        sources = operands.weights.copies(form)
        calls = [partial(mirgemm.dequantize, q.values, q.scale, q.block) for q in sources]
        bytes_moved = sources[0].nbytes + operands.weights.source.nbytes
        return Work(calls, partial(_error_against, sources[0]), _BF16_BOUND, bytes_moved)

    return Contender(name, prepare)


def _prepare_copy(operands: Operands) -> Work:
    sources = operands.weights.copies(BF16)
    calls = [partial(torch.clone, source.values) for source in sources]
    return Work(calls, partial(_error_against, sources[0]), 0, 2 * sources[0].nbytes)


def _error_against(source: Stored, result: Tensor) -> float:
    return relative_error(result, source.exact())


COPY = Contender("copy", _prepare_copy, is_peer=True)
