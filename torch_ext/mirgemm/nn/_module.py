"""What all modules with FP8 weights share: state that PyTorch's usual handling cannot spoil.

To ``nn.Module``, FP8 values and scales are floats like any other. It would round them in
``half()``, and copy a float weight into them without a scale in ``load_state_dict``.
"""

import copy
import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from mirgemm._facades import sharded_codes, stored_of
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, check_dtype, fail
from mirgemm._torch_private import BUFFERS, PARAMETERS
from mirgemm._training import TrainingRecipe
from mirgemm.nn._save_pretrained import take_over_saving
from mirgemm.nn._scheme import ScaleForm, Scheme, describe
from mirgemm.nn._showing import ShowsFacades


class Fp8Module(ShowsFacades):
    """A module whose FP8 weights and scales keep their bits through casts, loads and pickling."""

    # That of its input's gradient, if enable_fp8_training has given it one.
    _training_recipe: TrainingRecipe | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        take_over_saving()  # here, as copies and unpickled layers skip __init__
        return super().__new__(cls)

    @abstractmethod
    def _form(self) -> ScaleForm:
        """The form of scale that each of its matrices has."""

    def _describe(self) -> str:
        return describe(self._scheme, self._form())

    def _check_new_values(self, name: str, values: Tensor) -> None:
        """Raises unless ``values`` can be quantized into the weight of this name."""
        weight = self._quantized_tensors()[name]
        check_dtype(name, values.dtype, FLOAT_TYPES)
        if values.shape != weight.shape:
            fail(f"{name} must have shape {list(weight.shape)}, got {list(values.shape)}")
        if hasattr(weight, "device_mesh") or self._is_fully_sharded:
            fail("a sharded layer cannot be requantized; use load_state_dict")
        if weight.is_meta and not values.is_meta:
            fail(f"a layer on the meta device has no storage for {name}; call to_empty first")
        if values.is_meta and not weight.is_meta:
            fail(f"{name} is on the meta device, and has no values")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def effect_on(dtype: torch.dtype, device: torch.device) -> Tensor:
            """An empty tensor shows what fn does, without a float copy of the weight."""
            return fn(torch.empty(0, dtype=dtype, device=device))

        def without_cast(tensor: Tensor) -> Tensor:
            if not any(tensor is kept for kept in quantized):
                return fn(tensor)
            probe = effect_on(tensor.dtype, tensor.device)
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        with self._as_stored():
            quantized = list(self._quantized_tensors().values())
            dtype = effect_on(self._float_dtype, quantized[0].device).dtype
            nn.Module._apply(self, without_cast, recurse)
            if dtype.is_floating_point and dtype.itemsize > 1:
                self._float_dtype = dtype
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {
            name: sharded_codes(stored_of(tensor))
            for name in self._QUANTIZED
            if isinstance(tensor := state_dict.get(prefix + name), Tensor)
        }
        objections = [f"mirgemm: {prefix}{text}" for text in self._objections(given)]
        if objections:
            # Values and scales make sense only together, so none of them is loaded.
            error_msgs.extend(objections)
            return
        state_dict.update({prefix + name: tensor for name, tensor in given.items()})
        with self._as_stored():
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )

    def _objections(self, given: dict[str, Tensor]) -> Iterator[str]:
        """Why weights and scales from a state dict cannot be loaded. Each starts with a name."""
        own = self._quantized_tensors()
        for name, tensor in given.items():
            if name in own and (objection := _objection(own[name], tensor)):
                yield f"{name} {objection}"
            elif name not in own and name.removesuffix("_scale") in self._WEIGHTS:
                yield f"{name} would be dropped, as this layer's weight has no scale"
        # A meta tensor has no old values to be paired with, so those may come a shard at a time.
        overwritten = [name for name in given if name in own and not own[name].is_meta]
        if overwritten and (absent := [name for name in own if name not in given]):
            yield (
                f"{overwritten[0]} came without {', '.join(absent)}; a layer's FP8 weights and "
                "scales load only together, so merge shards that part them, or use load_checkpoint"
            )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        # A pickle must open in later releases, so it names no private class.
        state["_scheme"] = dataclasses.asdict(self._scheme)
        # The pickle module, unlike torch.load, cannot read an FP8 tensor back. It can read bytes.
        dtypes = state["_fp8_dtypes"] = {
            name: tensor.dtype
            for name, tensor in self._quantized_tensors().items()
            if tensor.itemsize == 1
        }
        return _viewed(state, dict.fromkeys(dtypes, torch.uint8))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _viewed(state, state["_fp8_dtypes"])
        del state["_fp8_dtypes"]
        # 0.1.0 stored no float dtype.
        bias = state[PARAMETERS].get("bias")
        state.setdefault("_float_dtype", torch.get_default_dtype() if bias is None else bias.dtype)
        nn.Module.__setstate__(self, state | {"_scheme": Scheme(**state["_scheme"])})
        self._install_tables()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # By way of __getstate__'s views, a weight that two layers share would become two.
        clone = memo[id(self)] = type(self).__new__(type(self))
        state = _viewed(nn.Module.__getstate__(self), {})
        nn.Module.__setstate__(clone, copy.deepcopy(state, memo))
        clone._install_tables()
        for key in PARAMETERS, BUFFERS:
            for name, facade in vars(self)[key].facades.items():
                vars(clone)[key].keep(name, copy.deepcopy(facade, memo))
        return clone


def _viewed(state: dict[str, Any], dtypes: dict[str, torch.dtype]) -> dict[str, Any]:
    """A copy of a module's state in which the named tensors are viewed as other dtypes."""
    parameters, buffers = state[PARAMETERS].copy(), state[BUFFERS].copy()
    for name, dtype in dtypes.items():
        if name in parameters:
            parameters[name] = nn.Parameter(parameters[name].view(dtype), requires_grad=False)
        else:
            buffers[name] = buffers[name].view(dtype)
    return state | {PARAMETERS: parameters, BUFFERS: buffers}


def _objection(own: Tensor, given: Tensor) -> str | None:
    """Why a tensor from a state dict cannot take the place of a weight or a scale."""
    if own.dtype in FP8_TYPES and given.dtype != own.dtype:
        return (
            f"must be {own.dtype}, got {given.dtype}; load float weights before quantize_model, "
            "or pass them to requantize_"
        )
    if hasattr(own, "device_mesh") and not hasattr(given, "device_mesh"):
        return "is sharded, and must be a DTensor; load a whole one with set_model_state_dict"
    if given.shape != own.shape:
        return (
            f"must have shape {list(own.shape)}, got {list(given.shape)}; is the recipe the same?"
        )
    widens = own.dtype == torch.float32 and given.is_floating_point() and given.itemsize < 4
    if given.dtype != own.dtype and not widens:
        return f"must be {own.dtype}, got {given.dtype}, which would be rounded"
    return None
