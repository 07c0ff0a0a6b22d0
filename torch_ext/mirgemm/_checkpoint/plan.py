"""Where each tensor of a checkpoint goes in a model. Every check is here, and no value changes."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from mirgemm._checkpoint import experts, hf, linear
from mirgemm._checkpoint.contents import CASTABLE, Entry, Fp8Weight, contents_of, stored_of
from mirgemm._checkpoint.errors import fault, listed
from mirgemm._checkpoint.files import Files, Stored
from mirgemm._checkpoint.formats import own, recognise
from mirgemm._checkpoint.formats.base import member
from mirgemm._checkpoint.hf.models import computed_values
from mirgemm._checkpoint.naming import by_model_names
from mirgemm._checkpoint.placement import Placement
from mirgemm._checkpoint.slots import Slot, slots_of
from mirgemm._checkpoint.stacks import Stacked
from mirgemm._checkpoint.swaps import Swap, is_bare
from mirgemm.nn._float_experts import stacks_experts, stacks_of
from mirgemm.nn._float_layers import linear_class
from mirgemm.nn._scheme import Recipe
from mirgemm.nn._survey import survey


@dataclass(frozen=True)
class Fill:
    """A tensor that keeps its place and its dtype. An FP8 source is dequantized for it."""

    slot: Slot
    source: Entry | Stacked

    @property
    def stored(self) -> Stored:
        """The tensor for messages to name."""
        return stored_of(_entries_in(self.source)[0])

    def read(self) -> Tensor:
        if isinstance(self.source, Stacked):
            return self.source.read_float(self.slot.tensor.dtype)
        if not isinstance(self.source, Fp8Weight):
            return self.source.read()
        return self.source.read_float().T if self._is_conv1d() else self.source.read_float()

    def run(self, placement: Placement) -> None:
        placement.fill(self.slot, self.read())

    def check(self) -> None:
        if not isinstance(self.source, Stacked):
            self._check_fit(self.source)
        for entry in _entries_in(self.source):
            if isinstance(entry, Fp8Weight):
                entry.read_scale()

    def _check_fit(self, entry: Entry) -> None:
        stored, tensor = stored_of(entry), self.slot.tensor
        shape, dtype = tuple(tensor.shape), stored.dtype
        if isinstance(entry, Fp8Weight):
            if entry.layout.form in ("row", "block") and len(shape) == 3:
                raise stored.fault(
                    "is a stack of FP8 weights for a module that may hold them transposed or "
                    "interleaved, which is not supported"
                )
            turned = bool(entry.layout.transposed) != self._is_conv1d()
            shape, dtype = shape[::-1] if turned else shape, torch.float32
        if dtype != tensor.dtype and not (dtype in CASTABLE and tensor.dtype in CASTABLE):
            raise stored.fault(f"is {stored.dtype}, but the model needs {tensor.dtype}")
        stored.check_shape(shape)

    def _is_conv1d(self) -> bool:
        return any(name == "weight" and linear.is_conv1d(m) for m, name in self.slot.holders)


@dataclass(frozen=True)
class Plan:
    swaps: list[Swap]
    fills: deque[Fill]
    unstored: list[Slot]  # tensors that the checkpoint does not hold, and need not
    left: dict[str, str]  # why each layer without a swap stays float
    unused: list[str]  # stored tensors of modules that the model does not have
    untied: dict[str, str]  # tensors that the config ties to others, but the checkpoint does not
    recipe: Recipe | None

    def layers(self) -> list[str]:
        return [*(swap.name for swap in self.swaps), *self.left]

    def dequantized(self) -> list[str]:
        """The FP8 tensors that will be floats, by the model's names."""
        return [fill.slot.names[0] for fill in self.fills if _is_fp8(fill.source)]


def plan_for(
    model: nn.Module,
    files: Files,
    recipe: Recipe | None = None,
    skip: Sequence[str] = (),
    include: Sequence[str] = (),
    *,
    lenient: bool = False,
) -> Plan:
    """With a recipe, float weights are quantized as by `quantize_model`.

    `lenient` is for a model that was built from the checkpoint's config. As in transformers, the
    checkpoint may then hold float modules that the model lacks, and the model loses the ties
    between tensors that are stored with different values.
    """
    format = recognise(files)
    every_slot = slots_of(model)
    slots = {name: slot for slot in every_slot for name in slot.names}
    entries, stacks = by_model_names(contents_of(files, format), model, slots, format)
    if recipe is not None:
        _check_float([*entries.values(), *stacks.values()])
    untied = hf.ties.untie_differing(model, slots, entries) if lenient else {}
    if untied:
        every_slot = slots_of(model)
        slots = {name: slot for slot in every_slot for name in slot.names}
    hf.ties.join_declared(model, slots, entries)

    # Without a recipe, a head or router that is stored as FP8 is used as stored, like any layer.
    obstacles = survey(model, skip, include if recipe else ["*"], loading=True)
    if format.title == own.TITLE:
        sources = {**entries, **stacks}
        for name, obstacle in obstacles.items():
            if obstacle and _was_swapped(model, name, sources, slots):
                obstacles[name] = None

    # Each kind of layer takes what is its own. The rest has to match one to one.
    of_experts = {k: why for k, why in obstacles.items() if stacks_experts(model.get_submodule(k))}
    of_linears = {name: why for name, why in obstacles.items() if name not in of_experts}
    swaps, left = linear.claim(model, entries, slots, of_linears, recipe)
    more_swaps, more_left = experts.claim(model, stacks, slots, of_experts, recipe)
    fills = _fills({**entries, **stacks}, slots)
    extra = {name: entry for name, entry in entries.items() if name not in slots}
    unused = [stored_of(extra.pop(name)).name for name in _unused(model, extra)] if lenient else []
    if unexpected := [stored_of(entry) for entry in extra.values()]:
        names = listed([tensor.name for tensor in unexpected])
        raise fault(unexpected[0].file, f"the model has no place for {names}")

    unstored = [slot for slot in every_slot if not slot.names]
    missing: list[Slot] = []
    for slot in dict.fromkeys(slots.values()):
        if slot not in fills:
            (unstored if _is_optional(model, slot) else missing).append(slot)
    if missing:
        names = listed([slot.names[0] for slot in missing])
        raise fault(files.path, f"tensors that the model needs are missing: {names}")
    swaps, left = swaps + more_swaps, left | more_left
    return Plan(swaps, deque(fills.values()), unstored, left, unused, untied, recipe)


def _entries_in(source: Entry | Stacked) -> list[Entry]:
    return [piece.entry for piece in source.pieces] if isinstance(source, Stacked) else [source]


def _is_fp8(source: Entry | Stacked) -> bool:
    return any(isinstance(entry, Fp8Weight) for entry in _entries_in(source))


def _was_swapped(
    model: nn.Module, name: str, sources: Mapping[str, Entry | Stacked], slots: Mapping[str, Slot]
) -> bool:
    """Whether a layer was FP8 when mirgemm saved it, and can be again, whatever a survey fears."""
    layer = model.get_submodule(name)
    if not (name and is_bare(layer)):
        return False
    for attribute in stacks_of(layer) if stacks_experts(layer) else ["weight"]:
        key = member(name, attribute)
        if key not in sources or key not in slots or not _is_fp8(sources[key]):
            return False
        # Whatever is tied to the weight must have values of its own.
        tied = [
            n for n in slots[key].names if model.get_submodule(n.rpartition(".")[0]) is not layer
        ]
        if tied and not any(other in sources for other in tied):
            return False
    return True


def _is_optional(model: nn.Module, slot: Slot) -> bool:
    """transformers lets some learned parameters be missing too, which it leaves random."""
    name = slot.names[0]
    if not isinstance(slot.tensor, nn.Parameter):
        return hf.names.may_be_missing(model, name)
    never_saved = hf.names.is_never_saved(model, name)
    if not (slot.tensor.is_meta and (never_saved or hf.names.may_be_missing(model, name))):
        return never_saved
    module, _, attribute = name.rpartition(".")
    return computed_values(model, module, attribute) is not None


def _unused(model: nn.Module, extra: Mapping[str, Entry]) -> list[str]:
    """A tensor too many in a module that the model does have would change what that computes."""
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    layers = {name for name, module in model.named_modules() if linear_class(module)}

    def is_apart(name: str) -> bool:
        parts = name.split(".")
        *above, own_module = (".".join(parts[:depth]) for depth in range(len(parts)))
        return own_module not in modules and layers.isdisjoint(above)

    return [name for name, entry in extra.items() if is_apart(name) and not _is_fp8(entry)]


def _check_float(sources: Iterable[Entry | Stacked]) -> None:
    for entry in chain.from_iterable(map(_entries_in, sources)):
        if isinstance(entry, Fp8Weight):
            raise entry.values.fault(
                "is FP8 already, and is never quantized again: load it without a recipe"
            )


def _fills(sources: Mapping[str, Entry | Stacked], slots: dict[str, Slot]) -> dict[Slot, Fill]:
    fills: dict[Slot, Fill] = {}
    for name, source in sources.items():
        if name in slots:
            fill = Fill(slots[name], source)
            fill.check()
            first = fills.setdefault(fill.slot, fill)
            if first is not fill and not hf.ties.same_values(first.read(), fill.read()):
                raise fill.stored.fault(
                    f"differs from {first.stored.name}, but the model ties the two"
                )
    return fills
