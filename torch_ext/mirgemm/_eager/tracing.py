"""Records a module's forward by running its code on stand-ins.

``torch.fx`` would run it on the real module, with its real globals, and so would neither notice a
side effect nor know which settings the result depends on. Here the code can reach only what it is
handed. So a trace that ends has no side effects, and its facts are complete.
"""

import builtins
import dis
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from mirgemm._eager.facts import Facts, Input
from mirgemm._eager.symbols import Symbol, UntraceableError, is_constant, require, stand_in_for
from mirgemm._fusing.calls import insert_call
from mirgemm._library import ops
from mirgemm._torch_private import BUFFERS, PARAMETERS, children_of
from mirgemm.nn._linear import Fp8Linear

# Code with these could write to something, or go on after a stand-in has refused.
_FORBIDDEN = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "POP_EXCEPT")
_LAYER_FORWARD = Fp8Linear.forward
_PASSED_ON = {"x_scale": "input_scale", "w_scale": "weight_scale", "bias": "bias"}


def trace(module: nn.Module, dtype: torch.dtype, width: int) -> tuple[Graph, Facts]:
    """For ``module(x)`` in eval mode. The graph takes x, and then the tensors in the facts."""
    graph = Graph()
    output = graph.output(None)
    x = Symbol(_new_input(graph, torch.empty(2, width, dtype=dtype, device="meta")))
    root = _Reader(module, Facts(type(module)), graph)
    result = root.call(x)
    require(isinstance(result, Symbol))
    output.args = (result.node,)
    return graph, root.facts


class _Reader:
    """Reads a module for traced code, and notes what it has read."""

    def __init__(self, module: nn.Module, facts: Facts, graph: Graph) -> None:
        for name in "__call__", "__getattr__", "__getattribute__":
            require(getattr(type(module), name) is getattr(nn.Module, name))
        self.module, self.facts, self.graph = module, facts, graph

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if type(self.module) is Fp8Linear:
            return self._product(*args, **kwargs)
        return self._method("forward")(*args, **kwargs)

    def read(self, name: str) -> Any:
        require(type(self.module) is not Fp8Linear)  # which shows facades, and not what it stores
        state = vars(self.module)
        if name == "training":
            return False
        if hasattr(type(self.module), name):
            return self._method(name)
        if name in state:
            value = self.facts.attributes[name] = state[name]
            require(is_constant(value) or stand_in_for(value) is not None)
            return value if is_constant(value) else stand_in_for(value)
        if name in children_of(self.module):
            return self._child(name)
        node = self._tensor(name)
        # A vector broadcasts alike with an input of any rank.
        require(node is None or node.meta["val"].dim() == 1)
        return node and Symbol(node)

    def children(self) -> Iterator["_StandIn"]:
        iterate = getattr(type(self.module), "__iter__", None)
        require(iterate in (nn.Sequential.__iter__, nn.ModuleList.__iter__))
        self.facts.order = list(children_of(self.module))
        return map(self._child, self.facts.order)

    def _method(self, name: str) -> Callable[..., Any]:
        function = self.facts.methods[name] = inspect.getattr_static(type(self.module), name)
        return partial(_confined(function), _StandIn(self))

    def _child(self, name: str) -> "_StandIn":
        child = children_of(self.module)[name]
        assert child is not None
        facts = self.facts.children.setdefault(name, Facts(type(child)))
        return _StandIn(_Reader(child, facts, self.graph))

    def _tensor(self, name: str, *, is_passed_on: bool = False) -> Node | None:
        state, inputs = vars(self.module), self.facts.inputs
        table = PARAMETERS if name in state[PARAMETERS] else BUFFERS
        if (tensor := state[table][name]) is None:
            self.facts.absent[name] = table
            return None
        nodes: list[Node] = self.graph.find_nodes(op="placeholder")
        if name not in inputs:
            like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            inputs[name] = Input(table, len(nodes), None if is_passed_on else like)
            nodes.append(_new_input(self.graph, like))
        return nodes[inputs[name].position]

    def _product(self, input: Symbol) -> Symbol:
        """What ``Fp8Linear.forward`` does with no gradient and no autocast."""
        self.facts.methods["forward"] = _LAYER_FORWARD
        scheme = self.facts.attributes["_scheme"] = vars(self.module)["_scheme"]
        call = {"x": input.node, "w": self._tensor("weight"), **scheme.keywords()}
        for argument, name in _PASSED_ON.items():
            call[argument] = self._tensor(name, is_passed_on=True)
        return Symbol(insert_call(self.graph.output_node(), ops.fp8_mm.default, call))


class _StandIn:
    """What traced code gets in place of a module."""

    def __init__(self, reader: _Reader) -> None:
        self.reader = reader

    def __getattribute__(self, name: str) -> Any:
        return _reader_of(self).read(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _reader_of(self).call(*args, **kwargs)

    def __iter__(self) -> Iterator["_StandIn"]:
        return _reader_of(self).children()

    def __bool__(self) -> bool:
        kind = type(_reader_of(self).module)
        require(not hasattr(kind, "__len__") and not hasattr(kind, "__bool__"))
        return True

    def __eq__(self, other: object) -> bool:
        raise UntraceableError


def _reader_of(stand_in: _StandIn) -> _Reader:
    reader: _Reader = object.__getattribute__(stand_in, "reader")
    return reader


def _confined(function: Any) -> FunctionType:
    """The same code, with stand-ins for the globals that have one, and without the others."""
    require(isinstance(function, FunctionType) and not function.__closure__)
    code, defaults = function.__code__, function.__defaults__ or ()
    require(not any(each.opname in _FORBIDDEN for each in dis.get_instructions(code)))
    require(not any(isinstance(each, CodeType) for each in code.co_consts))
    require(all(map(is_constant, defaults)))
    visible = ChainMap(function.__globals__, vars(builtins))
    names = {name: own for name in code.co_names if (own := stand_in_for(visible.get(name)))}
    return FunctionType(code, {**names, "__builtins__": {}}, argdefs=defaults)


def _new_input(graph: Graph, value: Tensor) -> Node:
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_before(inputs[-1].next if inputs else graph.output_node()):
        node = graph.placeholder(f"input_{len(inputs)}")
    node.meta["val"] = value
    return node
