"""How transformers matches the names in a checkpoint to those in one of its models.

For any other model, names have to match exactly.
"""

import re
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Old checkpoints store these, and models now compute them.
_FORMER_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


class Target(NamedTuple):
    name: str
    rearranged: bool  # by stacking, splitting or permuting, which has no meaning for scales


def is_transformers(model: nn.Module) -> "TypeGuard[PreTrainedModel]":
    # No model can be one of its own before this is imported, so it never has to be.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def renamer(model: nn.Module, names: Iterable[str]) -> Callable[[str], Target]:
    """From a stored tensor's name to its target. `names` are those of the model's state."""
    if not is_transformers(model):
        return lambda name: Target(name, False)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    known = dict.fromkeys(names, True)

    def rename(name: str) -> Target:
        new, rule = rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if new not in known and name in known:
            return Target(name, False)
        return Target(new, rule is not None)

    return rename


def may_be_extra(model: nn.Module, name: str) -> bool:
    if not is_transformers(model):
        return False
    return _matches(name, [*(model._keys_to_ignore_on_load_unexpected or ()), *_FORMER_BUFFERS])


def may_be_missing(model: nn.Module, name: str) -> bool:
    return is_transformers(model) and _matches(name, model._keys_to_ignore_on_load_missing or ())


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
