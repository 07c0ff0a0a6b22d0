"""The facade of a weight's scale, which keeps the weight from being scaled twice.

``layer.weight.float()`` is a plain tensor, and ``(x @ layer.weight.T) * scale`` is as wrong as
``layer.weight * scale``. So it is the scale that refuses, and whatever is made of scales alone.
"""

import copy
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from mirgemm._facades.base import USE_STATE_DICT, Facade, mapped, stored_of, tensors_in, written_by
from mirgemm._fakes.checks import fail
from mirgemm._library import Operator
from mirgemm._torch_private import ITEM

_PRODUCT = re.compile(r"mul|div|mm|mv|dot|addr|conv")

# The memory of each scale that was last chosen for float values, which were written to its weight.
_from_values: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


class ScaleFacade(Facade):
    """A scale that can be compared, moved and written to, but multiplies no other tensor."""

    @staticmethod
    def __new__(cls, stored: Tensor) -> "ScaleFacade":
        return cls._around(stored, stored.dtype)

    @classmethod
    def _dispatch(cls, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
        is_mixed = not all(isinstance(tensor, ScaleFacade) for tensor in floats)
        if operator is ITEM or (is_mixed and _PRODUCT.search(operator.__name__)):
            _refuse()
        written = list(written_by(operator, args, kwargs))
        if operator is torch.ops.aten.copy_.default and isinstance(args[0], ScaleFacade):
            _check_replacement(args[0].stored, stored_of(args[1]))

        def unwrapped(tensor: Tensor) -> Tensor:
            return tensor.stored if isinstance(tensor, ScaleFacade) else tensor

        def wrapped(result: Tensor) -> Tensor:
            if written:
                return next((each for each in written if unwrapped(each) is result), result)
            is_scale = not is_mixed and torch.Tag.reduction not in operator.tags
            return ScaleFacade(result) if is_scale and result.is_floating_point() else result

        return mapped(wrapped, operator(*mapped(unwrapped, args), **mapped(unwrapped, kwargs)))

    def _part(self, stored: Tensor) -> "ScaleFacade":
        return ScaleFacade(stored)

    def _assign(self, data: Tensor) -> None:
        self.stored.data = stored_of(data)
        self.become(ScaleFacade(self.stored))

    def data_ptr(self) -> int:
        return self.stored.data_ptr()

    def tolist(self) -> NoReturn:
        _refuse()

    def numpy(self, *, force: bool = False) -> NoReturn:
        _refuse()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ScaleFacade":
        return ScaleFacade(copy.deepcopy(self.stored, memo))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.stored)

    # With these two, a compiler traces the stored tensor in the facade's place.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["stored"], None

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], *outline: object) -> "ScaleFacade":
        return ScaleFacade(inner["stored"])


def note_source(scale: Tensor | None, *, is_from_values: bool) -> None:
    """Notes whether a weight was last given float values, or FP8 codes."""
    if scale is not None and not scale.is_meta:
        (_from_values.add if is_from_values else _from_values.discard)(scale.untyped_storage())


def _check_replacement(scale: Tensor, new: Tensor) -> None:
    """Code that copies parameters and then buffers, as DDP does, may bring another weight's scale.

    That is harmless if it is the scale which the values were given anyway, but for their rounding.
    """
    if type(scale) is not Tensor or scale.untyped_storage() not in _from_values:
        return
    if not torch.allclose(scale.float(), new.to(scale.device, torch.float32), rtol=2**-6, atol=0):
        fail(
            "this scale was chosen for float values that were written to its weight, and another "
            "would change them: copy a layer with load_state_dict"
        )


def _refuse() -> NoReturn:
    fail(
        "an FP8 layer's weight is scaled already, as in layer.weight.float(), so its scale stays "
        f"out of products, Python numbers and files; {USE_STATE_DICT}"
    )
