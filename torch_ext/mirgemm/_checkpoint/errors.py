"""Errors and warnings about checkpoints, and the error for a missing package."""

import inspect
import warnings
from collections.abc import Collection
from importlib.util import find_spec
from itertools import islice
from pathlib import Path


def fault(file: Path, text: str) -> RuntimeError:
    return RuntimeError(f"mirgemm: {file}: {text}")


def check_not_pointer(file: Path, start: bytes) -> None:
    """`start` is the beginning of the file."""
    if start.startswith(b"version https://git-lfs."):
        raise fault(file, "is a Git LFS pointer, and not the file itself: run git lfs pull")


def warn(text: str) -> None:
    """Points at the line that called mirgemm."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("mirgemm."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"mirgemm: {text}", stacklevel=level)


def listed(names: Collection[str], limit: int = 4) -> str:
    """The first few names. The wrong checkpoint for a model can have thousands of them."""
    shown = ", ".join(islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def require(purpose: str, *packages: str) -> None:
    """Names every package that is missing, before any work is done."""
    if missing := [package for package in packages if find_spec(package) is None]:
        extra = "diffusers" if "diffusers" in packages else "models"
        remedy = "peft" if "peft" in packages else f"'mirgemm[{extra}]'"
        raise ModuleNotFoundError(
            f"mirgemm: {purpose} needs {' and '.join(missing)}: pip install {remedy}",
            name=missing[0],
        )
