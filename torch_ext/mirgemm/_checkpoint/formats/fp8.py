"""`quant_method: fp8`, which DeepSeek, Qwen, Mistral and AutoFP8 each use in their own way."""

import math
from collections.abc import Sequence

from mirgemm._checkpoint.files import Files
from mirgemm._checkpoint.formats.base import MX_GROUP, Format, Layout, layer_of, member
from mirgemm._checkpoint.settings import Settings
from mirgemm._ops import ActQuant, Block
from mirgemm.nn._scheme import Scheme

METHODS = ("fp8", "mxfp8")
# It multiplies, like the others: it is the inverse of what the weight was multiplied by.
SCALE = "weight_scale_inv"
INPUT_SCALE = "activation_scale"


def read(config: Settings, files: Files) -> Format:
    is_mx = config.choice("quant_method", METHODS) == "mxfp8"
    block = (1, MX_GROUP) if is_mx else None
    block = config.block("weight_block_size") if "weight_block_size" in config else block
    exponents = config.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0" or is_mx
    dynamic = config.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "dynamic"
    act_quant: ActQuant = "static" if not dynamic else "group" if block else "tensor"
    scheme = Scheme(w_block=block, act_quant=act_quant, act_pow2=exponents and dynamic)
    layout = Layout("block" if block else "tensor", scheme, byte_exponents=exponents)
    embeddings = config.get("modules_to_convert", list, [])

    def layout_of(name: str) -> Layout | None:
        if (layer := layer_of(name)) is None:
            return None
        # The embeddings that the config lists have one scale. Their stored names may be others.
        scale = files.tensors.get(member(layer, "weight_scale"))
        is_embedding = embeddings and scale and math.prod(scale.shape) == 1
        return Layout("tensor", Scheme()) if is_embedding and block else layout

    return Format(
        "fp8" if block else "fp8 with no weight_block_size",
        layout_of,
        scale_names=(SCALE, "weight_scale", "scale", "qscale_weight"),
        input_scale_names=("input_scale", INPUT_SCALE, "qscale_act"),
    )


def config_for(block: Block | None, float_layers: Sequence[str]) -> dict[str, object]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        # Without a block, a server would look for one scale per tensor, and might run with none.
        # vLLM and SGLang refuse the word in capitals, and transformers ignores its case.
        "activation_scheme": "dynamic" if block else "DYNAMIC",
        "weight_block_size": block,
        "modules_to_not_convert": float_layers,
        # Only transformers reads this. Its FP8 layers for GPUs need kernels from the hub, and it
        # leaves out the scales of each layer that it has none for, such as Falcon's.
        "dequantize": True,
    }
