"""Hands the rewrites to vLLM's compiler, as the custom pass of its `CompilationConfig`."""

from pathlib import Path

from torch.fx import Graph
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from mirgemm._vllm.fusing import fuse


class FusingPass(InductorPass):
    """Runs after `earlier`, the user's own pass, whose place it took."""

    def __init__(self, earlier: InductorPass | None) -> None:
        self._earlier = earlier

    def __call__(self, graph: Graph) -> None:
        if self._earlier is not None:
            self._earlier(graph)
        fuse(graph)

    def uuid(self) -> str:
        """Part of the key of vLLM's and Inductor's caches."""
        sources = (path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py")))
        return str(self.hash_source(*sources, str(self._earlier and self._earlier.uuid())))


def install_pass(engine: VllmConfig) -> None:
    options = engine.compilation_config.inductor_compile_config
    present = options.get(current_platform.pass_key)
    if not isinstance(present, FusingPass):
        options[current_platform.pass_key] = FusingPass(present)
