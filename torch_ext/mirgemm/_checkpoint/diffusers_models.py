"""diffusers' models, as its own `save_pretrained` describes them.

It has none of the formats that mirgemm writes, and refuses a config that names one.
"""

import json
import sys
from typing import Any

from torch import nn

from mirgemm._checkpoint.files import CONFIG
from mirgemm.nn._save_pretrained import DIFFUSERS

STEM = "diffusion_pytorch_model"


def is_diffusers(model: nn.Module) -> bool:
    module, name = DIFFUSERS
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def configs_of(model: Any) -> dict[str, dict[str, Any]]:
    """The contents of a model's JSON files, by their names."""
    has_config = is_diffusers(model) and hasattr(model, "to_json_string")
    return {CONFIG: json.loads(model.to_json_string())} if has_config else {}
