"""Linear layers, on their way from a checkpoint and to one.

Another kind of layer needs what is here: a `claim` that takes its entries and slots, and gives
swaps, and a way to become `Packed` weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mirgemm._checkpoint.contents import Entry, Fp8Weight
from mirgemm._checkpoint.files import Stored
from mirgemm._checkpoint.formats.base import Layout, ScaleForm, member
from mirgemm._checkpoint.packing import Packed
from mirgemm._checkpoint.slots import Slot
from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm.nn._float_layers import bias_of, is_transposed, linear_class, weight_of
from mirgemm.nn._functional import fp8_linear
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._scheme import Recipe, quantize_weight, scheme_of


@dataclass(frozen=True)
class FloatWeight:
    """A weight that is quantized as it is read."""

    values: Stored
    transposed: bool
    recipe: Recipe

    def quantize(self, bias: Tensor | None, device: torch.device) -> Fp8Linear:
        weight = self.values.read().to(device)
        q, scale = quantize_weight(weight.T if self.transposed else weight, self.recipe)
        return Fp8Linear._from_tensors(q, scale, bias, scheme=scheme_of(self.recipe))


@dataclass(frozen=True)
class Swapped:
    """What the report says of one layer."""

    description: str
    bytes_before: int
    bytes_after: int

    @classmethod
    def of(cls, layer: Fp8Linear, dtype_before: torch.dtype) -> "Swapped":
        float_dtype = dtype_before if dtype_before in FLOAT_TYPES else torch.bfloat16
        return cls(
            layer._describe(),
            layer.weight.numel() * float_dtype.itemsize,
            sum(tensor.nbytes for tensor in layer._quantized_tensors().values()),
        )


@dataclass(frozen=True)
class Swap:
    """A layer that is to be FP8. It goes by name, so that its float weight is freed at once."""

    name: str
    source: Fp8Weight | FloatWeight

    def run(self, model: nn.Module, meta_device: torch.device) -> Swapped:
        old = model.get_submodule(self.name)
        weight = old.get_parameter("weight")
        device = meta_device if weight.is_meta else weight.device
        new = self._build(bias_of(old), device)
        if isinstance(old, Fp8Linear):
            _update(old, new)
        else:
            model.set_submodule(self.name, new.train(old.training))
        return Swapped.of(new, weight.dtype)

    def _build(self, bias: Tensor | None, device: torch.device) -> Fp8Linear:
        source = self.source
        if isinstance(source, FloatWeight):
            return source.quantize(bias, device)

        def placed(tensor: Tensor) -> Tensor:
            # On the CPU too: safetensors' memory is not aligned as PyTorch's is.
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)

        scale, input_scale = source.read_scale(), source.read_input_scale()
        return Fp8Linear._from_tensors(
            placed(source.read_values()),
            None if scale is None else placed(scale),
            bias,
            None if input_scale is None else placed(input_scale),
            scheme=source.layout.scheme,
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
        # Neither is an obstacle here, as the layer's values come from the checkpoint.
        if isinstance(layer, Fp8Linear) or "on the meta device" in (obstacle or ""):
            obstacle = None
        usable = obstacle is None and key in slots
        if usable and entry is not None and (source := _source(layer, entry, recipe)):
            swaps.append(Swap(name, source))
            _release(model, name, slots)
            del entries[key]
        elif name == "" and isinstance(entry, Fp8Weight):
            raise entry.values.fault("is FP8, and needs an Fp8Linear or a parent to hold one")
        else:
            left[name] = _reason(obstacle, entry, recipe)
    return swaps, left


def pack(name: str, layer: Fp8Linear, *, transposed: bool) -> Packed:
    scale = layer.weight_scale
    layout = Layout(_form(layer), layer._scheme, transposed)
    if scale is not None and layout.form != "block":
        scale = scale.reshape(() if layout.form == "tensor" else (layer.out_features, 1))
    return Packed(name, layer.weight, scale, layer.input_scale, layout)


def is_conv1d(module: nn.Module) -> bool:
    return linear_class(module) is not None and is_transposed(module)


def _form(layer: Fp8Linear) -> ScaleForm:
    if layer.weight_scale is None:
        return "none"
    if layer._scheme.w_block is not None:
        return "block"
    # One element can also be the row scale of a layer with one output.
    by_row = layer.weight_scale.numel() == layer.out_features and layer.weight_scale.dim() > 0
    return "row" if by_row else "tensor"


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


def _source(
    layer: nn.Module, entry: Entry, recipe: Recipe | None
) -> Fp8Weight | FloatWeight | None:
    """What a layer's FP8 weight will come from, checked. None if it will stay float."""
    is_fp8 = isinstance(layer, Fp8Linear)
    n, k = layer.get_parameter("weight").shape if is_fp8 else weight_of(layer).shape
    if isinstance(entry, Fp8Weight):
        entry.values.check_shape((k, n) if entry.layout.transposed else (n, k))
        _try_out(entry)
        return entry
    if is_fp8:
        raise entry.fault(
            f"is a plain {entry.dtype} tensor, but the model's layer is FP8: "
            "load the checkpoint first, and then call quantize_model"
        )
    if recipe is None or entry.dtype not in FLOAT_TYPES:
        return None
    entry.check_shape((k, n) if is_transposed(layer) else (n, k))
    return FloatWeight(entry, is_transposed(layer), recipe)


def _reason(obstacle: str | None, entry: Entry | None, recipe: Recipe | None) -> str:
    if isinstance(entry, Fp8Weight):
        return f"{obstacle}, so it was dequantized"
    if entry is None or (obstacle and recipe):
        return obstacle or "its weight is stored under another name"
    return f"it is stored as {entry.dtype}"


def _try_out(weight: Fp8Weight) -> None:
    """Checks the scales, and lets the operator check the scheme, on the meta device."""
    scale, input_scale = (
        None if tensor is None else tensor.to("meta")
        for tensor in (weight.read_scale(), weight.read_input_scale())
    )
    w = torch.empty(weight.shape, dtype=weight.values.dtype, device="meta")
    x = torch.empty(1, w.shape[1], dtype=torch.float32, device="meta")
    try:
        fp8_linear(x, w, input_scale, scale, None, weight.layout.scheme)
    except RuntimeError as error:
        reason = str(error).removeprefix("mirgemm: ")
        raise weight.values.fault(f"has a scheme that cannot be run: {reason}") from None


def _release(model: nn.Module, name: str, slots: dict[str, Slot]) -> None:
    """Drops the slots that a swap replaces, under each of the layer's names."""
    layer = model.get_submodule(name)
    for attribute in Fp8Linear._QUANTIZED:
        slot = slots.get(member(name, attribute))
        for alias in slot.names if slot else ():
            if model.get_submodule(alias.rpartition(".")[0]) is layer:
                del slots[alias]


@torch.no_grad()
def _update(old: Fp8Linear, new: Fp8Linear) -> None:
    """Keeps the layer and, if the new tensors fit, its storage, which graphs may have captured."""

    def outline(layer: Fp8Linear) -> object:
        tensors = layer._quantized_tensors().items()
        return layer._scheme, {name: (t.shape, t.dtype, t.device) for name, t in tensors}

    if outline(old) == outline(new):
        for name, tensor in old._quantized_tensors().items():
            tensor.copy_(getattr(new, name))
    else:
        old._adopt(new.weight.detach(), new.weight_scale, old.bias, new.input_scale, new._scheme)
