"""Steps through captured graphs, and holds what each node recorded against what it returns."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves


class _Stepper(torch.fx.Interpreter):
    def __init__(self, graph, seen):
        super().__init__(graph)
        self.extra_traceback = False
        self.seen = seen
        self.symbols = {}

    def run_node(self, node):
        result = super().run_node(node)
        if node.op != "output" and "val" in node.meta:
            pairs = zip(tree_leaves(node.meta["val"]), tree_leaves(result), strict=True)
            for recorded, real in pairs:
                self.compare(node, recorded, real)
            self.seen.add(node.target)
        return result

    def evaluate(self, recorded, real):
        """A symbol takes the value that it first meets, and must keep it."""
        if not isinstance(recorded, torch.SymInt):
            return recorded
        expression = recorded.node.expr
        if expression.is_Symbol:
            self.symbols.setdefault(expression, real)
        return int(expression.subs(self.symbols))

    def compare(self, node, recorded, real):
        if isinstance(recorded, torch.SymInt):
            assert self.evaluate(recorded, real) == real, f"{node.target}: value"
        if not torch.is_tensor(recorded):
            return
        assert recorded.dtype == real.dtype, f"{node.target}: dtype"
        assert recorded.device == real.device, f"{node.target}: device"
        assert recorded.dim() == real.dim(), f"{node.target}: shape"
        shape = tuple(map(self.evaluate, recorded.shape, real.shape))
        assert shape == real.shape, f"{node.target}: shape"
        strides = tuple(map(self.evaluate, recorded.stride(), real.stride()))
        assert strides == real.stride(), f"{node.target}: strides"


def checking_backend(seen):
    """A backend that checks forward and backward graphs, and adds their operators to `seen`."""

    def compiler(graph, _example_inputs):
        return make_boxed_func(lambda *inputs: _Stepper(graph, seen).run(*inputs))

    return aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
