"""Sees through PEFT's wrappers, so that a model converts alike with adapters and without.

It imports nothing of PEFT's.

So ``skip`` and ``include`` may use the names that layers had before they were wrapped.
"""

from collections.abc import Iterator

from torch import nn

from mirgemm._torch_private import CHILDREN, children_of

# The child in which each of PEFT's wrappers holds the model or layer that it adapts.
_ADAPTED = ("base_model", "model", "base_layer")
# As that, for a module in ``modules_to_save``, of which the wrapper trains a copy.
_COPIED = "original_module"


def without_adapters(module: nn.Module) -> nn.Module:
    """The module as it was before PEFT. It is for reading only, and shares all of its layers."""
    children = children_of(module)
    if _is_pefts(module):
        for name in *_ADAPTED, _COPIED:
            if (child := children.get(name)) is not None:
                return without_adapters(child)
    bare = {name: c if c is None else without_adapters(c) for name, c in children.items()}
    if all(bare[name] is child for name, child in children.items()):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module) | {CHILDREN: bare})
    return twin


def is_in_adapter(model: nn.Module, name: str) -> bool:
    """Whether PEFT has added this layer, or trains a copy of it."""
    return any(_is_pefts(parent) and step not in _ADAPTED for parent, step in _path(model, name))


def note_transposition(model: nn.Module, name: str) -> None:
    """Tells the adapters of a ``Conv1D`` that its weight is now ``[N, K]``."""
    for parent, step in _path(model, name):
        if step == "base_layer" and _is_pefts(parent):
            for part in parent.modules():
                if "fan_in_fan_out" in vars(part):
                    vars(part)["fan_in_fan_out"] = False


def _path(model: nn.Module, name: str) -> Iterator[tuple[nn.Module, str]]:
    """Each module on the way to a submodule, with the name of the next."""
    for step in name.split(".") if name else ():
        yield model, step
        model = model.get_submodule(step)


def _is_pefts(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)
