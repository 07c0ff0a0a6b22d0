"""Recognises vLLM's gated activations, once PyTorch has decomposed them."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

aten = torch.ops.aten

_CAST = torch.ops.prims.convert_element_type.default
_FLOATS = torch.bfloat16, torch.float16, torch.float32
_STEPS = {
    aten.add.Tensor: "({} + {})",
    aten.mul.Tensor: "({} * {})",
    aten.div.Tensor: "({} / {})",
    aten.neg.default: "-{}",
    aten.exp.default: "exp({})",
    aten.erf.default: "erf({})",
    aten.tanh.default: "tanh({})",
    aten.sigmoid.default: "sigmoid({})",
}
_ACTIVATIONS = {
    "((g * sigmoid(g)) * up)": "silu",
    "((g / (exp(-g) + 1)) * up)": "silu",
    "(((g * 0.5) * (erf((g * 0.707107)) + 1)) * up)": "gelu",
    "(((g * 0.5) * (tanh(((g + (((g * g) * g) * 0.044715)) * 0.797885)) + 1)) * up)": "gelu_tanh",
}


class Gate(NamedTuple):
    activation: str
    result: Node


def gate_of(merged: Node) -> Gate | None:
    """The activation of the first half times the second, if nothing else reads either half."""
    formulas = _halves_of(merged)
    while readers := {user for node in formulas for user in node.users} - formulas.keys():
        step = min(readers)
        if (formula := _formula_of(step, formulas)) is None:
            return None
        if formula in _ACTIVATIONS:
            keeps_dtype = step.meta["val"].dtype == merged.meta["val"].dtype
            return Gate(_ACTIVATIONS[formula], step) if keeps_dtype and len(readers) == 1 else None
        formulas[step] = formula
    return None


def _halves_of(merged: Node) -> dict[Node, str]:
    value = merged.meta["val"]
    width = value.shape[-1]
    if not isinstance(width, int) or width % 2:
        return {}
    names = {range(width // 2): "g", range(width // 2, width): "up"}
    halves = {}
    for user in merged.users:
        if user.target is not aten.slice.Tensor or user.all_input_nodes != [merged] or user.kwargs:
            return {}
        arguments: Any = user.args
        _, dim, *bounds = arguments
        columns = range(width)[slice(*bounds)] if len(bounds) > 1 else None
        if dim not in (-1, value.dim() - 1) or columns not in names:
            return {}
        halves[user] = names[columns]
    return halves


def _formula_of(step: Node, formulas: dict[Node, str]) -> str | None:
    if step.kwargs or any(node not in formulas for node in step.all_input_nodes):
        return None
    if step.target is _CAST and step.args[1] in _FLOATS:
        return formulas[step.all_input_nodes[0]]
    if step.target not in _STEPS:
        return None
    operands = (formulas[it] if isinstance(it, Node) else f"{it:g}" for it in step.args)
    return _STEPS[step.target].format(*operands)
