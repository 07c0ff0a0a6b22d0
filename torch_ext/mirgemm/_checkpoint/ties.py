"""The ties between a transformers model's weights, where its config and its tensors disagree."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from mirgemm._checkpoint.hf_names import is_transformers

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


def forget_broken(model: nn.Module) -> None:
    """Keeps transformers from tying the weights again, which would overwrite one of them."""
    for _, config in _outdated_configs(model):
        setattr(config, _FLAG, False)


def _declared(model: nn.Module) -> dict[str, str]:
    """Maps each tensor that the config ties to the one that it follows."""
    if not is_transformers(model):
        return {}
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True))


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
