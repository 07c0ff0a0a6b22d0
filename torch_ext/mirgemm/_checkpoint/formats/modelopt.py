"""NVIDIA's ModelOpt, whose settings are in the model's config or in a file of their own.

`FP8` has tensor scales and static inputs, which stay float if there is no input scale.
`FP8_PER_CHANNEL_PER_TOKEN` has row and token scales, `FP8_PB_WO` blocks and float inputs, and
`MXFP8` groups for both. `MIXED_PRECISION` names one of these for each layer.
"""

from collections.abc import Callable

from mirgemm._checkpoint.errors import fault
from mirgemm._checkpoint.formats.base import MX_GROUP, Format, Layout, for_every_weight, layer_of
from mirgemm._checkpoint.settings import Settings
from mirgemm.nn._scheme import Scheme

SIDE_FILE = "hf_quant_config.json"

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")
_MIXED = "MIXED_PRECISION"


def read(config: Settings) -> Format:
    if "quantization" in config:
        config = config.section("quantization")
    algorithm = config.choice("quant_algo", (*_ALGORITHMS, _MIXED))
    return Format(
        f"ModelOpt {algorithm}",
        _by_layer(config) if algorithm == _MIXED else for_every_weight(_layout(config)),
        spare_names=("k_bias", "v_bias"),  # offsets for a KV cache in FP8
        may_lack_input_scale=True,
    )


def _by_layer(config: Settings) -> Callable[[str], Layout | None]:
    layers = config.section("quantized_layers")
    layouts = {name: _layout(layers.section(name)) for name in layers.values}

    def layout_of(name: str) -> Layout | None:
        if (layer := layer_of(name)) is None:
            return None
        while layer and layer not in layouts:  # experts may be listed by their module
            layer = layer.rpartition(".")[0]
        if layer not in layouts:
            raise fault(config.file, f"{name} is FP8, but quantized_layers does not list it")
        return layouts[layer]

    return layout_of


def _layout(config: Settings) -> Layout:
    match config.choice("quant_algo", _ALGORITHMS):
        case "FP8":
            return Layout("tensor", Scheme(act_quant="static"))
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return Layout("row", Scheme(act_quant="token"))
        case "FP8_PB_WO":
            side = config.size("group_size") if "group_size" in config else 128
            return Layout("block", Scheme(w_block=(side, side)))
    scheme = Scheme(w_block=(1, MX_GROUP), act_quant="group", act_pow2=True)
    return Layout("block", scheme, byte_exponents=True)
