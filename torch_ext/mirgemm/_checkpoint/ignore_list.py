"""The layers that a config lists as float. Other programs take any other for FP8."""

from collections.abc import Callable, Collection, Iterator, Sequence

from torch import Tensor, nn

from mirgemm._checkpoint import hf
from mirgemm._checkpoint.formats.base import layer_of, member
from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._float_experts import stacks_experts


def float_layers_of(
    model: nn.Module, fp8: Collection[nn.Module], projections: Callable[[str], Sequence[str]]
) -> Iterator[str]:
    """Each under the model's name, which transformers matches, and the one that servers do.

    `fp8` has the modules that are stored as FP8, and `projections` names a module's matrices.
    """
    published = hf.names.reverser(model)
    base = f"{getattr(model, 'base_model_prefix', '')}."
    for name, module in model.named_modules(remove_duplicate=False):
        if module in fp8:
            continue
        if isinstance(module, Fp8Experts) or stacks_experts(module):
            count = max(len(p) for p in module.parameters(recurse=False) if p.dim() == 3)
            stored = published(f"{name}.").removesuffix(".")
            yield from (name, stored)
            for label in projections(name):
                yield from (member(stored, f"{expert}.{label}") for expert in range(count))
        # A router may be no linear layer here, and one in a server.
        elif isinstance(weight := getattr(module, "weight", None), Tensor) and weight.dim() > 1:
            yield name
            yield name.removeprefix(base)  # as where AutoModel loads it without the head
            yield layer_of(published(member(name, "weight"))) or name
