"""mirgemm as one of transformers' quantizers.

The model is built with float layers. Each is swapped as its weight arrives, so that transformers
casts, stacks and places the weight as usual, and the float model is never in memory.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import ConversionOps, PreTrainedModel
from transformers.quantizers.auto import AutoHfQuantizer, register_quantizer
from transformers.quantizers.base import HfQuantizer

from mirgemm._checkpoint.errors import listed, warn
from mirgemm._checkpoint.files import NOT_FINITE, all_finite, open_files
from mirgemm._checkpoint.formats.base import member
from mirgemm._checkpoint.hf import ties
from mirgemm._checkpoint.hf.config import MirgemmConfig
from mirgemm._checkpoint.placement import DISK, place_of
from mirgemm._eager import fuse_modules
from mirgemm._fakes.checks import FP8_TYPES
from mirgemm.nn._experts import Fp8Experts, Storage, is_stored_transposed
from mirgemm.nn._float_experts import ANY_STACK, sizes_of, stacks_experts, stacks_of
from mirgemm.nn._float_layers import bias_of, is_transposed
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._state_dicts import follow_state_dicts
from mirgemm.nn._survey import idle_globs, survey


class Quantizer(HfQuantizer):
    def __init__(self, config: MirgemmConfig, **options: Any) -> None:
        super().__init__(config, **options)  # type: ignore[arg-type]
        self._config = config
        self._layer_of: dict[str, str] = {}  # for each weight that is to be quantized

    def __reduce__(self) -> tuple[Any, ...]:
        # A model's pickle may name no private class.
        return AutoHfQuantizer.from_config, (self._config,)

    @property
    def is_trainable(self) -> bool:
        """With adapters."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """transformers calls this again once it has worked out an automatic map."""
        if not isinstance(device_map, Mapping):
            return
        if on_disk := [name for name in self._layer_of if place_of(name, device_map) == DISK]:
            # It would read them from the float checkpoint later, and take those values for codes.
            raise ValueError(
                f"mirgemm: device_map puts {listed(on_disk, 1)} on the disk, where transformers "
                "cannot quantize them: mirgemm.from_pretrained can, with the same arguments"
            )

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "mirgemm: transformers cannot shard FP8 layers: load the whole model, and use "
                "mirgemm.parallel"
            )
        _check_float(options.get("checkpoint_files") or ())
        config = self._config
        obstacles = survey(model, config.skip, config.include, loading=True)
        for argument, globs in ("skip", config.skip), ("include", config.include):
            for glob in idle_globs(globs, obstacles):
                warn(f"{glob!r} in {argument} matches no layer")
        tied = ties.tied_names(model)  # they are still apart
        layers = [
            name
            for name, obstacle in obstacles.items()
            if obstacle is None and tied.isdisjoint(_weights_of(model, name))
        ]
        self._layer_of = {weight: name for name in layers for weight in _weights_of(model, name)}
        self.validate_environment(device_map=options.get("device_map"))
        follow_state_dicts(model, layers, config.recipe)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # Layers can change from now on, so a save describes them as it finds them.
        del model.config.quantization_config
        self._layer_of = {}
        fuse_modules(model)
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._layer_of

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if param_name in self._layer_of else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._take)

    def _take(self, model: nn.Module, name: str, values: Tensor) -> dict[str, Tensor]:
        """Quantizes a weight into the model. Returns the tensors that stand for it there."""
        if name not in self._layer_of:
            return {name: values}
        path, attribute = self._layer_of[name], name.rpartition(".")[2]
        layer = model.get_submodule(path)
        if values.shape != (shape := _stored_shape(layer, attribute)):
            raise ValueError(
                f"mirgemm: {name} has shape {list(values.shape)}, but the model needs "
                f"{list(shape)}: name the layer in skip, if it is to start anew"
            )
        if not all_finite(values):
            raise ValueError(f"mirgemm: {name} {NOT_FINITE}")
        new = self._quantized(layer, attribute, values)
        model.set_submodule(path, new)
        # transformers marks what it is given as loaded, and would give the rest random values.
        keys = attribute, f"{attribute}_scale"
        return {member(path, key): getattr(new, key) for key in keys}

    def _quantized(self, layer: nn.Module, attribute: str, values: Tensor) -> Fp8Module:
        recipe = self._config.recipe
        if attribute not in ANY_STACK:
            weight = values.T if is_transposed(layer) else values
            return Fp8Linear._from_floats(weight, bias_of(layer), recipe)
        if not isinstance(layer, Fp8Experts):  # the first of its two stacks
            layer = Fp8Experts._like(layer, Storage.of(recipe), values.device)
            layer._float_dtype = values.dtype
        values = values.mT if layer._was_transposed else values
        for stack, expert, rows in layer._matrices():
            if stack == attribute:
                layer._quantize(stack, expert, rows, values[expert, rows.start : rows.stop])
        return layer


class _Quantize(ConversionOps):
    def __init__(self, take: Callable[[nn.Module, str, Tensor], dict[str, Tensor]]) -> None:
        self._take = take

    @torch.no_grad()
    def convert(self, input_dict: dict[str, Any], *_: Any, **options: Any) -> dict[str, Any]:
        loaded: dict[str, Tensor] = {}
        for name, values in input_dict.items():
            values = values[0] if isinstance(values, list) else values
            loaded |= self._take(options["model"], name, values)
        return loaded


def _weights_of(model: nn.Module, layer: str) -> Iterator[str]:
    module = model.get_submodule(layer)
    attributes = stacks_of(module) if stacks_experts(module) else ["weight"]
    return (member(layer, attribute) for attribute in attributes)


def _stored_shape(layer: nn.Module, attribute: str) -> tuple[int, ...]:
    if attribute not in ANY_STACK:
        return tuple(layer.get_parameter(attribute).shape)
    e, n, k = sizes_of(layer).shape_of(attribute)
    return (e, k, n) if is_stored_transposed(layer) else (e, n, k)


def _check_float(paths: Sequence[str]) -> None:
    """transformers passes over a format that it does not know, and reads its codes as values."""
    for path in map(Path, paths):
        if path.suffix == ".safetensors":
            with open_files(path) as files:
                for stored in files.tensors.values():
                    if stored.dtype in FP8_TYPES:
                        raise stored.fault("is FP8 already: load it with mirgemm.from_pretrained")


def _allow_cast(method: str) -> None:
    """transformers refuses it for any quantized model, and has no hook. FP8 layers stay exact."""
    original = getattr(PreTrainedModel, method)

    @functools.wraps(original)
    def cast(model: nn.Module, *args: Any) -> Any:
        is_ours = isinstance(getattr(model, "hf_quantizer", None), Quantizer)
        return (getattr(nn.Module, method) if is_ours else original)(model, *args)

    setattr(PreTrainedModel, method, cast)


register_quantizer(MirgemmConfig.quant_method)(Quantizer)
_allow_cast("half")
_allow_cast("float")
