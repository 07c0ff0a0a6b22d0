"""Modules that only wrap another, and put a word of their own into all of its names."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn

from mirgemm._torch_private import CHECKPOINTED_CHILD, COMPILED_CHILD, children_of, rebind_compiled

_WRAPPED = (COMPILED_CHILD, CHECKPOINTED_CHILD)
_REPLICATED = "module."  # by DataParallel and DistributedDataParallel


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """Takes the wrappers out of a model for a while. They return around any layer swapped in."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"mirgemm: model must be an nn.Module, got {type(model).__name__}")
    model = _core(model)
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = _core(model.module)
    places = [
        (parent, name, child)
        for parent in model.modules()
        if _word_of(parent) is None
        for name, child in children_of(parent).items()
        if child is not None and _word_of(child)
    ]
    try:
        for parent, name, wrapper in places:
            children_of(parent)[name] = _core(wrapper)
        yield model
    finally:
        for parent, name, wrapper in places:
            if (core := parent.get_submodule(name)) is not _core(wrapper):
                _replace_core(wrapper, core)
            children_of(parent)[name] = wrapper


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def plain_names(stored: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """What each stored name would be, had the model not been wrapped when it was saved."""
    names = {name: plain_name(name) for name in stored}
    is_replicated = all(name.startswith(_REPLICATED) for name in names.values())
    if is_replicated and not any(name.startswith(_REPLICATED) for name in wanted):
        return {name: plain.removeprefix(_REPLICATED) for name, plain in names.items()}
    return names


def _word_of(module: nn.Module) -> str | None:
    return next((word for word in _WRAPPED if word in children_of(module)), None)


def _core(module: nn.Module) -> nn.Module:
    while word := _word_of(module):
        module = module.get_submodule(word)
    return module


def _replace_core(module: nn.Module, core: nn.Module) -> nn.Module:
    word = _word_of(module)
    if word is None:
        return core
    children_of(module)[word] = _replace_core(module.get_submodule(word), core)
    if word == COMPILED_CHILD:  # its forward is bound to the module that it was given
        rebind_compiled(module)
    return module
