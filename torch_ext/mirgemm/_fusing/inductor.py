"""The passes as a custom pass of Inductor's.

It runs on forward and backward graphs once they are apart. Autograd is done with them by then, so
it does not matter that the fused operators have no gradients.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path

from torch.fx import Graph

from mirgemm._fusing import passes, tables
from mirgemm._torch_private import inductor_config, inductor_pass_class

_config = inductor_config()
_CustomGraphPass = inductor_pass_class()


class FusingPass(_CustomGraphPass):  # type: ignore[misc, valid-type]
    """Runs after ``earlier``, the pass whose place it took."""

    def __init__(self, earlier: Callable[[Graph], None] | None = None) -> None:
        self.earlier = earlier

    def __call__(self, graph: Graph) -> None:
        if self.earlier is not None:
            self.earlier(graph)
        if _config.emulate_precision_casts:  # which asks for every rounding of eager mode
            return
        passes.fuse(graph)
        if any(getattr(node.target, "namespace", None) == "mirgemm" for node in graph.nodes):
            tables.store_tables(graph)

    def uuid(self) -> object:
        """Part of the key of Inductor's caches."""
        earlier = None if self.earlier is None else self.earlier.uuid()  # type: ignore[attr-defined]
        return _hash_of_sources(), earlier


def install() -> None:
    present = _config.post_grad_custom_pre_pass
    listed = present if isinstance(present, list | tuple) else [present]
    if not any(isinstance(each, FusingPass | _Uncached) for each in listed):
        _config.post_grad_custom_pre_pass = _after(present)


def _after(present: object) -> object:
    if present is None:
        return FusingPass()
    if isinstance(present, list | tuple):  # which PyTorch 2.11 does not take
        return [*present, FusingPass()]
    assert callable(present)
    # A subclass may take more arguments than the graph, but only in releases that take lists.
    if "is_inference" in inspect.signature(present).parameters:
        return [present, FusingPass()]
    if isinstance(present, _CustomGraphPass) and present.uuid():
        return FusingPass(present)
    return _Uncached(FusingPass(present))


class _Uncached(functools.partial[None]):
    """Inductor caches nothing that a plain function has changed, and must take this for one."""


@functools.cache
def _hash_of_sources() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
