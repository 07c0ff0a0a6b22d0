"""The private names of PyTorch that would fail in silence still mean what they meant.

tests/ops/test_shortcut.py does the same for the shortcut past the autograd kernel.
"""

import fnmatch

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mirgemm import _torch_private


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
