"""`quant_method: fp8`, which DeepSeek, Qwen, Mistral and AutoFP8 each use in their own way."""

from collections.abc import Sequence

from mirgemm._checkpoint.formats.base import Format, Layout, for_every_weight
from mirgemm._checkpoint.settings import Settings
from mirgemm._ops import ActQuant, Block
from mirgemm.nn._scheme import Scheme

# It multiplies, like the others: it is the inverse of what the weight was multiplied by.
SCALE = "weight_scale_inv"
INPUT_SCALE = "activation_scale"


def read(config: Settings) -> Format:
    block = config.block("weight_block_size") if "weight_block_size" in config else None
    exponents = config.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
    dynamic = config.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "dynamic"
    act_quant: ActQuant = "static" if not dynamic else "group" if block else "tensor"
    scheme = Scheme(w_block=block, act_quant=act_quant, act_pow2=exponents and dynamic)
    return Format(
        "fp8" if block else "fp8 with no weight_block_size",
        for_every_weight(Layout("block" if block else "tensor", scheme, byte_exponents=exponents)),
        scale_names=(SCALE, "weight_scale", "scale"),
        input_scale_names=("input_scale", INPUT_SCALE),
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
