"""No module of the package but _torch_private uses a private name of PyTorch's."""

import ast
from pathlib import Path

import pytest
import torch

import mirgemm
from mirgemm import _torch_private

PACKAGE = Path(mirgemm.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


# Those of PyTorch's objects, and the strings that _torch_private holds.
_OBJECTS = torch.Tensor, torch.compile(torch.nn.Identity()), torch.ops.aten.mm.default
MEMBERS = {name for each in _OBJECTS for name in dir(each) if is_private(name)}
MEMBERS |= {v for k, v in vars(_torch_private).items() if k.isupper() and isinstance(v, str)}

# A layer reads its own tensors from these in every call, as nn.Module's __getattr__ is slow.
OWN_TABLES = {"self._parameters", "self._buffers"}


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    found, from_torch = set(), {"aten"}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.split(".")[0] == "torch":
                    found.update(filter(is_private, path.split(".")))
                    from_torch.add(alias.asname or alias.name.split(".")[0])

    # A subclass may override a hook such as _apply, and then call its base's.
    overridden = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    # A class may also have an attribute of its own by such a name.
    assigned = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node) in OWN_TABLES:
                continue
            if node.attr in MEMBERS or ast.unparse(node).split(".")[0] in from_torch:
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in MEMBERS:
            found.add(node.value)
    return found - overridden - assigned - {"_mirgemm"}  # our own namespace in torch.ops


def test_no_other_module_uses_one():
    files = set(PACKAGE.rglob("*.py")) - {Path(_torch_private.__file__)}
    uses = {str(file.relative_to(PACKAGE)): private_names(file.read_text()) for file in files}
    assert {file: names for file, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._dynamo", "_dynamo"),
        ("from torch.autograd.function import _SingleLevelFunction", "_SingleLevelFunction"),
        ("import torch; torch.ops.aten._to_copy", "_to_copy"),
        ("from torch.autograd import forward_ad as ad; ad._current_level", "_current_level"),
        ("layer._parameters", "_parameters"),
        ("operator._schema", "_schema"),
        ("getattr(layer, '_forward_hooks')", "_forward_hooks"),
    ],
)
def test_each_way_of_naming_one_is_found(source, name):
    assert private_names(source) == {name}
