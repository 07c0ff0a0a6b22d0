"""Has ``quantize_dual`` compute the SwiGLU before it, or that SwiGLU's two gradients."""

from typing import NamedTuple

from torch.fx import Graph, Node

from mirgemm._fakes.dual_quantize import HALF_TYPES
from mirgemm._fusing.activations import activation_of, gate_gradient_of
from mirgemm._fusing.calls import arguments_of, calls_of, erase_unread, insert, insert_call
from mirgemm._fusing.nodes import aten, example, is_like
from mirgemm._library import Operator, ops

_RESULTS = 4  # of one quantize_dual


class _Call(NamedTuple):
    """One that the fused operators could stand in for."""

    node: Node
    values: Node  # its x, before that was made a matrix

    @property
    def options(self) -> dict[str, object]:
        arguments = arguments_of(self.node)
        return {name: arguments[name] for name in ("block", "per_tensor", "transposed")}

    def is_like(self, other: "_Call") -> bool:
        matrices = (arguments_of(call.node)["x"] for call in (self, other))
        return self.options == other.options and is_like(*matrices)

    def takes(self, *operands: Node) -> bool:
        return all(is_like(operand, self.values) and operand < self.node for operand in operands)


def fuse_swiglu(graph: Graph) -> None:
    calls = list(filter(None, map(_plain_call, calls_of(graph, ops.quantize_dual.default))))
    swiglus: dict[_Call, tuple[Node, Node]] = {}
    for call in calls:
        found = activation_of(call.values)
        if found and found.name == "silu" and found.up and call.takes(found.gate, found.up):
            swiglus[call] = found.gate, found.up

    # Up's gradient is itself a SwiGLU, of the gate and the incoming gradient.
    for of_gate, gradient in [(call, gate_gradient_of(call.values)) for call in calls]:
        for of_up, (gate, grad) in swiglus.items():
            if not gradient or gradient.gate is not gate or grad not in gradient.factors:
                continue
            up = gradient.factors[gradient.factors[0] is grad]
            pair = [of_gate, of_up]
            if of_gate.is_like(of_up) and all(call.takes(gate, grad, up) for call in pair):
                _replace(pair, ops.swiglu_grad_quantize_dual.default, grad=grad, gate=gate, up=up)
                del swiglus[of_up]
                break

    for call, (gate, up) in swiglus.items():
        _replace([call], ops.swiglu_quantize_dual.default, gate=gate, up=up)


def _plain_call(node: Node) -> _Call | None:
    """None also if anything else reads its values, which then have to be stored anyway."""
    arguments = arguments_of(node)
    values = arguments["x"]
    if any(arguments[name] is not None for name in ("scale", "offsets", "index")):
        return None
    if not arguments["as_is"] or example(values).dim() != 2:
        return None
    while len(values.users) == 1 and values.target in (aten.reshape.default, aten.view.default):
        values = values.args[0]
    is_plain = len(values.users) == 1 and example(values).dtype in HALF_TYPES
    return _Call(node, values) if is_plain else None


def _replace(calls: list[_Call], target: Operator, **operands: Node) -> None:
    first = min(calls, key=lambda call: call.node)
    x = arguments_of(first.node)["x"]
    if x is not first.values:
        operands = {
            name: insert(first.node, aten.reshape.default, (operand, x.args[1]))
            for name, operand in operands.items()
        }
    fused = insert_call(first.node, target, operands | first.options)
    for position, call in enumerate(calls):
        for result in list(call.node.users):
            index = result.args[1]
            assert isinstance(index, int)
            result.args = fused, position * _RESULTS + index
    erase_unread(call.node for call in calls)
