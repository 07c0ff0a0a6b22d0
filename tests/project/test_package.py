"""Importing the package, and the surface that it shows."""

import inspect
import runpy
import sys
import typing
from collections.abc import Sequence
from pathlib import Path

import pytest
import torch

import mirgemm
from mirgemm import _machine
from support.process import run_python

# Read from the dispatcher, so that a new operator fails here until it has its wrapper.
OPERATORS = sorted(
    name.removeprefix("mirgemm::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("mirgemm::") and not name.startswith("mirgemm::_")
)
PYTHON_NAMES = ["Plan", "explain", "scaled_mm"]
PYTHON_NAMES += ["ConversionReport", "Fp8Experts", "Fp8Linear", "quantize_model"]
PYTHON_NAMES += ["enable_fp8_training"]
PYTHON_NAMES += ["MirgemmConfig", "from_pretrained", "load_checkpoint", "save_checkpoint"]
PYTHON_NAMES += ["WeightFormat", "read_weight_formats"]
SUBPACKAGES = {"nn", "parallel"}  # an attribute once anything has imported it
PACKAGE = Path(mirgemm.__file__).parent


def test_exports_only_the_public_names():
    public = {*OPERATORS, *PYTHON_NAMES}
    assert sorted(mirgemm.__all__) == sorted({"__version__", *public})
    assert {name for name in dir(mirgemm) if not name.startswith("_")} - SUBPACKAGES == public


def test_is_marked_as_typed():
    assert (PACKAGE / "py.typed").is_file()


def test_importing_starts_neither_cuda_nor_the_compiler(device):
    script = """
        import sys
        import torch

        before = set(sys.modules)
        import mirgemm

        assert torch.ops.mirgemm.fp8_mm.default
        assert not torch.cuda.is_initialized()
        if torch.cuda.is_available():
            assert not torch._C._cuda_hasPrimaryContext(0)
        added = set(sys.modules) - before
        slow = {"sympy", "torch._dynamo", "torch.distributed.tensor", "torch.utils.cpp_extension"}
        print(sorted(added & slow))
    """
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    assert run_python(script, **hidden).stdout == "[]\n"


@pytest.mark.cuda
def test_a_gpu_that_the_build_has_no_kernels_for_gets_a_message():
    if "PTX" in _machine.build().architectures:
        pytest.skip("needs a build without PTX")
    script = """
        import torch
        import mirgemm

        try:
            mirgemm.quantize(torch.empty(4, 4, device="cuda"))
        except RuntimeError as error:
            print(error)
    """
    # With this, the driver passes over all machine code.
    assert "rebuild with TORCH_CUDA_ARCH_LIST=" in run_python(script, CUDA_FORCE_PTX_JIT="1").stdout


@pytest.fixture
def load_unbuilt(tmp_path):
    """Runs the package's loader in a folder that holds no library."""
    loader = tmp_path / "_library.py"
    loader.write_text((PACKAGE / loader.name).read_text())
    return lambda: runpy.run_path(str(loader))


@pytest.mark.parametrize("version", ["2.11.0a0+git1234", "2.100.1", "3.0.0"])
def test_a_missing_library_says_how_to_build(load_unbuilt, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=r"not built: .*_C\.abi3\.so.*make build"):
        load_unbuilt()


@pytest.mark.parametrize("version", ["2.10.0", "2.9.1+cu128"])
def test_an_old_pytorch_is_named(load_unbuilt, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=rf"needs PyTorch 2\.11 or later.* {version[:5]}"):
        load_unbuilt()


def schema_type(annotation):
    """Spells a wrapper's annotation as a schema does."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Sequence, list):
        return f"List[{schema_type(parts[0])}]"
    if type(None) in parts:
        return f"Optional[{schema_type(parts[0])}]"
    if origin is typing.Literal:
        return "str"
    spellings = {tuple[int, int]: "List[int]", torch.dtype: "ScalarType"}
    return spellings.get(annotation, annotation.__name__)


@pytest.mark.parametrize("name", OPERATORS)
class TestWrappers:
    def test_signature_matches_the_schema(self, name):
        schema = getattr(torch.ops.mirgemm, name).default._schema
        signature = inspect.signature(getattr(mirgemm, name))
        parameters = list(signature.parameters.values())
        if name == "fp8_multi_mm":  # a schema has no default for a list of tensors, or before one
            parameters[:5] = [p.replace(default=p.empty) for p in parameters[:5]]
        assert [
            (p.name, schema_type(p.annotation), p.kind == p.KEYWORD_ONLY, p.default)
            for p in parameters
        ] == [
            (
                a.name,
                str(a.real_type),
                a.kwarg_only,
                a.default_value if a.has_default_value() else inspect.Parameter.empty,
            )
            for a in schema.arguments
        ]
        returned = signature.return_annotation
        results = typing.get_args(returned) if typing.get_origin(returned) is tuple else [returned]
        assert [schema_type(result) for result in results] == [str(r.type) for r in schema.returns]

    def test_passes_every_argument_on(self, name, monkeypatch):
        wrapper = getattr(mirgemm, name)
        signature = inspect.signature(wrapper)
        monkeypatch.setattr(sys.modules[wrapper.__module__], f"_{name}", signature.bind)
        arguments = {parameter: object() for parameter in signature.parameters}
        assert wrapper(**arguments).arguments == arguments
