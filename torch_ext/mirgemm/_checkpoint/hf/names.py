"""How transformers matches the names in a checkpoint to those in one of its models.

For any other model, names have to match exactly.

transformers publishes its rules, but applies them only inside its own loader and saver, to tensors
with no scales. So this module uses the internal `rename_source_key` to apply them to a name.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from torch import nn

from mirgemm.nn._float_experts import stacks_experts
from mirgemm.nn._origins import is_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedModel, WeightConverter
    from transformers.core_model_loading import WeightRenaming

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


def reverser(model: nn.Module) -> Callable[[str], str]:
    """From a tensor's name to the one that `save_pretrained` gives it, if it is only renamed."""
    if not is_transformers(model):
        return str
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, WeightRenaming, rename_source_key

    # Private, and the only record of the rules by which it was loaded, which a save reverses.
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
    renamings = (rule for rule in reversed(rules) if isinstance(rule, WeightRenaming))
    reverse = [cast(WeightRenaming, rule.reverse_transform()) for rule in renamings]
    return lambda name: rename_source_key(name, reverse, [])[0]


def published_names(
    model: nn.Module,
    state: Collection[str],
    matrices: Iterable[str],
    scaled: Collection[str],
    preferred: Mapping[str, str],
) -> dict[str, str]:
    """The names that servers know tensors by, for those that transformers finds under them too.

    Args:
        model: One of transformers'.
        state: The names of its tensors.
        matrices: Names like `experts.0.w1.weight`, for the parts of its stacks.
        scaled: The weights that are stored with a scale.
        preferred: Names to try in place of those of `save_pretrained`.
    """

    def sibling(weight: str) -> str:
        return weight.removesuffix("weight") + "input_scale"

    reverse = reverser(model)
    rename = renamer(model, {*state, *map(sibling, scaled)})
    # Sorted, as some rules apply only once they have seen a name that comes earlier.
    tried = {name: preferred.get(name) or reverse(name) for name in sorted({*state, *matrices})}
    names = {}
    for name, stored in sorted(tried.items(), key=lambda pair: pair[1]):
        if (
            rename(stored) == (Target(name) if name in state else rename(name))
            # A rule may rename a weight and leave its scale behind.
            and (name not in scaled or rename(sibling(stored)) == Target(sibling(name)))
            # In an FP8 checkpoint, transformers takes these for scales unless the model has them.
            and "scale" not in stored.split(".")
        ):
            names[name] = stored
    return names


def expert_labels(model: nn.Module) -> dict[str, list[str]]:
    """For each stack that transformers makes of an expert's matrices, what it calls those."""
    modules = {name: each for name, each in model.named_modules() if stacks_experts(each)}
    if not (modules and is_transformers(model)):
        return {}
    stacks = [
        f"{name}.{stack}"
        for name, module in modules.items()
        for stack, _ in module.named_parameters(recurse=False)
    ]
    rename = renamer(model, stacks)
    rules = filter(_stacks, _rules(model)[1])
    labels = [re.findall(r"\w+", pattern)[-2] for rule in rules for pattern in rule.source_patterns]
    found: dict[str, dict[int, str]] = {stack: {} for stack in stacks}
    for module, label in product(modules, labels):
        target = rename(f"{module}.0.{label}.weight")
        if target.share and target.name in found:
            found[target.name][target.share.part] = label
    return {stack: [parts[i] for i in sorted(parts)] for stack, parts in found.items() if parts}


def is_mistakable(layer: str) -> bool:
    """Whether transformers would take a word of a layer's name for its weight, or for a scale."""
    return re.search(r"(weight|\bscale|weight_scale(_inv)?|activation_scale)\b", layer) is not None


def splits_weights(model: nn.Module) -> bool:
    """Whether a rule splits a layer, as for DINOv2. transformers then takes no FP8 format."""
    return is_transformers(model) and any(
        len(rule.target_patterns) > 1 and rule.source_patterns[0].endswith(".weight")
        for rule in _rules(model)[1]
    )


def fails_on_compressed_tensors(model: nn.Module, *, has_blocks: bool) -> bool:
    """Whether transformers cannot load or run this model in that format."""
    if not is_transformers(model):
        return False
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    # It builds other modules for some experts, such as Llama 4's, and then finds no weights.
    # Only this internal table says which.
    rebuilt: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION
    entries = (rebuilt.get(type(module).__name__) for module in model.modules())
    if any("compressed-tensors" in entry["quantization_methods"] for entry in entries if entry):
        return True
    # With blocks, `generate` runs an encoder whose weights are still FP8. And version 5.17 hands
    # the encoder's result on as a plain dict if the model holds a tensor itself, as BART does.
    own = [*model.parameters(recurse=False), *model.buffers(recurse=False)]
    return bool(model.config.is_encoder_decoder and (has_blocks or own))


# A model's class lists the next three kinds of names in private attributes, which have no getters.


def may_be_extra(model: nn.Module, name: str) -> bool:
    if not is_transformers(model):
        return False
    return _matches(name, [*(model._keys_to_ignore_on_load_unexpected or ()), *_FORMER_BUFFERS])


def may_be_missing(model: nn.Module, name: str) -> bool:
    return is_transformers(model) and _matches(name, model._keys_to_ignore_on_load_missing or ())


def is_never_saved(model: nn.Module, name: str) -> bool:
    return is_transformers(model) and name in (model._keys_to_ignore_on_save or ())


def _rules(model: "PreTrainedModel") -> "tuple[list[WeightRenaming], list[WeightConverter]]":
    from transformers import WeightConverter
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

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
