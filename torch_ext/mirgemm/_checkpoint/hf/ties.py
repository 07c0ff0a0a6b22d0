"""The ties between a transformers model's weights, where its config and its tensors disagree."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mirgemm._checkpoint.contents import Entry, Fp8Weight
from mirgemm._checkpoint.formats.base import member
from mirgemm._checkpoint.slots import Slot
from mirgemm.nn._origins import is_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_FLAG = "tie_word_embeddings"


def describe(model: nn.Module, values: dict[str, Any]) -> None:
    """Clears the flag in the contents of a model's config file, if its ties are gone."""
    for path, _ in _outdated_configs(model):
        section = values
        for key in path:
            section[key] = section.get(key) or {}
            section = section[key]
        section[_FLAG] = False


def still_ties(model: nn.Module, layers: Iterable[str]) -> bool:
    """Whether the config that `describe` leaves ties the weight of any of these layers."""
    tied = set() if _outdated_configs(model) else tied_names(model)
    return not tied.isdisjoint(member(layer, "weight") for layer in layers)


def tied_names(model: nn.Module) -> set[str]:
    """The tensors at either end of a tie that the config declares."""
    ties = _declared(model)
    return {*ties, *ties.values()}


def forget_broken(model: nn.Module) -> None:
    """Keeps transformers from tying the weights again, which would overwrite one of them."""
    for _, config in _outdated_configs(model):
        setattr(config, _FLAG, False)


def untie_differing(
    model: nn.Module, slots: Mapping[str, Slot], entries: Mapping[str, Entry]
) -> dict[str, str]:
    """Parts the tied meta parameters that are stored with other values. Returns those ties."""
    broken = {}
    for name, source in _declared(model).items():
        slot = slots.get(name)
        if slot is None or name not in entries or not isinstance(slot.tensor, nn.Parameter):
            continue
        first = next(other for other in (source, *slot.names) if other in entries)
        if first != name and first in slot.names and not _alike(entries[first], entries[name]):
            module, _, attribute = name.rpartition(".")
            own = nn.Parameter(torch.empty_like(slot.tensor), slot.tensor.requires_grad)
            setattr(model.get_submodule(module), attribute, own)
            broken[name] = first
    return broken


def join_declared(model: nn.Module, slots: dict[str, Slot], entries: Mapping[str, Entry]) -> None:
    """Makes one slot of meta tensors that should be tied: accelerate builds them apart."""
    for name, source in _declared(model).items():
        slot, kept = slots.get(name), slots.get(source)
        if slot is None or kept is None or slot is kept:
            continue
        a, b = slot.tensor, kept.tensor
        if not (a.is_meta and b.is_meta and (a.shape, a.dtype) == (b.shape, b.dtype)):
            continue
        stored = [entries[other] for other in (*kept.names, *slot.names) if other in entries]
        if all(_alike(stored[0], entry) for entry in stored[1:]):
            kept.holders += slot.holders
            kept.names += slot.names
            slots |= dict.fromkeys(slot.names, kept)


def same_values(a: Tensor, b: Tensor) -> bool:
    same_kind = (a.dtype, a.shape) == (b.dtype, b.shape)
    return same_kind and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _alike(a: Entry, b: Entry) -> bool:
    if isinstance(a, Fp8Weight) or isinstance(b, Fp8Weight):
        return False
    return same_values(a.read(), b.read())


def _declared(model: nn.Module) -> dict[str, str]:
    """Maps each tensor that the config ties to the one that it follows."""
    if not is_transformers(model):
        return {}
    try:
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
    except ValueError:  # its patterns no longer pair up, as they also match an FP8 layer's scales
        return dict(model.all_tied_weights_keys)


def _outdated_configs(model: nn.Module) -> "list[tuple[tuple[str, ...], PreTrainedConfig]]":
    """One flag stands for all ties, so it has to stay while any holds, as between BART's tables."""
    ties = _declared(model)
    if not (ties and is_transformers(model)):
        return []
    state = model.state_dict(keep_vars=True)
    if any(state.get(name) is state.get(source) for name, source in ties.items()):
        return []
    return [(path, each) for path, each in _configs(model.config) if getattr(each, _FLAG, False)]


def _configs(
    config: "PreTrainedConfig", path: tuple[str, ...] = ()
) -> "Iterator[tuple[tuple[str, ...], PreTrainedConfig]]":
    yield path, config
    for key in config.sub_configs:
        if hasattr(getattr(config, key, None), "sub_configs"):
            yield from _configs(getattr(config, key), (*path, key))
