"""A layer's tables of parameters and buffers, which hold plain tensors and list their facades.

``parameters()`` and ``buffers()`` read these tables of each submodule, and accelerate and
``torch.func`` write to them, all without asking the module. So it is the tables that translate.
Looking a name up stays ``dict``'s own work, and the forward pass does no more than that.
"""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mirgemm._facades import Facade, ScaleFacade, WeightFacade, is_shard, show_codes
from mirgemm._fakes.checks import FP8_TYPES
from mirgemm._torch_private import is_export_running

if TYPE_CHECKING:
    from mirgemm.nn._showing import ShowsFacades


class Table(dict[str, Any]):
    def __init__(self, layer: "ShowsFacades", tensors: dict[str, Any]) -> None:
        super().__init__(tensors)
        self.layer = weakref.ref(layer)  # a cycle would delay freeing its memory
        # Each is made when it is first asked for, and then stays the same object.
        self.facades: dict[str, Facade] = {}

    def items(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        return [(name, self._listed(name)) for name in self]

    def values(self) -> list[Any]:  # type: ignore[override]
        return [self._listed(name) for name in self]

    def _listed(self, name: str) -> Any:
        layer = self.layer()
        return self[name] if layer is None or _is_export_asking() else layer._shown(name)

    def __setitem__(self, name: str, value: Any) -> None:
        layer = self.layer()
        if layer is not None and name in layer._WEIGHTS:
            if is_shard(self.get(name)) and hasattr(value, "device_mesh") and not is_shard(value):
                show_codes(self[name], _codes_of(name, value, self[name]), layer._float_dtype)
                return
            value = _codes_of(name, value, self.get(name))
        elif isinstance(value, ScaleFacade):
            value = value.stored
        if name in self.facades and self.facades[name].stored is not value:
            self.facades.pop(name).is_kept = False
        super().__setitem__(name, value)

    def keep(self, name: str, facade: Facade) -> None:
        self.facades[name], facade.is_kept = facade, True


def _codes_of(name: str, value: Any, old: Tensor | None) -> Any:
    """What to store for a value that takes a weight's place."""
    if isinstance(value, WeightFacade) and value.whole is None:
        if isinstance(value, nn.Parameter) and not isinstance(value.stored, nn.Parameter):
            value.stored = nn.Parameter(value.stored, value.requires_grad)
        return value.stored
    if old is None or not isinstance(value, Tensor) or value.dtype in FP8_TYPES or is_shard(value):
        return value
    # accelerate brings offloaded codes back in the dtype that the weight shows.
    if old.is_meta and not isinstance(value, Facade):
        codes = value.detach().to(old.dtype)
        if value.is_meta or codes.to(value.dtype).allclose(value, 0, 0, equal_nan=True):
            return nn.Parameter(codes, value.requires_grad)
    raise not_codes(name, value)


def _is_export_asking() -> bool:
    """An exported program holds the stored tensors, but the code that it traces gets facades."""
    if torch.compiler.is_dynamo_compiling() or not is_export_running():
        return False
    # Imported late, as it loads SymPy.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is None


def not_codes(name: str, value: Tensor) -> RuntimeError:
    if hasattr(value, "device_mesh"):
        return RuntimeError(
            f"mirgemm: an FP8 layer's {name} cannot be sharded as floats: use the styles of "
            "mirgemm.parallel, or fully_shard with a bool for reshard_after_forward"
        )
    return RuntimeError(
        f"mirgemm: an FP8 layer's {name} cannot be replaced by this {value.dtype} tensor: pass "
        "float values to requantize_, or change the model before it is converted"
    )
