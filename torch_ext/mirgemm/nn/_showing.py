"""How a layer shows facades of its FP8 weights and scales, and keeps the tensors to itself."""

import weakref
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from mirgemm._facades import ScaleFacade, WeightFacade, adopt_shard, is_shard, sharded_codes
from mirgemm._fakes.checks import FP8_TYPES
from mirgemm._torch_private import BUFFERS, CHILDREN, PARAMETER_MARK, PARAMETERS, REPLICA_MARK
from mirgemm.nn._accelerate import HOOK, keep_transfers_fp8
from mirgemm.nn._scheme import Scheme
from mirgemm.nn._tables import Table, not_codes


class ShowsFacades(nn.Module):
    """Attributes, ``parameters()`` and ``buffers()`` give facades, a state dict plain tensors."""

    # The attributes that hold FP8 values.
    _WEIGHTS: tuple[str, ...]
    # Those, and the ones that hold scales. An instance may have None in some.
    _QUANTIZED: tuple[str, ...]

    _scheme: Scheme
    # The dtype that its weights show: that of the float ones which they replace.
    _float_dtype: torch.dtype
    # Whether FSDP2 manages its weights, which are then either sharded or gathered for a while.
    _is_fully_sharded = False

    def __init__(self) -> None:
        nn.Module.__init__(self)  # and not nn.Linear's, which would make a float weight
        self._install_tables()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for weight in vars(cls).get("_WEIGHTS", ()):
            for name in weight, f"{weight}_scale":
                setattr(cls, name, _shown_as_attribute(name))

    @abstractmethod
    def _rewrite(self, name: str, codes: Tensor, scale: Tensor | None, values: Tensor) -> None:
        """Quantizes values into tensors that are laid out like those of its weight of this name."""

    def _scheme_of(self, name: str) -> Scheme:
        """That of the weight of this name."""
        return self._scheme

    def _quantized_tensors(self) -> dict[str, Tensor]:
        """The FP8 weights and the scales, as they are stored."""
        tensors = {name: self._table_of(name).get(name) for name in self._QUANTIZED}
        held = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        return {n: sharded_codes(t) for n, t in held.items()} if self._is_fully_sharded else held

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
            is_sharded = self._is_fully_sharded and is_shard(stored)
            return stored if is_sharded else self._shown_weight(name, table)
        # Under tensor parallelism a weight gives no values, so it cannot be scaled twice.
        if name.removesuffix("_scale") not in self._WEIGHTS or hasattr(stored, "device_mesh"):
            return stored
        if torch.compiler.is_dynamo_compiling():
            return ScaleFacade(stored)
        if name not in table.facades:
            table.keep(name, ScaleFacade(stored))
        facade = table.facades[name]
        if facade.device != stored.device:
            facade.become(ScaleFacade(stored))
        if facade.requires_grad and not stored.requires_grad:  # as FSDP2's move leaves it
            facade.requires_grad_(False)
        return facade

    def _facade_of(self, name: str, codes: Tensor) -> WeightFacade:
        """What its weight of this name would be with these codes."""
        scale, block = self._buffers.get(f"{name}_scale"), self._scheme_of(name).w_block
        return WeightFacade(codes, scale, block, self._float_dtype)

    def _shown_weight(self, name: str, table: Table) -> Tensor:
        codes, scale = table[name], self._buffers.get(f"{name}_scale")
        if torch.compiler.is_dynamo_compiling():
            return self._facade_of(name, codes)
        facade = table.facades.get(name)
        if not isinstance(facade, WeightFacade):
            table.keep(name, facade := self._facade_of(name, codes))
            setattr(facade, PARAMETER_MARK, True)
            if codes.requires_grad and codes.is_leaf:
                facade.requires_grad_()
        elif not facade.shows(scale, self._scheme_of(name).w_block, self._float_dtype):
            facade.become(self._facade_of(name, codes))
        facade.owner = weakref.ref(self), name
        return facade

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get(REPLICA_MARK) and name in self._parameters:
            # nn.DataParallel has copied a weight's values, so its codes have yet to follow.
            table = self._table_of(name)
            table[name] = table[name].to(value.device) if name in self._WEIGHTS else value
        elif name not in self._WEIGHTS or not isinstance(value, Tensor) or value.dtype in FP8_TYPES:
            super().__setattr__(name, value)
            if name == HOOK:
                keep_transfers_fp8(self)
        elif isinstance(value, WeightFacade) and value.block == self._scheme_of(name).w_block:
            # The layers now share a weight, and so its scale.
            super().__setattr__(name, value)
            self._buffers[f"{name}_scale"] = value.scale
            vars(self)[PARAMETERS].keep(name, value)
        elif is_shard(value) or self._adopts(name, value):
            self._parameters[name] = value  # type: ignore[assignment]
            self._float_dtype, self._is_fully_sharded = value.dtype, True
        else:
            raise not_codes(name, value)

    def _adopts(self, name: str, value: Tensor) -> bool:
        """Whether FSDP2 has just sharded the weight's values, which then give way to its codes."""
        weight = self._shown(name)
        is_first = hasattr(value, "device_mesh") and isinstance(weight, WeightFacade)
        return is_first and adopt_shard(value, weight)

    def _replicate_for_data_parallel(self) -> Self:
        replica = type(self).__new__(type(self))
        vars(replica).update(
            vars(self) | {CHILDREN: vars(self)[CHILDREN].copy(), REPLICA_MARK: True}
        )
        replica._install_tables()
        return replica

    def _install_tables(self) -> None:
        for key in PARAMETERS, BUFFERS:
            vars(self)[key] = Table(self, vars(self)[key].copy())

    @contextmanager
    def _as_stored(self) -> Iterator[None]:
        """Has ``nn.Module``'s own code, which moves and loads tensors, see them as they are."""
        tables = {key: vars(self)[key] for key in (PARAMETERS, BUFFERS)}
        vars(self).update(
            {key: {name: sharded_codes(t[name]) for name in t} for key, t in tables.items()}
        )
        try:
            yield
        finally:
            for key, table in tables.items():
                changed, vars(self)[key] = vars(self)[key], table
                for name, tensor in changed.items():
                    table[name] = tensor
            for name in list(tables[PARAMETERS].facades):
                self._shown(name)  # which brings a facade that others hold up to date

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars=True)
        stored = self._quantized_tensors()
        for name in (*self._parameters, *self._buffers):
            if prefix + name in destination:
                tensor = stored.get(name, destination[prefix + name])
                destination[prefix + name] = tensor if keep_vars else tensor.detach()


def _shown_as_attribute(name: str) -> property:
    return property(lambda self: self._shown(name))
