"""Linear layers, on their way from a checkpoint and to one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mirgemm._checkpoint.contents import Entry, Fp8Weight
from mirgemm._checkpoint.files import Stored
from mirgemm._checkpoint.formats.base import Layout, member
from mirgemm._checkpoint.packing import Packed
from mirgemm._checkpoint.slots import Slot
from mirgemm._checkpoint.swaps import (
    Source,
    Swap,
    float_for_fp8,
    reason_to_leave,
    release,
    trying_out,
)
from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm.nn._float_layers import bias_of, is_transposed, linear_class, weight_of
from mirgemm.nn._functional import fp8_linear
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._scheme import Recipe


@dataclass(frozen=True)
class FloatWeight:
    """A weight that is quantized as it is read."""

    values: Stored
    transposed: bool
    recipe: Recipe

    def quantize(self, bias: Tensor | None, device: torch.device) -> Fp8Linear:
        weight = self.values.check_finite(self.values.read().to(device))
        return Fp8Linear._from_floats(weight.T if self.transposed else weight, bias, self.recipe)

    def build(self, old: nn.Module, device: torch.device) -> Fp8Linear:
        return self.quantize(bias_of(old), device)


@dataclass(frozen=True)
class _AsStored:
    weight: Fp8Weight

    def build(self, old: nn.Module, device: torch.device) -> Fp8Linear:
        def placed(tensor: Tensor) -> Tensor:
            # On the CPU too: safetensors' memory is not aligned as PyTorch's is.
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)

        scale, input_scale = self.weight.read_scale(), self.weight.read_input_scale()
        return Fp8Linear._from_tensors(
            placed(self.weight.read_values()),
            None if scale is None else placed(scale),
            bias_of(old),
            None if input_scale is None else placed(input_scale),
            scheme=self.weight.layout.scheme,
        )


def claim(
    model: nn.Module,
    entries: dict[str, Entry],
    slots: dict[str, Slot],
    obstacles: Mapping[str, str | None],
    recipe: Recipe | None,
) -> tuple[list[Swap], dict[str, str]]:
    """Takes the weights of layers that will be FP8 out of `entries` and `slots`.

    Returns their swaps, and the reason for each linear layer that will stay float.
    """
    swaps, left = [], {}
    _orient(model, entries)
    for name, obstacle in obstacles.items():
        layer, key = model.get_submodule(name), member(name, "weight")
        entry = entries.get(key)
        usable = obstacle is None and key in slots
        if usable and entry is not None and (source := _source(layer, entry, recipe)):
            swaps.append(Swap(name, source, release(model, name, Fp8Linear, slots)))
            del entries[key]
        elif name == "" and isinstance(entry, Fp8Weight):
            raise entry.values.fault("is FP8, and needs an Fp8Linear or a parent to hold one")
        else:
            left[name] = reason_to_leave(obstacle, entry, recipe)
    return swaps, left


def pack(name: str, layer: Fp8Linear, *, transposed: bool) -> Packed:
    stored = layer._quantized_tensors()
    scale = stored.get("weight_scale")
    layout = Layout(layer._form(), layer._scheme, transposed)
    if scale is not None and layout.form != "block":
        scale = scale.reshape(() if layout.form == "tensor" else (layer.out_features, 1))
    return Packed(name, stored["weight"], scale, layer.input_scale, layout)


def is_conv1d(module: nn.Module) -> bool:
    return linear_class(module) is not None and is_transposed(module)


def _orient(model: nn.Module, entries: dict[str, Entry]) -> None:
    """Settles which way round the weights of Conv1D layers are, where the format does not say.

    They are as Conv1D holds them, unless one that is not square shows that they are as in Linear.
    """
    unsettled, like_linear = {}, False
    for name, layer in model.named_modules():
        entry = entries.get(member(name, "weight"))
        if not (is_conv1d(layer) and isinstance(entry, Fp8Weight)):
            continue
        if entry.layout.transposed is None and len(entry.shape) == 2:
            unsettled[member(name, "weight")] = entry
            n, k = weight_of(layer).shape
            like_linear |= n != k and entry.shape == (n, k)
    for key, entry in unsettled.items():
        entries[key] = replace(entry, layout=replace(entry.layout, transposed=not like_linear))


def _source(layer: nn.Module, entry: Entry, recipe: Recipe | None) -> Source | None:
    """What a layer's FP8 weight will come from, checked. None if it will stay float."""
    is_fp8 = isinstance(layer, Fp8Linear)
    n, k = layer.get_parameter("weight").shape if is_fp8 else weight_of(layer).shape
    if isinstance(entry, Fp8Weight):
        entry.values.check_shape((k, n) if entry.layout.transposed else (n, k))
        _try_out(entry)
        return _AsStored(entry)
    if is_fp8:
        raise float_for_fp8(entry)
    if recipe is None or entry.dtype not in FLOAT_TYPES:
        return None
    entry.check_shape((k, n) if is_transposed(layer) else (n, k))
    return FloatWeight(entry, is_transposed(layer), recipe)


def _try_out(weight: Fp8Weight) -> None:
    """Checks the scales, and lets the operator check the scheme, on the meta device."""
    scale, input_scale = (
        None if tensor is None else tensor.to("meta")
        for tensor in (weight.read_scale(), weight.read_input_scale())
    )
    w = torch.empty(weight.shape, dtype=weight.values.dtype, device="meta")
    x = torch.empty(1, w.shape[1], dtype=torch.float32, device="meta")
    with trying_out(weight):
        fp8_linear(x, w, input_scale, scale, None, weight.layout.scheme)
