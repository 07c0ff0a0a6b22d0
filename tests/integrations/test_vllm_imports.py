"""What holds of the vLLM plug-in with no vLLM. `tests/serving/` runs it."""

import ast
import sys
from pathlib import Path

import pytest

import mirgemm
from mirgemm import _vllm


def test_it_imports_only_public_names():
    imported = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for file in Path(_vllm.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {name for name in imported if name.startswith("mirgemm") and "._vllm." not in name}
    assert set() < ours <= {f"mirgemm.{name}" for name in mirgemm.__all__}


def test_a_vllm_that_cannot_register_it_still_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.quantization", None)
    with pytest.warns(UserWarning, match="cannot load the plug-in"):
        _vllm.register()
