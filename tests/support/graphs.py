"""Which operators a function comes to: after Inductor's graph passes, or in eager mode."""

from contextlib import contextmanager

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import _recursive_post_grad_passes, compile_fx, fake_tensor_prop
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V


class Recorder:
    """A back end that keeps the graphs that Inductor would lower, and runs them as they are."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        return compile_fx(module, inputs, inner_compile=self._finish)

    def _finish(self, module, inputs, is_inference=False, **_):
        view_to_reshape(module)
        with torch.no_grad():
            mode = fake_tensor_prop(module, inputs)
        with V.set_fake_mode(mode):
            _recursive_post_grad_passes(module, is_inference)
        self.graphs.append(module.graph)
        return make_boxed_func(module)


def our_calls(graph):
    return [node for node in graph.nodes if getattr(node.target, "namespace", "") == "mirgemm"]


def summary(graph):
    """The names of mirgemm's operators in order, each with a "+" if it adds a residual."""

    def name(node):
        given = zip(node.target._schema.arguments, node.args, strict=False)
        adds = any(entry.name == "residual" and value is not None for entry, value in given)
        return node.target.overloadpacket.__name__.removeprefix("fp8_") + "+" * adds

    return " ".join(map(name, our_calls(graph)))


def compiled(function, *args, **options):
    """Returns a function's results, and its one forward graph."""
    recorder = Recorder()
    results = torch.compile(function, backend=recorder, fullgraph=True, **options)(*args)
    return results, recorder.graphs[0]


@contextmanager
def called():
    """Yields a list that is filled at the end. A mode would see more, but turn fusing off."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    for event in profile.function_events:
        namespace, _, name = event.name.partition("::")
        if namespace.endswith("mirgemm") or name == "rms_norm":
            names.append(name.removeprefix("fp8_"))
