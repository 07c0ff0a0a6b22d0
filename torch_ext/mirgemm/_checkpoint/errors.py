"""What is raised for a bad checkpoint, and for a missing package."""

from collections.abc import Collection
from importlib.util import find_spec
from itertools import islice
from pathlib import Path


def fault(file: Path, text: str) -> RuntimeError:
    return RuntimeError(f"mirgemm: {file}: {text}")


def listed(names: Collection[str], limit: int = 4) -> str:
    """The first few names. The wrong checkpoint for a model can have thousands of them."""
    shown = ", ".join(islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def require(purpose: str, *packages: str) -> None:
    """Names every package that is missing, before any work is done."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ModuleNotFoundError(
            f"mirgemm: {purpose} needs {' and '.join(missing)}: pip install 'mirgemm[models]'",
            name=missing[0],
        )
