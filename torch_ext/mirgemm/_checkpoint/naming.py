"""Gives each entry of a checkpoint the name of its place in a model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from torch import nn

from mirgemm._checkpoint import hf
from mirgemm._checkpoint.contents import Entry, is_spare, stored_of
from mirgemm._checkpoint.formats import own
from mirgemm._checkpoint.formats.base import Format, member
from mirgemm._checkpoint.hf.names import ONE_EXPERT, Share, Target
from mirgemm._checkpoint.slots import Slot
from mirgemm._checkpoint.stacks import Stacked
from mirgemm._checkpoint.wrappers import plain_names
from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._float_experts import STACKS, has_usual_layout

# What most checkpoints call an expert's matrices: the stack of each, its part, and of how many.
PROJECTIONS = {
    "gate_proj": ("gate_up_proj", 0, 2),
    "up_proj": ("gate_up_proj", 1, 2),
    "down_proj": ("down_proj", 0, 1),
}


def by_model_names(
    entries: Mapping[str, Entry], model: nn.Module, slots: Mapping[str, Slot], format: Format
) -> tuple[dict[str, Entry], dict[str, Stacked]]:
    """Returns the stacks of experts apart. Drops the entries that the model is meant to lack."""
    usual = _usual_stacks(model, slots)
    targets = _targets(entries, model, slots, usual, format)
    plain: dict[str, Entry] = {}
    shares = defaultdict(list)
    turned = set()
    for stored_name, target in targets.items():
        entry, name = entries[stored_name], target.name
        stored = stored_of(entry)
        if name not in slots:
            if is_spare(stored_name, format) or is_spare(name, format):
                continue
            if hf.names.may_be_extra(model, name):
                continue
        if target.share and name in slots:
            shares[name].append((target.share, entry))
            continue
        if target.rearranged and not (target.may_be_turned and name in usual):
            raise stored.fault(f"has to be rearranged to become {name}, which is not supported")
        if name in plain:
            raise stored.fault(f"and {stored_of(plain[name]).name} are both the model's {name}")
        plain[name] = entry
        # A square stack does not show which way round it is, so it follows the module's other one.
        if target.may_be_turned and stored.shape != slots[name].tensor.shape:
            turned.add(usual[name])

    stacks = {}
    for name, own_shares in shares.items():
        if name in plain:
            other = stored_of(own_shares[0][1]).name
            raise stored_of(plain[name]).fault(f"and {other} are both for the model's {name}")
        stacks[name] = Stacked.of_shares(name, tuple(slots[name].tensor.shape), own_shares)
    for name, module in usual.items():
        if name in plain:
            shape = tuple(slots[name].tensor.shape)
            stacks[name] = Stacked.whole(shape, plain.pop(name), turned=module in turned)
    return plain, stacks


def _usual_stacks(model: nn.Module, slots: Collection[str]) -> dict[str, str]:
    """The stacks that are known to be ``[E, N, K]``, each with the name of its module."""
    return {
        member(name, stack): name
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Fp8Experts) or has_usual_layout(module)
        for stack in STACKS
        if member(name, stack) in slots
    }


def _targets(
    stored_names: Collection[str],
    model: nn.Module,
    slots: Collection[str],
    usual: Collection[str],
    format: Format,
) -> dict[str, Target]:
    names = plain_names(stored_names, slots)

    def by_rules(*, older_names: bool) -> dict[str, Target]:
        rename = hf.names.renamer(model, slots, older_names=older_names)
        # Sorted, as some rules apply only once they have seen a name that comes earlier.
        targets = {name: _target(names[name], rename, usual) for name in sorted(names)}
        return {name: targets[name] for name in names}

    if format.title != own.TITLE:
        return by_rules(older_names=True)
    # mirgemm writes the model's own names wherever it does not write the published ones.
    as_they_are = by_rules(older_names=False)
    if all(target.name in slots for target in as_they_are.values()):
        return as_they_are
    published = by_rules(older_names=True)
    return {
        name: plain if plain.share and plain.name in slots else published[name]
        for name, plain in as_they_are.items()
    }


def _target(name: str, rename: Callable[[str], Target], usual: Collection[str]) -> Target:
    """Without a rule that says otherwise, the usual names of an expert's matrices count."""
    target = rename(name)
    found = ONE_EXPERT.fullmatch(name)
    if target.rearranged or not found or found["projection"] not in PROJECTIONS:
        return target
    stack, part, parts = PROJECTIONS[found["projection"]]
    stack = rename(found["prefix"] + stack).name
    if stack not in usual:
        return target
    return Target(stack, rearranged=True, share=Share(int(found["expert"]), part, parts))
