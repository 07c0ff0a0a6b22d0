"""What a checkpoint holds: FP8 weights, each with its scales, and plain tensors."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from mirgemm._checkpoint.files import Files, Stored
from mirgemm._checkpoint.formats.base import Format, Layout, beside_stack, member
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES
from mirgemm._ops import dequantize
from mirgemm.nn._float_experts import ANY_STACK
from mirgemm.nn._scheme import Scheme

CASTABLE = (*FLOAT_TYPES, torch.float64)

# With these, other engines round results and attention's inputs to FP8. Here they stay float.
_OTHER_SCALES = ("output_scale", "kv_scale", "k_scale", "v_scale", "q_scale", "prob_scale")


@dataclass(frozen=True)
class Fp8Weight:
    """An FP8 tensor and its scales. Shapes and reads are of `[N, K]`, however it is stored.

    In a stack of experts' weights, values and scales all have one more dimension in front.
    """

    values: Stored
    scale: Stored | None
    input_scale: Stored | None
    layout: Layout
    format_title: str

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.values.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.layout.transposed else shape

    def read_values(self) -> Tensor:
        return self.values.read().mT if self.layout.transposed else self.values.read()

    def read_scale(self) -> Tensor | None:
        """Checked, and in the shape that `quantize` gives, but in the dtype that it has."""
        if self.scale is None:
            return None
        shapes = [self._experts + shape for shape in self.layout.scale_shapes(self.shape)]
        stored = shapes[0]
        is_single = self.layout.form == "tensor" or stored == (1, 1)
        if not (self._is_one_each(self.scale.shape) if is_single else self.scale.shape in shapes):
            expected = self._one_each if self.layout.form == "tensor" else f"shape {list(stored)}"
            raise self.scale.fault(
                f"must have {expected} for a weight of shape {list(self.values.shape)} "
                f"(format: {self.format_title}), got {list(self.scale.shape)}"
            )
        scale = _read_scale(self.scale, self.layout)
        if self.layout.form == "tensor":
            return scale.reshape(-1, 1, 1) if self._experts else scale.reshape(())
        return self.layout.arrange(scale.reshape(stored))

    def read_input_scale(self) -> Tensor | None:
        if self.input_scale is None or self.layout.scheme.act_quant != "static":
            return None
        if not self._is_one_each(self.input_scale.shape):
            raise self.input_scale.fault(
                f"must have {self._one_each}, got shape {list(self.input_scale.shape)}"
            )
        scale = _read_scale(self.input_scale, self.layout)
        # Inputs are multiplied by its reciprocal, which a subnormal can overflow.
        if not ((scale.float() > 0) & scale.float().reciprocal().isfinite()).all():
            raise self.input_scale.fault(
                f"must be above 0, with a finite reciprocal, got {scale.float().min().item():g}"
            )
        return scale.reshape(-1 if self._experts else ())

    def read_float(self) -> Tensor:
        values, scale = self.read_values(), self.read_scale()
        if scale is None:
            return values.float()
        if self.layout.form != "block":  # with one scale, it may even have no dimensions
            return values.float().mul_(scale.float())
        return dequantize(values, scale, self.layout.scheme.w_block, dtype=torch.float32)

    @property
    def _experts(self) -> tuple[int, ...]:
        return self.values.shape[:1] if _is_stack(self.values) else ()

    @property
    def _one_each(self) -> str:
        return "one element, or one for each expert" if self._experts else "one element"

    def _is_one_each(self, shape: tuple[int, ...]) -> bool:
        count = math.prod(shape)
        return count == 1 or (count,) == shape[:1] == self._experts


Entry: TypeAlias = Stored | Fp8Weight


def contents_of(files: Files, format: Format) -> dict[str, Entry]:
    """Which layers are FP8 is read from the dtypes: each family matches its ignore list its way."""
    entries: dict[str, Entry] = dict(files.tensors)
    for name, values in files.tensors.items():
        if values.dtype in FP8_TYPES and (layout := _layout_of(values, format)):
            weight = _with_scales(values, layout, files, format)
            layer, _, attribute = name.rpartition(".")
            if attribute == format.weight_name != "weight":
                del entries[name]
                name = member(layer, "weight")
            entries[name] = weight
            for scale in filter(None, (weight.scale, weight.input_scale)):
                entries.pop(scale.name)
    return entries


def stored_of(entry: Entry) -> Stored:
    return entry.values if isinstance(entry, Fp8Weight) else entry


def is_spare(name: str, format: Format) -> bool:
    """Whether a tensor for which the model has no place can be passed over."""
    return name.rpartition(".")[2] in (*_OTHER_SCALES, *format.spare_names)


def _is_stack(values: Stored) -> bool:
    return len(values.shape) == 3 and values.name.rpartition(".")[2] in ANY_STACK


def _layout_of(values: Stored, format: Format) -> Layout | None:
    layout = format.layout_of(values.name)
    if layout is None and _is_stack(values):  # which a format treats as a layer of that name
        return format.layout_of(member(values.name, "weight"))
    return layout


def _scale_names(values: Stored, attributes: tuple[str, ...]) -> list[str]:
    if not _is_stack(values):
        return [member(values.name.rpartition(".")[0], attribute) for attribute in attributes]
    names = [beside_stack(values.name, attribute) for attribute in attributes]
    return list(dict.fromkeys(names + [f"{values.name}_{attribute}" for attribute in attributes]))


def _with_scales(values: Stored, layout: Layout, files: Files, format: Format) -> Fp8Weight:
    def find(attributes: tuple[str, ...]) -> Stored:
        names = _scale_names(values, attributes)
        found = [files.tensors[name] for name in names if name in files.tensors]
        if not found:
            raise values.fault(
                f"is FP8, but its scale {' or '.join(names)} is missing (format: {format.title})"
            )
        if len(found) > 1:
            raise values.fault(f"has two scales, {found[0].name} and {found[1].name}")
        return found[0]

    is_matrix = len(values.shape) == 2 or _is_stack(values)
    if (layout.form in ("row", "block") or layout.transposed) and not is_matrix:
        raise values.fault(f"must have 2 dimensions, got shape {list(values.shape)}")
    scale = None if layout.form == "none" else find(format.scale_names)
    input_names = _scale_names(values, format.input_scale_names)
    lacks_input_scale = format.may_lack_input_scale and files.tensors.keys().isdisjoint(input_names)
    if layout.scheme.act_quant == "static" and lacks_input_scale:
        layout = replace(layout, scheme=replace(layout.scheme, act_quant="none"))
    input_scale = find(format.input_scale_names) if layout.scheme.act_quant == "static" else None
    if values.dtype == torch.float8_e5m2:  # activations are quantized only for e4m3 weights
        layout = replace(layout, scheme=Scheme(w_block=layout.scheme.w_block))
    return Fp8Weight(values, scale, input_scale, layout, format.title)


def _read_scale(stored: Stored, layout: Layout) -> Tensor:
    scale = layout.decode(stored.read())
    if scale.dtype not in (*FLOAT_TYPES, torch.float8_e8m0fnu):
        raise stored.fault(f"must be a float scale, got {scale.dtype}")
    if not scale.float().isfinite().all():
        raise stored.fault("holds a scale that is NaN or infinite")
    return scale
