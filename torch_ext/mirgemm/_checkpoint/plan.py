"""Where each tensor of a checkpoint goes in a model. Every check is here, and nothing changes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from mirgemm._checkpoint import hf_names, linear
from mirgemm._checkpoint.contents import Entry, Fp8Weight, contents_of, is_spare, stored_of
from mirgemm._checkpoint.errors import fault, listed
from mirgemm._checkpoint.files import Files
from mirgemm._checkpoint.formats import own, recognise
from mirgemm._checkpoint.formats.base import Format
from mirgemm._checkpoint.slots import Slot, slots_of
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES
from mirgemm.nn._report import ConversionReport
from mirgemm.nn._scheme import Recipe
from mirgemm.nn._survey import survey

_CASTABLE = (*FLOAT_TYPES, torch.float64)
_EXPERT = re.compile(r"(^|\.)experts\.\d+\.")


@dataclass(frozen=True)
class Fill:
    """A tensor that keeps its place and its dtype. An FP8 source is dequantized for it."""

    slot: Slot
    source: Entry

    def read(self) -> Tensor:
        if not isinstance(self.source, Fp8Weight):
            return self.source.read()
        return self.source.read_float().T if self._is_conv1d() else self.source.read_float()

    def run(self, meta_device: torch.device) -> None:
        self.slot.fill(self.read(), meta_device)

    def check(self) -> None:
        stored, tensor = stored_of(self.source), self.slot.tensor
        shape, dtype = tuple(tensor.shape), stored.dtype
        if isinstance(self.source, Fp8Weight):
            turned = bool(self.source.layout.transposed) != self._is_conv1d()
            shape, dtype = shape[::-1] if turned else shape, torch.float32
        if dtype in FP8_TYPES and len(shape) == 3 and dtype != tensor.dtype:
            raise stored.fault("is a stack of FP8 weights, and stacked experts are not supported")
        if dtype != tensor.dtype and not (dtype in _CASTABLE and tensor.dtype in _CASTABLE):
            raise stored.fault(f"is {stored.dtype}, but the model needs {tensor.dtype}")
        stored.check_shape(shape)
        if isinstance(self.source, Fp8Weight):
            self.source.read_scale()

    def _is_conv1d(self) -> bool:
        return any(name == "weight" and linear.is_conv1d(m) for m, name in self.slot.holders)


@dataclass(frozen=True)
class Plan:
    swaps: list[linear.Swap]
    fills: list[Fill]
    unstored: list[Slot]  # buffers that the checkpoint does not hold, and need not
    left: dict[str, str]  # why each linear layer without a swap stays float

    def idle(self, skip: Iterable[str]) -> list[str]:
        """The globs that match no layer, and so are probably mistyped."""
        return [glob for glob in skip if not any(fnmatchcase(name, glob) for name in self.left)]


def plan_for(
    model: nn.Module, files: Files, recipe: Recipe | None = None, skip: Sequence[str] = ()
) -> Plan:
    """With a recipe, float weights are quantized but for those that `skip` matches."""
    format = recognise(files)
    every_slot = slots_of(model)
    slots = {name: slot for slot in every_slot for name in slot.names}
    entries = _by_model_names(contents_of(files, format), model, slots, format)
    if recipe is not None:
        _check_float(entries.values())

    # Each kind of layer takes what is its own. The rest has to match one to one.
    swaps, left = linear.claim(model, entries, slots, survey(model, skip), recipe)
    fills = _fills(entries, slots)
    if unexpected := [stored_of(entry) for name, entry in entries.items() if name not in slots]:
        names = listed([tensor.name for tensor in unexpected])
        raise fault(unexpected[0].file, f"the model has no place for {names}")

    unstored = [slot for slot in every_slot if not slot.names]
    missing: list[Slot] = []
    for slot in dict.fromkeys(slots.values()):
        if slot not in fills:
            is_buffer = not isinstance(slot.tensor, nn.Parameter)
            optional = is_buffer and hf_names.may_be_missing(model, slot.names[0])
            (unstored if optional else missing).append(slot)
    if missing:
        names = listed([slot.names[0] for slot in missing])
        raise fault(files.path, f"tensors that the model needs are missing: {names}")
    return Plan(swaps, list(fills.values()), unstored, left)


def report_of(swapped: Mapping[str, linear.Swapped], plan: Plan) -> ConversionReport:
    return ConversionReport(
        converted={name: layer.description for name, layer in swapped.items()},
        left=plan.left,
        bytes_before=sum(layer.bytes_before for layer in swapped.values()),
        bytes_after=sum(layer.bytes_after for layer in swapped.values()),
    )


def _by_model_names(
    entries: dict[str, Entry], model: nn.Module, slots: dict[str, Slot], format: Format
) -> dict[str, Entry]:
    """Also drops the entries that the model is meant to do without."""
    if format.title == own.TITLE and entries.keys() <= slots.keys():
        return entries  # saved from such a model, so rules for older names must not apply
    rename = hf_names.renamer(model, slots)
    renamed: dict[str, Entry] = {}
    for stored_name, entry in entries.items():
        name, rearranged = rename(stored_name)
        if name not in slots and (is_spare(name, format) or hf_names.may_be_extra(model, name)):
            continue
        stored = stored_of(entry)
        if (rearranged or name not in slots) and _is_stacked(stored_name, name, slots):
            raise stored.fault(
                "belongs to one expert, but the model stacks its experts, which is not supported"
            )
        if rearranged:
            raise stored.fault(f"has to be rearranged to become {name}, which is not supported")
        if name in renamed:
            raise stored.fault(f"and {stored_of(renamed[name]).name} are both the model's {name}")
        renamed[name] = entry
    return renamed


def _is_stacked(stored_name: str, name: str, slots: dict[str, Slot]) -> bool:
    if not _EXPERT.search(stored_name):
        return False
    experts = name.rpartition("experts.")[0] + "experts."
    return any(key.startswith(experts) and slot.tensor.dim() == 3 for key, slot in slots.items())


def _check_float(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if isinstance(entry, Fp8Weight):
            raise entry.values.fault(
                "is FP8 already, and is never quantized again: load it without a recipe"
            )


def _fills(entries: dict[str, Entry], slots: dict[str, Slot]) -> dict[Slot, Fill]:
    fills: dict[Slot, Fill] = {}
    for name, entry in entries.items():
        if name in slots:
            fill = Fill(slots[name], entry)
            fill.check()
            first = fills.setdefault(fill.slot, fill)
            if first is not fill and not _same_values(first.read(), fill.read()):
                raise stored_of(entry).fault(
                    f"differs from {stored_of(first.source).name}, but the model ties the two"
                )
    return fills


def _same_values(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
