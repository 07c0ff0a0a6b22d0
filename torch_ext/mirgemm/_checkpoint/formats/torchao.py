"""torchao's safetensors files, whose headers describe each of its tensor subclasses."""

from dataclasses import replace

from mirgemm._checkpoint.errors import fault
from mirgemm._checkpoint.files import Files
from mirgemm._checkpoint.formats.base import Format, Layout, in_groups, layer_of, member
from mirgemm._checkpoint.settings import Settings
from mirgemm.nn._scheme import Scheme

_KEY = "tensor_names"
_CODES, _SCALE = "_weight_qdata", "_weight_scale"


def read(files: Files) -> Format | None:
    headers = {file: metadata for file, metadata in files.metadata.items() if _KEY in metadata}
    layouts = {}
    for file, metadata in headers.items():
        for name, text in metadata.items():
            if '"_type"' not in text:
                continue
            record = Settings.parse(text, file, name)
            if record.choice("_type", ("Float8Tensor", "Tensor")) == "Tensor":
                continue
            codes = files.tensors.get(member(layer_of(name) or name, _CODES))
            if codes is None or len(codes.shape) != 2:
                raise fault(file, f"{name} is a Float8Tensor, but no linear layer's stored weight")
            layouts[codes.name] = _layout(record.section("_data"), codes.shape)
    return Format("torchao", layouts.get, (_SCALE,), weight_name=_CODES) if layouts else None


def _layout(weight: Settings, shape: tuple[int, ...]) -> Layout:
    block = weight.block("block_size")
    if block in (shape, (1, shape[1])):
        layout = Layout("row" if block[0] == 1 else "tensor", Scheme())
    else:
        layout = Layout("block", Scheme(w_block=block))
    if "act_quant_kwargs" not in weight:
        return layout
    inputs = weight.section("act_quant_kwargs").section("_data")
    return replace(layout, scheme=_with_inputs(layout.scheme, inputs))


def _with_inputs(scheme: Scheme, inputs: Settings) -> Scheme:
    if "hp_value_ub" in inputs:
        scheme = replace(scheme, act_amax_limit=inputs.limit("hp_value_ub"))
    granularity = inputs.section("granularity")
    match granularity.choice("_type", ("PerRow", "PerTensor", "PerBlock")):
        case "PerRow":
            return replace(scheme, act_quant="token")
        case "PerTensor":
            return replace(scheme, act_quant="tensor")
    return in_groups(scheme, granularity.section("_data").block("block_size"))
