"""Gradients: each operator's derivatives, a refusal for those it lacks, and a way past both."""

import contextlib

from mirgemm._autograd import first_order, fp8_mm, kernel, shortcut, tiled_mm
from mirgemm._library import tensor_operators

_DERIVATIVES = {
    "fp8_mm": fp8_mm.OF_PRODUCT,
    "fp8_multi_mm": fp8_mm.OF_PRODUCT,
    "_fp8_mm_grad_x": fp8_mm.OF_GRAD_X,
    "fp8_grouped_mm": fp8_mm.OF_GROUPED_PRODUCT,
    "_fp8_grouped_mm_grad_x": fp8_mm.OF_GRAD_X,
    "_sum_by_expert": fp8_mm.OF_SUM_BY_EXPERT,
    "tiled_mm": tiled_mm.OF_PRODUCT,
    "_guard": first_order.OF_GUARD,
}


def register() -> None:
    # An operator that was left out would get PyTorch's default, which drops gradients.
    for name, operator in tensor_operators().items():
        kernel.register(operator, _DERIVATIVES.get(name, {}))
        # It uses private parts of PyTorch. One that has moved should cost time, not the import.
        with contextlib.suppress(AttributeError, RuntimeError):
            shortcut.install(operator)
