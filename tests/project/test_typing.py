"""What a type checker makes of the public names: the driver of typing_tests/.

`pass/` has an `assert_type` for each public name, each member of a public class and the call of
each module. An error, an expression of type `Any` or a name left out fails. `fail/` has bad calls,
each marked `# E: <message> [code]`. A missing, extra or reworded error fails.
"""

import ast
import inspect
import re
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import mirgemm

ROOT = Path(__file__).parents[2]
PASSING = sorted(ROOT.glob("typing_tests/pass/*.py"))
FAILING = sorted(ROOT.glob("typing_tests/fail/*.py"))


def expected_errors(path):
    """Spells each `# E: <message>  [code]` as mypy prints it. A line may have several."""
    return [
        f"{path.relative_to(ROOT)}:{number}: error: {message.strip()}"
        for number, line in enumerate(path.read_text().splitlines(), start=1)
        for message in line.split("# E: ")[1:]
    ]


def differences(expected, output):
    expected = Counter(expected)
    reported = Counter(line for line in output.splitlines() if ": error: " in line)
    return [
        *(f"missing: {error}" for error in expected - reported),
        *(f"unexpected: {error}" for error in reported - expected),
    ]


# One test, so that mypy runs once under xdist too.
@pytest.mark.skipif(not find_spec("mypy"), reason="needs mypy")
def test_mypy_reports_just_the_marked_errors():
    # With the folder and options of `make lint`, its cache spares us analysing PyTorch again.
    files = [path.relative_to(ROOT) for path in PASSING + FAILING]
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *files], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 1, result.stdout + result.stderr
    expected = [error for path in FAILING for error in expected_errors(path)]
    if found := differences(expected, result.stdout):
        pytest.fail("\n".join(found), pytrace=False)


def test_a_missing_an_extra_and_a_reworded_error_all_show():
    error, reworded = "a.py:1: error: Bad  [misc]", "a.py:1: error: Worse  [misc]"
    assert differences([error], f"{error}\na.py:1: note: See here\nFound 1 error") == []
    assert differences([error], "") == [f"missing: {error}"]
    assert differences([error], f"{error}\n{error}") == [f"unexpected: {error}"]
    assert differences([error], reworded) == [f"missing: {error}", f"unexpected: {reworded}"]


@pytest.mark.parametrize("path", PASSING, ids=lambda path: path.name)
def test_passing_files_admit_no_any(path):
    """Otherwise `assert_type(..., Any)`, or an ignored error, would count as a check."""
    source = path.read_text()
    assert "# mypy: disallow-any-expr" in source.splitlines()
    assert not re.search(r"#\s*type:\s*ignore", source)


def outline(node):
    """An expression without its arguments, such as `mirgemm.Layer()()`."""
    if isinstance(node, ast.Call):
        return f"{outline(node.func)}()"
    if isinstance(node, ast.Attribute):
        return f"{outline(node.value)}.{node.attr}"
    return ast.unparse(node)


def needed_outlines(package):
    """How the subject of some `assert_type` has to end, for each public name."""
    for name in package.__all__:
        value = getattr(package, name)
        if not inspect.isclass(value):
            yield f"mirgemm.{name}()" if callable(value) else f"mirgemm.{name}"
            continue
        # Calling a module gives Any, unless its class says otherwise.
        if issubclass(value, torch.nn.Module):
            yield f"mirgemm.{name}()()"
        for member in {**vars(value), **inspect.get_annotations(value)}:
            if not member.startswith("_") and not hasattr(value.__base__, member):
                yield f".{member}()" if inspect.isroutine(vars(value).get(member)) else f".{member}"


def unasserted(package, sources):
    subjects = [
        outline(node.args[0])
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and outline(node.func) == "assert_type"
    ]
    return [
        needed
        for needed in needed_outlines(package)
        if not any(subject.endswith(needed) for subject in subjects)
    ]


def test_every_public_name_has_an_assert_type():
    assert unasserted(mirgemm, [path.read_text() for path in PASSING]) == []


def test_a_name_without_an_assert_type_shows():
    class Layer(torch.nn.Module):
        weight: torch.Tensor

        @classmethod
        def load(cls): ...

    package = SimpleNamespace(__all__=["Layer", "run"], Layer=Layer, run=lambda: None)
    mentions = "assert_type(mirgemm.Layer(mirgemm.run()), mirgemm.Layer)"
    assert unasserted(package, [mentions]) == [
        "mirgemm.Layer()()",
        ".load()",
        ".weight",
        "mirgemm.run()",
    ]
    subjects = ["mirgemm.Layer(4)(x)", "mirgemm.Layer.load()", "layer.weight", "mirgemm.run(1)"]
    assert unasserted(package, [f"assert_type({subject}, T)" for subject in subjects]) == []
