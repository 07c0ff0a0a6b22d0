"""Lets a converted model load the state dict of one in which other layers were converted.

Which layers are FP8 depends on ``skip`` and ``include``, and on the release. Left to itself,
PyTorch would copy a stored FP8 head into a float one without its scale.
"""

import copy
import statistics
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES
from mirgemm._torch_private import LOAD_HOOKS
from mirgemm.nn._accelerate import device_hook
from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._float_experts import is_plain, stacks_experts
from mirgemm.nn._float_layers import linear_class
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._scheme import Recipe
from mirgemm.nn._survey import survey
from mirgemm.nn._swapping import hollow_copy, swap_back, swap_layer


def follow_state_dicts(model: nn.Module, swapping: Iterable[str], recipe: Recipe | None) -> None:
    """From now on, loading makes each linear layer FP8 or float, as it is stored.

    Experts that an earlier release would have left become float again, if they are stored so.

    Call it before the layers in `swapping` are swapped.
    """
    if not any(model.children()):
        return
    hooks = getattr(model, LOAD_HOOKS)
    if not isinstance(hooks, _Hooks):
        follower = _Follower(recipe, set(), {})
        setattr(model, LOAD_HOOKS, hooks := _Hooks(hooks))
        hooks.follower, hooks.key = follower, model.register_load_state_dict_pre_hook(follower).id
    hooks.follower.recipe = recipe or hooks.follower.recipe
    for name in swapping:
        layer = model.get_submodule(name)
        if linear_class(layer) is nn.Linear:
            hooks.follower.were_linear.add(name)
        elif _was_left_float(layer):
            hooks.follower.float_experts[name] = hollow_copy(layer, torch.device("meta"))


def _was_left_float(layer: nn.Module) -> bool:
    if isinstance(layer, Fp8Module) or device_hook(layer):  # which refers to the layer's values
        return False
    return stacks_experts(layer) and not is_plain(layer)


@dataclass(eq=False)
class _Follower:
    recipe: Recipe | None
    were_linear: set[str]  # a Conv1D's weight is stored the other way round
    float_experts: dict[str, nn.Module]  # on the meta device

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, *_, errors = rest
        dtypes = {key: value.dtype for key, value in state.items() if isinstance(value, Tensor)}
        if set(FP8_TYPES).isdisjoint(dtypes.values()):
            return  # a float model's state, which FP8 layers refuse
        if metadata.get("assign_to_params_buffers"):
            _show_dtype_of(model, dtypes)
        obstacles = None
        for name, layer in list(model.named_modules()):
            key = f"{prefix}{name}.weight"
            dtype, has_scale = dtypes.get(key), f"{key}_scale" in dtypes
            if isinstance(layer, Fp8Linear):
                fits = name in self.were_linear and dtype in FLOAT_TYPES and not has_scale
                if fits and state[key].shape == layer.weight.shape:
                    swap_back(model, name, layer, dtypes[key])
            elif isinstance(layer, Fp8Experts) and name in self.float_experts:
                if (dtype := dtypes.get(f"{prefix}{name}.down_proj")) in FLOAT_TYPES:
                    floats = hollow_copy(self.float_experts[name], layer.down_proj.device, dtype)
                    model.set_submodule(name, floats.train(layer.training))
            elif linear_class(layer) and dtype in FP8_TYPES and has_scale:
                obstacles = obstacles or survey(model, include=["*"])
                if obstacles[name] is None and self.recipe:
                    self.were_linear |= {name} if linear_class(layer) is nn.Linear else set()
                    swap_layer(model, name, self.recipe)
                else:
                    why = obstacles[name] or "it was loaded as a float one"
                    errors.append(f"mirgemm: {key} is FP8, but the layer is not: {why}")
                    del state[key]


def _show_dtype_of(model: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    """Assigned tensors keep their dtype, so the FP8 weights among them take the commonest one."""
    floats = [d for key, d in dtypes.items() if d in FLOAT_TYPES and not key.endswith("_scale")]
    for dtype in statistics.multimode(floats)[:1]:
        for layer in model.modules():
            if isinstance(layer, Fp8Module) and next(layer.parameters()).is_meta:
                layer._float_dtype = dtype


class _Hooks(OrderedDict[int, Any]):
    """A model's hooks. Its pickles leave ours out, as they may name nothing private."""

    follower: _Follower
    key: int

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ([item for item in self.items() if item[0] != self.key],)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Hooks":
        hooks = _Hooks(copy.deepcopy(dict(self), memo))
        vars(hooks).update(copy.deepcopy(vars(self), memo))
        return hooks
