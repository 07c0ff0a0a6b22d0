"""What all modules with FP8 weights share: state that PyTorch's usual handling cannot spoil.

To ``nn.Module``, FP8 values and scales are floats like any other. It would round them in
``half()``, and copy a float weight into them without a scale in ``load_state_dict``. To all other
code, a module shows facades in their place.
"""

import copy
import dataclasses
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Self

from mirgemm._facades import ScaleFacade, WeightFacade, stored_of
from mirgemm._fakes.checks import FLOAT_TYPES, FP8_TYPES, check_dtype, fail
from mirgemm._torch_private import BUFFERS, PARAMETER_MARK, PARAMETERS, REPLICA_MARK
from mirgemm.nn._save_pretrained import take_over_saving
from mirgemm.nn._scheme import ScaleForm, Scheme, describe
from mirgemm.nn._tables import Table, refuse_float


class Fp8Module(nn.Module):
    """A module whose FP8 weights and scales keep their bits through casts, loads and pickling."""

    # The attributes that hold FP8 values.
    _WEIGHTS: ClassVar[tuple[str, ...]]
    # Those, and the ones that hold scales. An instance may have None in some.
    _QUANTIZED: ClassVar[tuple[str, ...]]

    _scheme: Scheme
    # The dtype that its weights show: that of the float ones which they replace.
    _float_dtype: torch.dtype

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        take_over_saving()  # here, as copies and unpickled layers skip __init__
        return super().__new__(cls)

    def __init__(self) -> None:
        super().__init__()
        self._install_tables()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for weight in vars(cls).get("_WEIGHTS", ()):
            for name in weight, f"{weight}_scale":
                setattr(cls, name, _shown_as_attribute(name))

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
        if hasattr(weight, "device_mesh"):
            fail("a sharded layer cannot be requantized; use load_state_dict")
        if weight.is_meta and not values.is_meta:
            fail(f"a layer on the meta device has no storage for {name}; call to_empty first")
        if values.is_meta and not weight.is_meta:
            fail(f"{name} is on the meta device, and has no values")

    @abstractmethod
    def _rewrite(self, name: str, codes: Tensor, scale: Tensor | None, values: Tensor) -> None:
        """Quantizes values into tensors that are laid out like those of its weight of this name."""

    def _scheme_of(self, name: str) -> Scheme:
        """That of the weight of this name."""
        return self._scheme

    def _quantized_tensors(self) -> dict[str, Tensor]:
        """The FP8 weights and the scales, as they are stored."""
        tensors = {name: self._table_of(name)[name] for name in self._QUANTIZED}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _table_of(self, name: str) -> dict[str, Any]:
        return self._parameters if name in self._parameters else self._buffers

    def _shown(self, name: str) -> Any:
        """A parameter or buffer as code outside the layer gets it."""
        table = self._table_of(name)
        if name not in table:
            raise AttributeError(name)
        stored = table[name]
        if stored is None or not isinstance(table, Table):
            return stored
        if name in self._WEIGHTS:
            return self._shown_weight(name, table)
        # A sharded weight gives no values, so it cannot be scaled twice.
        if name.removesuffix("_scale") not in self._WEIGHTS or hasattr(stored, "device_mesh"):
            return stored
        if torch.compiler.is_dynamo_compiling():
            return ScaleFacade(stored)
        if name not in table.facades:
            table.facades[name] = ScaleFacade(stored)
        elif table.facades[name].device != stored.device:
            table.facades[name].become(ScaleFacade(stored))
        return table.facades[name]

    def _shown_weight(self, name: str, table: Table) -> Tensor:
        codes, scale, dtype = table[name], self._buffers.get(f"{name}_scale"), self._float_dtype
        block = self._scheme_of(name).w_block
        if torch.compiler.is_dynamo_compiling():
            return WeightFacade(codes, scale, block, dtype)
        facade = table.facades.get(name)
        if not isinstance(facade, WeightFacade):
            facade = table.facades[name] = WeightFacade(codes, scale, block, dtype)
            setattr(facade, PARAMETER_MARK, True)
            if codes.requires_grad and codes.is_leaf:
                facade.requires_grad_()
        elif not facade.shows(scale, block, dtype):
            facade.become(WeightFacade(codes, scale, block, dtype))
        facade.owner = weakref.ref(self), name
        return facade

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get(REPLICA_MARK) and name in self._parameters:
            # nn.DataParallel has copied a weight's values, so its codes have yet to follow.
            is_weight = name in self._WEIGHTS
            self._parameters[name] = self._parameters[name].to(value.device) if is_weight else value
        elif name not in self._WEIGHTS or not isinstance(value, Tensor) or value.dtype in FP8_TYPES:
            super().__setattr__(name, value)
        elif isinstance(value, WeightFacade) and value.block == self._scheme_of(name).w_block:
            # The layers now share a weight, and so its scale.
            super().__setattr__(name, value)
            self._buffers[f"{name}_scale"] = value.scale
            vars(self)[PARAMETERS].facades[name] = value
        else:
            refuse_float(name, value)

    def _replicate_for_data_parallel(self) -> Self:
        replica = type(self).__new__(type(self))
        vars(replica).update(vars(self), _modules=self._modules.copy(), **{REPLICA_MARK: True})
        replica._install_tables()
        return replica

    def _install_tables(self) -> None:
        for key in PARAMETERS, BUFFERS:
            vars(self)[key] = Table(self, vars(self)[key].copy())

    @contextmanager
    def _as_stored(self) -> Iterator[None]:
        """Has ``nn.Module``'s own code, which moves and loads tensors, see them as they are."""
        tables = {key: vars(self)[key] for key in (PARAMETERS, BUFFERS)}
        vars(self).update({key: table.copy() for key, table in tables.items()})
        try:
            yield
        finally:
            for key, table in tables.items():
                changed, vars(self)[key] = vars(self)[key], table
                for name, tensor in changed.items():
                    table[name] = tensor
            for name in list(tables[PARAMETERS].facades):
                self._shown(name)  # which brings a facade that others hold up to date

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        quantized = list(self._quantized_tensors().values())

        def effect_on(dtype: torch.dtype, device: torch.device) -> Tensor:
            """An empty tensor shows what fn does, without a float copy of the weight."""
            return fn(torch.empty(0, dtype=dtype, device=device))

        def without_cast(tensor: Tensor) -> Tensor:
            if not any(tensor is kept for kept in quantized):
                return fn(tensor)
            probe = effect_on(tensor.dtype, tensor.device)
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        dtype = effect_on(self._float_dtype, quantized[0].device).dtype
        with self._as_stored():
            nn.Module._apply(self, without_cast, recurse)
            if dtype.is_floating_point and dtype.itemsize > 1:
                self._float_dtype = dtype
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars=True)
        stored = self._quantized_tensors()
        for name in (*self._parameters, *self._buffers):
            if prefix + name in destination:
                tensor = stored.get(name, destination[prefix + name])
                destination[prefix + name] = tensor if keep_vars else tensor.detach()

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
            name: stored_of(tensor)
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
            vars(clone)[key].facades = copy.deepcopy(vars(self)[key].facades, memo)
        return clone


def _shown_as_attribute(name: str) -> property:
    return property(lambda self: self._shown(name))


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
    if given.shape != own.shape:
        return (
            f"must have shape {list(own.shape)}, got {list(given.shape)}; is the recipe the same?"
        )
    widens = own.dtype == torch.float32 and given.is_floating_point() and given.itemsize < 4
    if given.dtype != own.dtype and not widens:
        return f"must be {own.dtype}, got {given.dtype}, which would be rounded"
    return None
