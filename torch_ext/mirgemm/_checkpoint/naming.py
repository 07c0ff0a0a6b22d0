"""Gives each entry of a checkpoint the name of its place in a model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from torch import nn

from mirgemm._checkpoint import hf
from mirgemm._checkpoint.contents import Entry, is_spare, stored_of
from mirgemm._checkpoint.formats import own
from mirgemm._checkpoint.formats.base import Format, member
from mirgemm._checkpoint.hf.names import ONE_EXPERT, Share, Target
from mirgemm._checkpoint.slots import Slot
from mirgemm._checkpoint.stacks import Stacked
from mirgemm._checkpoint.wrappers import plain_names
from mirgemm._experts_op import GateLayout
from mirgemm.nn._experts import Fp8Experts, is_stored_transposed
from mirgemm.nn._float_experts import (
    has_known_layout,
    is_transposed,
    sizes_of,
    stacks_experts,
    stacks_of,
)

# For each layout of gate and up, what most checkpoints call an expert's matrices: the stack of
# each, its part, and of how many.
_DOWN = {"down_proj": ("down_proj", 0, 1)}
PROJECTIONS: dict[GateLayout, dict[str, tuple[str, int, int]]] = {
    "halves": {"gate_proj": ("gate_up_proj", 0, 2), "up_proj": ("gate_up_proj", 1, 2), **_DOWN},
    "interleaved": {"gate_up_proj": ("gate_up_proj", 0, 1), **_DOWN},
    "none": {"up_proj": ("up_proj", 0, 1), **_DOWN},
}


def by_model_names(
    entries: Mapping[str, Entry], model: nn.Module, slots: Mapping[str, Slot], format: Format
) -> tuple[dict[str, Entry], dict[str, Stacked]]:
    """Returns the stacks of experts apart. Drops the entries that the model is meant to lack."""
    known = _known_stacks(model, slots)
    targets = _targets(entries, model, slots, known, format)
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
        if target.rearranged and not (target.may_be_turned and name in known):
            raise stored.fault(f"has to be rearranged to become {name}, which is not supported")
        if name in plain:
            raise stored.fault(f"and {stored_of(plain[name]).name} are both the model's {name}")
        plain[name] = entry
        # A square stack does not show which way round it is, so it follows the module's other one.
        if target.may_be_turned and stored.shape != slots[name].tensor.shape:
            turned.add(known[name])

    stacks = {}
    for name, own_shares in shares.items():
        if name in plain:
            other = stored_of(own_shares[0][1]).name
            raise stored_of(plain[name]).fault(f"and {other} are both for the model's {name}")
        shape = _shape_of(name, known[name]) if name in known else tuple(slots[name].tensor.shape)
        stacks[name] = Stacked.of_shares(name, shape, own_shares)
    for name, module in known.items():
        if name in plain:
            is_turned = (module in turned) != is_stored_transposed(module)
            stacks[name] = Stacked.whole(_shape_of(name, module), plain.pop(name), turned=is_turned)
        if name in stacks:
            stacks[name] = replace(stacks[name], is_held_turned=is_transposed(module))
    return plain, stacks


def _known_stacks(model: nn.Module, slots: Collection[str]) -> dict[str, nn.Module]:
    """The stacks whose layout is known, each with its module."""
    return {
        member(name, stack): module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Fp8Experts) or (stacks_experts(module) and has_known_layout(module))
        for stack in stacks_of(module)
        if member(name, stack) in slots
    }


def _shape_of(stack: str, module: nn.Module) -> tuple[int, ...]:
    return sizes_of(module).shape_of(stack.rpartition(".")[2])


def _targets(
    stored_names: Collection[str],
    model: nn.Module,
    slots: Collection[str],
    known: Mapping[str, nn.Module],
    format: Format,
) -> dict[str, Target]:
    names = plain_names(stored_names, slots)

    def by_rules(*, older_names: bool) -> dict[str, Target]:
        rename = hf.names.renamer(model, slots, older_names=older_names)
        # Sorted, as some rules apply only once they have seen a name that comes earlier.
        targets = {name: _target(names[name], rename, known) for name in sorted(names)}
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


def _target(name: str, rename: Callable[[str], Target], known: Mapping[str, nn.Module]) -> Target:
    """Without a rule that says otherwise, the usual names of an expert's matrices count."""
    target = rename(name)
    found = ONE_EXPERT.fullmatch(name)
    if target.rearranged or not found:
        return target
    for layout, matrices in PROJECTIONS.items():
        if found["projection"] in matrices:
            stack, part, parts = matrices[found["projection"]]
            stack = rename(found["prefix"] + stack).name
            if stack in known and sizes_of(known[stack]).layout == layout:
                return Target(
                    stack, rearranged=True, share=Share(int(found["expert"]), part, parts)
                )
    return target
