"""``explain``, which hands a call to the native planner and adds no logic of its own."""

import inspect
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from mirgemm import _machine, _ops, _scaled_mm
from mirgemm._fakes.checks import FP8_TYPES, fail
from mirgemm._library import ops
from mirgemm._plan import Plan

Target: TypeAlias = Literal["h100", "a100", "l40s", "rtx4090", "rtx5090", "b200"]

# Each of these has a wrapper in _ops, and a twin `_explain_<name>` that returns its plan as JSON.
_OPERATORS = ("fp8_mm", "fp8_grouped_mm", "tiled_mm")


def explain(
    op: Callable[..., object], *args: object, target: Target | None = None, **kwargs: object
) -> Plan:
    """Says what ``op(*args, **kwargs)`` would run, and why. It launches nothing.

    Args:
        op: ``mirgemm.fp8_mm``, ``mirgemm.fp8_grouped_mm`` or ``mirgemm.tiled_mm``, their
            ``torch.ops.mirgemm`` spellings, or ``mirgemm.scaled_mm``.
        args: The call's arguments. Tensors may be on the meta device.
        target: A GPU to plan for, which need not be present. By default the plan is for the
            tensors' device, and for meta tensors that is the current GPU, or else the CPU.
        kwargs: The call's keyword arguments.

    Raises:
        RuntimeError: If the call is bad, with the message that ``op`` would give.
    """
    if target is not None and target not in get_args(Target):
        fail(f"target must be None or one of {get_args(Target)}, got {target!r}")
    if op is _scaled_mm.scaled_mm:
        return _explain_scaled_mm(target, _bind(op, args, kwargs))
    name = _operator_name(op)
    if op is getattr(_ops, name):
        return _explain_operator(name, target, **_bind(op, args, kwargs))
    return _explain_operator(name, target, *args, **kwargs)


def _operator_name(op: object) -> str:
    spellings = (
        (name, spelling)
        for name in _OPERATORS
        for spelling in (getattr(_ops, name), getattr(ops, name), getattr(ops, name).default)
    )
    found = next((name for name, spelling in spellings if op is spelling), None)
    if found is None:
        products = ", ".join(f"mirgemm.{name}" for name in _OPERATORS)
        fail(
            f"op must be a matrix product, {products} or mirgemm.scaled_mm, as nothing else has a "
            f"plan; got {getattr(op, '__name__', None) or repr(op)}"
        )
    return found


def _bind(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> dict[str, object]:
    """Names every argument, or raises the TypeError of a call that does not fit."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _explain_operator(name: str, target: Target | None, /, *args: object, **kwargs: object) -> Plan:
    place = None if target else torch.empty(0, device=_device_of(*args, *kwargs.values()))
    operator = getattr(ops, f"_explain_{name}")
    fields = json.loads(operator(*args, **kwargs, place=place, target=target or ""))
    fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    return Plan(device=str(target if place is None else place.device), **fields)


def _device_of(*arguments: object) -> torch.device:
    real = (value.device for value in arguments if isinstance(value, Tensor) and not value.is_meta)
    return next(real, None) or _machine.best_device()


def _explain_scaled_mm(target: Target | None, arguments: dict[str, object]) -> Plan:
    run: Callable[..., tuple[Plan, torch.dtype]] = _scaled_mm.run_as_fp8_mm
    plan, dtype = run(partial(_explain_operator, "fp8_mm", target), **arguments)
    reasons = list(plan.reasons)
    if plan.kernel and dtype in FP8_TYPES:
        reasons.append("The kernel writes float32, which further passes saturate to FP8.")
    if plan.kernel and arguments["out"] is not None:
        reasons.append("The result is then copied to out.")
    return replace(plan, reasons=tuple(reasons))
