"""The private names of PyTorch that would fail in silence still mean what they meant.

tests/ops/test_shortcut.py does the same for the shortcut past the autograd kernel.
"""

import fnmatch

import pytest
import torch
from torch import nn
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.fx.experimental.proxy_tensor import make_fx

from mirgemm import _torch_private


def test_no_name_that_saves_time_has_moved():
    assert _torch_private.MOVED == []


@pytest.mark.parametrize("path", ["torch._gone:name", "torch.fx:_gone"])
def test_one_that_has_moved_is_noted(monkeypatch, path):
    monkeypatch.setattr(_torch_private, "MOVED", [])
    assert _torch_private._optional(path) is None
    assert [path] == _torch_private.MOVED


def test_a_traced_cast_is_the_one_that_is_looked_for():
    graph = make_fx(lambda x: x.half())(torch.ones(2)).graph
    assert graph.find_nodes(op="call_function", target=_torch_private.TO_COPY)


@pytest.mark.parametrize(("is_marked", "buffers"), [(False, 1), (True, 2)])
def test_inductor_stores_a_value_that_has_the_hint(is_marked, buffers):
    with FakeTensorMode() as mode:
        x = torch.ones(4, 4)
        module = make_fx(lambda x: [(x + x).sin()])(x)
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    node.meta[_torch_private.STORE_HINT] = is_marked
    lowering = GraphLowering(module, [x])
    with V.set_fake_mode(mode), V.set_graph_handler(lowering):
        lowering.run(x)
    assert len(lowering.buffers) == buffers


@_torch_private.mark_constant
def is_traced():
    return torch.compiler.is_dynamo_compiling()


@pytest.mark.usefixtures("fresh_compiler")
def test_dynamo_runs_a_function_that_is_marked_constant():
    compiled = torch.compile(lambda x: x + is_traced(), backend="eager", fullgraph=True)
    assert compiled(torch.zeros(())) == 0


@pytest.mark.parametrize("method", fnmatch.filter(dir(nn.Module), "register_*_hook"))
def test_every_kind_of_hook_is_found(method):
    module = nn.Identity()
    assert not _torch_private.has_hooks(module)
    getattr(module, method)(lambda *args: None)
    assert _torch_private.has_hooks(module)


def test_wrappers_hold_their_module_under_the_known_names():
    module = nn.Identity()
    compiled, checkpointed = torch.compile(module, backend="eager"), checkpoint_wrapper(module)
    assert _torch_private.children_of(compiled) == {_torch_private.COMPILED_CHILD: module}
    assert _torch_private.children_of(checkpointed) == {_torch_private.CHECKPOINTED_CHILD: module}
