"""FP8 checkpoints: loading, saving and converting them.

Loading goes one way, and only its last step touches the model:

    files       which safetensors files there are, and what their headers list
    formats     what the config says of each FP8 layer
    contents    each FP8 weight with its scales, and the other tensors
    naming      what the model calls each of them, and which of them make up its `stacks`
    plan        where each of them goes in the model, with every check
    load        reads one tensor at a time into its place, on the device that `placement` gives

Saving and converting go the other way:

    export      the format, and the name and form in which each part is stored
    packing     fills shards
    writer      puts them on disk, and into place

`linear` and `experts` hold what is particular to each kind of layer, for loading and for saving.
`hf` and `diffusers_models` hold what is particular to transformers and to diffusers.
`weight_format` stops after `contents`, for engines that load the tensors themselves.
Packages other than torch are imported by the functions that use them.
"""

from mirgemm._checkpoint.hf.config import MirgemmConfig
from mirgemm._checkpoint.load import load_checkpoint
from mirgemm._checkpoint.pretrained import from_pretrained
from mirgemm._checkpoint.save import save_checkpoint
from mirgemm._checkpoint.weight_format import WeightFormat, read_weight_formats

__all__ = [
    "MirgemmConfig",
    "WeightFormat",
    "from_pretrained",
    "load_checkpoint",
    "read_weight_formats",
    "save_checkpoint",
]
