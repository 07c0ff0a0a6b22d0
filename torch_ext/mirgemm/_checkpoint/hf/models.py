"""transformers' models without their weights: built from configs, and described in them."""

import copy
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from mirgemm._checkpoint.errors import fault, warn
from mirgemm._checkpoint.files import CONFIG, GENERATION_CONFIG, Files, largest_dtype
from mirgemm._checkpoint.formats import without_quantization
from mirgemm._checkpoint.formats.base import member
from mirgemm._checkpoint.hf import ties
from mirgemm._checkpoint.settings import Settings
from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm.nn._origins import is_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# A type of model that has none of these is a decoder alone, so its task needs no naming.
_OTHER_MAIN_TASKS = ("maskedlm", "seqtoseqcausallm", "speechseq2seq", "imagetexttotext")


def skeleton_of(
    files: Files, dtype: torch.dtype | None = None, attn_implementation: str | None = None
) -> "PreTrainedModel":
    """The model that a checkpoint's configs describe, on the meta device."""
    from transformers import AutoConfig, GenerationConfig

    settings, generation = files.settings(CONFIG), files.settings(GENERATION_CONFIG)
    cls = _model_class(settings)
    culprit = settings
    with tempfile.TemporaryDirectory() as folder:
        # transformers reads copies: it refuses a byte-order mark, and would act on quantization.
        plain = without_quantization(settings.values)
        Path(folder, CONFIG).write_text(json.dumps(plain))
        Path(folder, GENERATION_CONFIG).write_text(json.dumps(generation.values))
        try:
            options = {"attn_implementation": attn_implementation} if attn_implementation else {}
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **options)
            config.name_or_path = str(files.folder)
            model = _on_meta(
                cls, config, dtype or config.dtype or largest_dtype(files.tensors.values())
            )
            if model.can_generate() and generation.values:
                culprit = generation
                model.generation_config = GenerationConfig.from_pretrained(folder)
            elif model.can_generate():  # older models keep these settings in their config
                model.generation_config = GenerationConfig.from_model_config(plain)
        except Exception as error:  # a bad value can raise anything, anywhere in a constructor
            reason = f"{type(error).__name__}: {error}".replace(folder, str(files.folder))
            how = f" with {attn_implementation=}" if attn_implementation else ""
            raise fault(culprit.file, f"transformers cannot use it{how}: {reason}") from error
    return model


def float_twins(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules that transformers would build in the place of a model's, on the meta device.

    A user's class may derive from one of transformers' models, and may hold others.
    """
    if is_transformers(model):
        cls = _library_classes(model)[0]
        if cls is type(model):
            yield from _on_meta(cls, copy.deepcopy(model.config)).named_modules(prefix=prefix)
            return
        with suppress(Exception):  # if the base cannot take this config, it cannot load it either
            yield from _on_meta(cls, copy.deepcopy(model.config)).named_modules(prefix=prefix)
    for name, child in model.named_children():
        yield from float_twins(child, member(prefix, name))


def configs_of(model: nn.Module) -> dict[str, dict[str, Any]]:
    """The contents of a model's JSON files, by their names."""
    if not is_transformers(model):
        return {}
    config = json.loads(model.config.to_json_string())
    # After a user's class comes the one of transformers' that can stand in for it.
    names = dict.fromkeys([type(model).__name__, _library_classes(model)[0].__name__])
    config["architectures"] = [name for name in names if not name.endswith("PreTrainedModel")]
    ties.describe(model, config)
    dtypes = (tensor.dtype for tensor in model.parameters() if tensor.dtype in FLOAT_TYPES)
    config["dtype"] = str(next(dtypes, torch.float32)).removeprefix("torch.")
    if not model.can_generate():
        return {CONFIG: config}
    generation = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
    return {CONFIG: config, GENERATION_CONFIG: json.loads(generation)}


def towers_of(model: nn.Module) -> dict[str, str]:
    """The parts that are also loaded alone, as `CLIPTextModel` is, by their sections of the config.

    For a model that generates, transformers' Auto classes hand the format down themselves.
    """
    if not is_transformers(model) or model.can_generate():
        return {}
    return {
        key: name
        for name, module in reversed(list(model.named_modules()))  # so that the outermost stays
        for key in model.config.sub_configs
        if (config := getattr(module, "config", None)) and config is getattr(model.config, key)
    }


def note_format(model: nn.Module, stored: Mapping[str, Any]) -> None:
    """Copies the format into a model's config, from the config of its checkpoint.

    Scripts often save the config by itself too. Without a format, transformers would then take the
    folder's FP8 codes for values.
    """
    if is_transformers(model):
        towers = [(getattr(model.config, key), stored.get(key)) for key in towers_of(model)]
        for config, values in (model.config, stored), *towers:
            vars(config).pop("quantization_config", None)
            if values and values.get("quantization_config"):
                config.quantization_config = values["quantization_config"]


def copy_code(model: nn.Module, folder: Path) -> None:
    """That of a model from the hub, or of one registered for an Auto class. Its config names it."""
    if is_transformers(model):
        for each in model, model.config:
            if each.is_remote_code():
                # Internal: the only public way to it is the model's own `save_pretrained`.
                from transformers.dynamic_module_utils import custom_object_save

                custom_object_save(each, folder, config=cast(Any, model.config))


def dispatch_hints(model: nn.Module) -> tuple[list[str], Any]:
    """The classes that a device map may not split, and the arguments that a model moves itself.

    They are private attributes, which transformers' own loader hands to accelerate.
    """
    if not is_transformers(model):
        return [], None
    return list(model._no_split_modules or ()), model._skip_keys_device_placement


def computed_values(model: nn.Module, name: str, attribute: str) -> Tensor | None:
    """A submodule's tensor, if transformers can compute it, as it does rotary frequencies."""
    module, parts = model.get_submodule(name), name.split(".") if name else []
    lineage = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    owner = next(filter(is_transformers, lineage), None)
    if owner is None or not all(parameter.is_meta for parameter in module.parameters()):
        return None

    def initialized(filler: int) -> Tensor:
        stand_in = copy.deepcopy(module)
        for key, buffer in module.named_buffers(recurse=False):
            setattr(stand_in, key, torch.full_like(buffer, filler, device="cpu"))
        if isinstance(parameter := getattr(module, attribute), nn.Parameter):
            filled = torch.full_like(parameter, filler, device="cpu")
            setattr(stand_in, attribute, nn.Parameter(filled, requires_grad=False))
        with torch.no_grad(), torch.device("cpu"):
            # Private, but `initialize_weights` would do every module, and overwrite loaded ones.
            owner._init_weights(stand_in)
        tensor: Tensor = getattr(stand_in, attribute)
        return tensor

    # A tensor that was passed over still has its filler, and a random one differs too.
    first, second = initialized(0), initialized(1)
    if first.isnan().any():
        raise RuntimeError(f"mirgemm: the model's config makes {member(name, attribute)} NaN")
    return first if torch.equal(first, second) else None


def _library_classes(model: "PreTrainedModel") -> "list[type[PreTrainedModel]]":
    """Those of transformers' model classes that a model is an instance of, the nearest first."""
    from transformers import PreTrainedModel

    bases = (cls for cls in type(model).__mro__ if issubclass(cls, PreTrainedModel))
    return [cls for cls in bases if cls.__module__.startswith("transformers.")]


def _model_class(config: Settings) -> "type[PreTrainedModel]":
    import transformers

    names = config.get("architectures", list, [])
    if all(isinstance(name, str) for name in names):
        wanted = names[0] if names else ""
        for name in chain(names, _stand_ins(wanted, config.get("model_type", str, ""))):
            cls = getattr(transformers, name, None)
            if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
                if name != wanted:
                    named = f"{wanted}, which transformers lacks" if wanted else "no architecture"
                    warn(f"{config.file} names {named}: taking it for {name}")
                return cls
    raise config.wrong(
        "architectures",
        f"a model class of transformers {transformers.__version__} (no checkpoint's code is run)",
    )


def _stand_ins(wanted: str, model_type: str) -> Iterator[str]:
    """The classes of a type of model that have the task which an unknown class's name tells of."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        return
    config, classes = transformers.CONFIG_MAPPING[model_type], {}
    for key in dir(transformers):
        found = re.fullmatch(r"MODEL_(?:FOR_(\w+)_)?MAPPING", key)
        if found and isinstance(cls := getattr(transformers, key).get(config, None), type):
            classes[(found[1] or "").replace("_", "").lower()] = cls.__name__
    yield from (name for name in classes.values() if name.lower() == wanted.lower())
    if task := re.search(r"For([A-Z]\w*)$", wanted):
        yield from (name for name in classes.values() if name.endswith(task[0]))
        if task[1].lower() in classes:
            yield classes[task[1].lower()]
    elif "causallm" in classes and classes.keys().isdisjoint(_OTHER_MAIN_TASKS):
        yield classes["causallm"]


def _on_meta(
    cls: "type[PreTrainedModel]", config: "PreTrainedConfig", dtype: torch.dtype = torch.float32
) -> "PreTrainedModel":
    """Uses three internals, as the public `from_pretrained` cannot build without loading."""
    # Without it, a constructor that reads the values of a `linspace` fails on the meta device.
    from transformers.initialization import meta_device_safe_creation_ops

    with torch.device("meta"), meta_device_safe_creation_ops():
        # The public `from_config` is that of Auto classes, which choose the class themselves.
        model: PreTrainedModel = cls._from_config(config, dtype=dtype)
    # Routers' biases and the like, which its loader keeps in float32. No getter names them.
    patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()
    return model
