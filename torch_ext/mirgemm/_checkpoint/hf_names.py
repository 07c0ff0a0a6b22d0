"""How transformers matches the names in a checkpoint to those in one of its models.

For any other model, names have to match exactly.
"""

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from mirgemm.nn._float_experts import STACKS, stacks_experts
from mirgemm.nn._origins import is_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter, WeightRenaming

# Old checkpoints store these, and models now compute them.
_FORMER_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")

ONE_EXPERT = re.compile(r"(?P<prefix>(.*\.)?)(?P<expert>[0-9]{1,9})\.(?P<projection>\w+)\.weight")


class Share(NamedTuple):
    """The part of a stack that one matrix is. Gate and up are parts 0 and 1 of 2."""

    expert: int
    part: int
    parts: int


class Target(NamedTuple):
    name: str
    rearranged: bool = False  # by stacking, splitting or permuting
    # The two rearrangements that scales can follow:
    share: Share | None = None
    may_be_turned: bool = False  # a stack that is [E, K, N] in some checkpoints


def renamer(
    model: nn.Module, names: Iterable[str], *, older_names: bool = True
) -> Callable[[str], Target]:
    """From a stored tensor's name to its target. `names` are those of the model's state.

    Without `older_names`, only the rules that make stacks of experts apply.
    """
    if not is_transformers(model):
        return Target
    from transformers.core_model_loading import rename_source_key

    renamings, converters = _rules(model)
    if not older_names:
        renamings, converters = [], [rule for rule in converters if _stacks(rule) or _turns(rule)]
    known = dict.fromkeys(names, True)
    prefix = model.base_model_prefix if older_names else None

    def rename(name: str) -> Target:
        new, pattern = rename_source_key(name, renamings, converters, prefix, known)
        if new not in known and name in known:
            return Target(name)
        if pattern is None:
            return Target(new)
        # Submodels may each have a rule with this pattern. Unless they agree, none is followed.
        targets = {
            Target(new, True, _share(name, pattern, rule), _turns(rule))
            for rule in converters
            if pattern in rule.source_patterns
        }
        return targets.pop() if len(targets) == 1 else Target(new, True)

    return rename


def projections_of(model: nn.Module) -> dict[str, list[str]]:
    """What transformers calls an expert's gate, up and down, for each module that it stacks."""
    modules = [name for name, module in model.named_modules() if stacks_experts(module)]
    if not (modules and is_transformers(model)):
        return {}
    rename = renamer(model, (f"{module}.{stack}" for module in modules for stack in STACKS))
    rules = filter(_stacks, _rules(model)[1])
    labels = [re.findall(r"\w+", pattern)[-2] for rule in rules for pattern in rule.source_patterns]
    projections = {}
    for module in modules:
        targets = {label: rename(f"{module}.0.{label}.weight") for label in labels}
        found = {(t.name, t.share.part): label for label, t in targets.items() if t.share}
        gate_up, down = (f"{module}.{stack}" for stack in STACKS)
        parts = (gate_up, 0), (gate_up, 1), (down, 0)
        if found.keys() >= set(parts):
            projections[module] = [found[part] for part in parts]
    return projections


def may_be_extra(model: nn.Module, name: str) -> bool:
    if not is_transformers(model):
        return False
    return _matches(name, [*(model._keys_to_ignore_on_load_unexpected or ()), *_FORMER_BUFFERS])


def may_be_missing(model: nn.Module, name: str) -> bool:
    return is_transformers(model) and _matches(name, model._keys_to_ignore_on_load_missing or ())


def is_never_saved(model: nn.Module, name: str) -> bool:
    return is_transformers(model) and name in (model._keys_to_ignore_on_save or ())


def _rules(model: "PreTrainedModel") -> "tuple[list[WeightRenaming], list[WeightConverter]]":
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, WeightConverter)]


def _stacks(rule: "WeightConverter") -> bool:
    """Whether all that it does is to stack the experts' matrices, with gate's rows before up's."""
    merge, join = ("MergeModulelist", {"dim": 0}), ("Concatenate", {"dim": 1})
    expected = {1: [merge], 2: [merge, join]}.get(len(rule.source_patterns))
    return _steps(rule) == expected and len(rule.target_patterns) == 1


def _turns(rule: "WeightConverter") -> bool:
    return _steps(rule) == [("Transpose", {"dim0": 1, "dim1": 2, "check_dims": True})]


def _share(name: str, pattern: str, rule: "WeightConverter") -> Share | None:
    found = ONE_EXPERT.fullmatch(name)
    if found is None or not _stacks(rule):
        return None
    sources = rule.source_patterns
    return Share(int(found["expert"]), sources.index(pattern), len(sources))


def _steps(rule: "WeightConverter") -> list[tuple[str, dict[str, object]]]:
    """The class of each of its operations, and the settings that it was given."""
    return [
        (type(step).__name__, {key: val for key, val in vars(step).items() if val is not None})
        for step in rule.operations
    ]


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
