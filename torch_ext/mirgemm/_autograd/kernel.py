"""The autograd kernel that all operators share.

``torch.library.register_autograd`` would drop forward-mode tangents without a word, and does not
work under ``torch.func``.

It sees each element of a list of tensors as an argument of its own, such as ``w[1]``, and so do the
rules for ``vmap``.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from mirgemm import _torch_private
from mirgemm._autograd import forward_mode
from mirgemm._autograd.refusal import refuse
from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm._library import (
    Operator,
    flat_values,
    flatten,
    library,
    named_arguments,
    parameter_of,
    tensor_lists,
)

Call: TypeAlias = Mapping[str, Any]
Results: TypeAlias = Tensor | tuple[Tensor, ...]


class TensorType(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class Derivative:
    """How an operator's only result varies with one float argument.

    Each function takes the call's arguments, the incoming gradient or tangent, and the type to
    return. Of the call's tensors, it gets only those named in ``reads``: no other is kept alive.

    An operator on lists of tensors counts as one call for each of its results.
    """

    backward: Callable[[Call, Tensor, TensorType], Tensor | None]
    forward: Callable[[Call, Tensor, TensorType], Tensor]
    reads: tuple[str, ...] = ()


def _reaches(name: str, result: int) -> bool:
    return parameter_of(name)[1] in (None, result)


class _Record:
    """What is kept of a call to differentiate it. It holds no tensor. Its names are flat."""

    def __init__(
        self, operator: Operator, call: Call, derivatives: Mapping[str, Derivative]
    ) -> None:
        self.name = operator.overloadpacket.__name__
        self.lists = tensor_lists(operator)
        self.inputs = {
            name: TensorType(value.shape, value.dtype)
            for name, value in call.items()
            if isinstance(value, Tensor)
        }
        self.options = {name: value for name, value in call.items() if name not in self.inputs}
        self.derivatives = {
            name: derivatives[parameter]
            for name, kind in self.inputs.items()
            if (parameter := parameter_of(name)[0]) in derivatives and kind.dtype in FLOAT_TYPES
        }
        self.saved = self.reads(self.inputs)

    def reads(self, varying: Iterable[str]) -> list[str]:
        """The tensors that the derivatives by these inputs need."""
        derivatives = [self.derivatives[name] for name in varying if name in self.derivatives]
        read = {name for derivative in derivatives for name in derivative.reads}
        return [name for name in self.inputs if parameter_of(name)[0] in read]

    def call(self, saved: Sequence[Tensor], result: int) -> Call:
        """The arguments that one result was made from."""
        flat = self.options | dict(zip(self.saved, saved, strict=True))
        own = {parameter_of(name)[0]: flat[name] for name in flat if _reaches(name, result)}
        return dict.fromkeys(self.lists) | own

    def refusal(self, name: str, incoming: Tensor, result: TensorType) -> Tensor:
        message = (
            f"{self.name} has no gradient for {name}, of dtype {self.inputs[name].dtype}; "
            f"detach {name}, or make it under torch.no_grad()"
        )
        return refuse(incoming, result.shape, result.dtype, message)


def _total(terms: Iterable[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], start=present[0]) if present else None


def _is_wanted(node: Node) -> bool:
    """Whether the running backward pass, which may be for chosen inputs only, goes on to a node."""
    try:
        return bool(_torch_private.will_execute_node(node))
    except RuntimeError:  # as for a leaf that torch.autograd.grad was asked about
        return True


class MirgemmOperator(_torch_private.SingleLevelFunction):
    apply: Callable[..., Results]

    @staticmethod
    def forward(ctx: Any, record: _Record, run: Callable[[], Results], *inputs: Tensor) -> Results:
        results = run()
        ctx.record = record
        ctx.results = [
            TensorType(result.shape, result.dtype)
            for result in (results if isinstance(results, tuple) else [results])
        ]
        tensors = dict(zip(record.inputs, inputs, strict=True))
        # What only an unwanted gradient would read may be freed, or changed in place.
        needed = record.reads(compress(record.inputs, ctx.needs_input_grad[2:]))
        ctx.save_for_backward(*(tensors[name] if name in needed else None for name in record.saved))
        ctx.save_for_forward(*(tensors[name] for name in record.saved))
        # Zeros in place of absent tangents would be refused like real ones.
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        record: _Record = ctx.record
        saved = ctx.saved_tensors

        def gradient(name: str, is_needed: bool, edge: tuple[Node, int]) -> Tensor | None:
            incoming = [(i, g) for i, g in enumerate(grads) if g is not None and _reaches(name, i)]
            if not incoming or not is_needed:
                return None
            kind = record.inputs[name]
            if name not in record.derivatives:
                return record.refusal(name, incoming[0][1], kind) if _is_wanted(edge[0]) else None
            backward = record.derivatives[name].backward
            return _total(backward(record.call(saved, i), grad, kind) for i, grad in incoming)

        needs = ctx.needs_input_grad[2:]
        return None, None, *map(gradient, record.inputs, needs, ctx.next_functions)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Results:
        record: _Record = ctx.record
        forward_mode.note_tangents()
        given = {n: t for n, t in zip(record.inputs, tangents[2:], strict=True) if t is not None}

        def of_result(index: int, result: TensorType) -> Tensor:
            # With their own tangents, the saved tensors would give each term a tangent too.
            primals = [_torch_private.unpack_dual(t, 0)[0] for t in ctx.saved_tensors]
            call = record.call(primals, index)
            total = _total(
                record.derivatives[name].forward(call, tangent, result)
                if name in record.derivatives
                else record.refusal(name, tangent, result)
                for name, tangent in given.items()
                if _reaches(name, index)
            )
            if total is None:
                return next(iter(given.values())).new_zeros(result.shape, dtype=result.dtype)
            return total

        # Forward mode is off in here, and an outer jvp would take the result for a constant.
        with _torch_private.forward_grad_enabled(True):
            return tuple(of_result(index, result) for index, result in enumerate(ctx.results))


def _may_differentiate(args: Sequence[object]) -> bool:
    if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in args):
        return True
    return forward_mode.may_have_tangents(*args)


def register(operator: Operator, derivatives: Mapping[str, Derivative]) -> None:
    """Makes an operator differentiable in the given arguments, and refuse in all others."""

    has_lists = bool(tensor_lists(operator))

    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        def redispatch() -> Any:
            rest = keys & _torch_private.KEYS_BELOW_AUTOGRAD
            with _torch_private.below_autograd():
                return operator.redispatch(rest, *args, **kwargs)

        if not _may_differentiate(flat_values(args) if has_lists else args):
            return redispatch()
        backward, forward = torch.is_grad_enabled(), _torch_private.is_forward_grad_enabled()

        def run() -> Any:
            # apply() turns both modes off, which would hide the call from outer torch.func levels.
            # It restores them afterwards.
            torch.set_grad_enabled(backward)
            _torch_private.set_forward_grad_enabled(forward)
            # Autograd does not look into a list.
            return tuple(redispatch()) if has_lists else redispatch()

        call = flatten(operator, named_arguments(operator, args, kwargs))
        record = _Record(operator, call, derivatives)
        with _torch_private.allow_single_level_function():
            results = MirgemmOperator.apply(record, run, *map(call.get, record.inputs))
        return list(results) if has_lists else results

    library.impl(operator, kernel, "Autograd", with_keyset=True)
