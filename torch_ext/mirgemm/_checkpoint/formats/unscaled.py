"""Checkpoints that name no format: float ones, and those that were simply cast to FP8."""

from mirgemm._checkpoint.files import CONFIG, Files
from mirgemm._checkpoint.formats.base import UNSCALED, Format, layer_of, member
from mirgemm._fakes.checks import FP8_TYPES

_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale_weight")


def read(files: Files) -> Format:
    for name, weight in files.tensors.items():
        if weight.dtype in FP8_TYPES and (layer := layer_of(name)) is not None:
            for attribute in _SCALE_NAMES:
                if scale := files.tensors.get(member(layer, attribute)):
                    raise scale.fault(
                        "is a scale in an unknown format: there is no quantization_config in a "
                        f"{CONFIG} beside this file to say how it applies"
                    )
    return Format("unscaled", lambda name: UNSCALED)
