"""Layers that have accelerate's hooks, as a ``device_map`` or offloading gives them.

accelerate is imported only for a layer that it has hooked.

Each converted layer keeps its device, and an offloaded one stays so. Floats that were offloaded to
memory are replaced, also in a ``state_dict`` that accelerate was given. Files of floats stay as
they are. The FP8 weights go to a new folder, which is removed with the model, and lies in the
offload folder or else in the system's temporary one.
"""

import copy
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from mirgemm._fakes.checks import FP8_TYPES
from mirgemm.nn._origins import defining_module

if TYPE_CHECKING:
    from mirgemm.nn._showing import ShowsFacades

# The attribute in which accelerate keeps a module's hook.
HOOK = "_hf_hook"

_HOOKS_MODULE = "accelerate.hooks"

_Layer = TypeVar("_Layer", bound=nn.Module)


def device_hook(module: nn.Module) -> Any:
    """Its ``AlignDevicesHook``, or None."""
    hook = vars(module).get(HOOK)
    kind = type(hook).__module__, type(hook).__name__
    return hook if kind == (_HOOKS_MODULE, "AlignDevicesHook") else None


def is_offloaded(module: nn.Module) -> bool:
    """Whether its own tensors are on the meta device between calls, and its hook has the values."""
    hook = device_hook(module)
    return hook is not None and hook.offload


def forward_of(module: nn.Module) -> object:
    """The function that a call runs, within a hook that only moves tensors."""
    forward = getattr(module, "forward", None)
    if device_hook(module) and defining_module(getattr(forward, "func", None)) == _HOOKS_MODULE:
        forward = vars(module)["_old_forward"]
    return forward.__func__ if getattr(forward, "__self__", None) is module else forward  # type: ignore[union-attr]


def rebind_forward(module: nn.Module) -> None:
    """Has any hook call the forward of the class that the module has now."""
    if device_hook(module):
        vars(module)["_old_forward"] = type(module).forward.__get__(module)


def successor(old: nn.Module, build: Callable[[], _Layer]) -> _Layer:
    """Builds a layer from the values of another, and has it placed and offloaded as that one is."""
    if (hook := device_hook(old)) is None:
        return build()
    from accelerate.hooks import add_hook_to_module
    from accelerate.utils import align_module_device

    with align_module_device(old):
        new = build()
    own = copy.copy(hook)
    if hook.offload:
        # Removing a hook returns each tensor to the device from which the hook took it.
        homes = [device for device in hook.original_devices.values() if device.type != "meta"]
        own.weights_map, own.tied_params_names = _store(new.cpu(), hook.weights_map), set()
        new.to(homes[0] if homes else "cpu")
    add_hook_to_module(new, own)
    return new


def _store(layer: nn.Module, floats: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Keeps a layer's state in memory or on disk, whichever holds the floats that it replaces."""
    from accelerate.utils import OffloadedWeightsLoader, offload_state_dict

    source, prefix = getattr(floats, "dataset", floats), getattr(floats, "prefix", "")
    in_memory = getattr(source, "state_dict", source)
    parameters = {prefix + name: each.detach() for name, each in layer.named_parameters()}
    if all(name in in_memory for name in parameters):
        if isinstance(in_memory, dict):
            in_memory.update(parameters)  # which frees the floats, as all hooks share this dict
        return layer.state_dict()
    # The files of the floats may be a checkpoint's own, so they stay.
    folder = tempfile.mkdtemp(prefix="mirgemm-", dir=getattr(source, "save_folder", None))
    offload_state_dict(folder, layer.state_dict())
    stored: Mapping[str, Tensor] = OffloadedWeightsLoader(save_folder=folder)
    weakref.finalize(stored, shutil.rmtree, folder, ignore_errors=True)
    return stored


def keep_transfers_fp8(layer: "ShowsFacades") -> None:
    """A hook casts what it has stored to the dtype that a weight shows, and only then moves it."""
    if is_offloaded(layer):
        hook = device_hook(layer)
        hook.weights_map = _ShownWeights(layer, hook.weights_map)


class _ShownWeights(Mapping[str, Tensor]):
    """A hook's stored tensors, with a weight's facade in the place of its codes."""

    def __init__(self, layer: "ShowsFacades", stored: Mapping[str, Tensor]) -> None:
        self._layer, self._stored = layer, stored

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._stored[name]
        if name not in self._layer._WEIGHTS or tensor.dtype not in FP8_TYPES:
            return tensor
        facade = self._layer._facade_of(name, tensor)
        if facade.scale is not None and facade.scale.is_meta:  # buffers are offloaded too
            facade.scale = self._stored[f"{name}_scale"]
        return facade

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __getattr__(self, name: str) -> Any:
        """transformers and PEFT look for the files behind a hook's map."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stored, name)
