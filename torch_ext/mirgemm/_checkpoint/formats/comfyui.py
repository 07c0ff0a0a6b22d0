"""ComfyUI's single files, marked by one tensor, in the header, or by a tensor for each layer."""

import torch

from mirgemm._checkpoint.files import Files, Stored
from mirgemm._checkpoint.formats.base import UNSCALED, Format, Layout, layer_of, member
from mirgemm._checkpoint.settings import Settings
from mirgemm.nn._scheme import Scheme

_MARKER = "scaled_fp8"
_KEY = "_quantization_metadata"
_RECORD = "comfy_quant"
_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_SCALES = ("scale_weight", "weight_scale")
_INPUT_SCALES = ("scale_input", "input_scale")


def read(files: Files) -> Format | None:
    markers = [t for name, t in files.tensors.items() if name.rpartition(".")[2] == _MARKER]
    listed = _listed_layers(files)
    if not markers and listed is None:
        return None
    # A marker of two elements asks for float products in every layer.
    all_float = any(marker.shape == (2,) for marker in markers)

    def has(layer: str, attributes: tuple[str, ...]) -> bool:
        return any(member(layer, attribute) in files.tensors for attribute in attributes)

    def layout_of(name: str) -> Layout:
        layer = layer_of(name)
        if layer is None:
            return UNSCALED
        # These files also hold tensors that were merely cast, such as norms and convolutions.
        needs_scale = len(files.tensors[name].shape) == 2 if listed is None else layer in listed
        if not (needs_scale or has(layer, _SCALES)):
            return UNSCALED
        stays_float = all_float or (listed or {}).get(layer, False)
        static = has(layer, _INPUT_SCALES) and not stays_float
        return Layout("tensor", Scheme(act_quant="static" if static else "none"))

    return Format("ComfyUI", layout_of, _SCALES, _INPUT_SCALES, (_MARKER, _RECORD, *_INPUT_SCALES))


def _listed_layers(files: Files) -> dict[str, bool] | None:
    """For each layer that has a record, whether it asks for float products."""
    for file, metadata in files.metadata.items():
        if _KEY in metadata:
            layers = Settings.parse(metadata[_KEY], file, _KEY).section("layers")
            return {name: _stays_float(_in_header(layers, name)) for name in layers.values}
    listed = {}
    for name, tensor in files.tensors.items():
        layer, _, attribute = name.rpartition(".")
        if attribute == _RECORD:
            listed[layer] = _stays_float(_in_tensor(tensor))
    return listed or None


def _in_header(layers: Settings, name: str) -> Settings:
    if isinstance(layers.values[name], str):  # the format alone
        layers.choice(name, _FORMATS)
        return Settings({"format": layers.values[name]}, layers.file)
    return layers.section(name)


def _in_tensor(record: Stored) -> Settings:
    if record.dtype != torch.uint8:
        raise record.fault(f"must hold JSON as torch.uint8, got {record.dtype}")
    return Settings.parse(bytes(record.read().flatten().tolist()), record.file, record.name)


def _stays_float(record: Settings) -> bool:
    record.choice("format", _FORMATS)
    return record.get("full_precision_matrix_mult", bool, False)
