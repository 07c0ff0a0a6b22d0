"""Modules that only wrap another, and put a word of their own into all of its names."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn

_COMPILED = "_orig_mod"
_WRAPPED = (_COMPILED, "_checkpoint_wrapped_module")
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
        for name, child in parent._modules.items()
        if child is not None and _word_of(child)
    ]
    try:
        for parent, name, wrapper in places:
            parent._modules[name] = _core(wrapper)
        yield model
    finally:
        for parent, name, wrapper in places:
            if (core := parent.get_submodule(name)) is not _core(wrapper):
                _replace_core(wrapper, core)
            parent._modules[name] = wrapper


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
    return next((word for word in _WRAPPED if word in module._modules), None)


def _core(module: nn.Module) -> nn.Module:
    while word := _word_of(module):
        module = module.get_submodule(word)
    return module


def _replace_core(module: nn.Module, core: nn.Module) -> nn.Module:
    word = _word_of(module)
    if word is None:
        return core
    module._modules[word] = _replace_core(module.get_submodule(word), core)
    if word == _COMPILED:  # its forward is bound to the module that it was given
        module._initialize()  # type: ignore[operator]
    return module
