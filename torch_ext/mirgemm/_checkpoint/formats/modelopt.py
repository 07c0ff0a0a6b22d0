"""NVIDIA's ModelOpt, whose settings are in the model's config or in a file of their own."""

from mirgemm._checkpoint.formats.base import Format, Layout, for_every_weight
from mirgemm._checkpoint.settings import Settings
from mirgemm.nn._scheme import Scheme

SIDE_FILE = "hf_quant_config.json"

_ALGORITHMS = {
    "FP8": Layout("tensor", Scheme(act_quant="static")),
    "FP8_PER_CHANNEL_PER_TOKEN": Layout("row", Scheme(act_quant="token")),
    "FP8_PB_WO": Layout("block", Scheme(w_block=(128, 128))),
}


def read(config: Settings) -> Format:
    if "quantization" in config:
        config = config.section("quantization")
    algorithm = config.choice("quant_algo", _ALGORITHMS)
    return Format(f"ModelOpt {algorithm}", for_every_weight(_ALGORITHMS[algorithm]))
