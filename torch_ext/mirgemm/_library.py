"""Loads the compiled library, which registers the operators with PyTorch."""

from pathlib import Path

import torch

_LIBRARY = Path(__file__).with_name("_C.abi3.so")
_OLDEST_TORCH = (2, 11)


def _load() -> None:
    # An older PyTorch would otherwise fail in the dynamic linker, naming only a missing symbol.
    # Two components are compared so that a pre-release of the oldest version passes.
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise ImportError(f"mirgemm needs PyTorch {oldest} or later, but found {torch.__version__}")
    if not _LIBRARY.is_file():
        raise ImportError(
            f"mirgemm is not built: {_LIBRARY} is missing. "
            "Run `make build` or `pip install .` in the source tree."
        )
    torch.ops.load_library(str(_LIBRARY))


_load()
ops = torch.ops.mirgemm
