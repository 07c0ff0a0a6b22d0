"""Where a loaded model's tensors go: to one device, or by accelerate to several and to the disk."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from mirgemm._checkpoint import diffusers_models, hf
from mirgemm._checkpoint.errors import require
from mirgemm._checkpoint.formats.base import member
from mirgemm._checkpoint.slots import Slot
from mirgemm.nn._accelerate import is_offloaded
from mirgemm.nn._module import Fp8Module

Device: TypeAlias = torch.device | str | int
DeviceMap: TypeAlias = Mapping[str, Device]

DISK = "disk"
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")

_CPU = torch.device("cpu")


def real_device(device: Device | None) -> torch.device:
    """Raises at once for a device that is not there, and not with half of a model loaded."""
    found = torch.empty(0, device=device).device
    if found.type != "meta":
        return found
    if device is not None:
        raise ValueError("mirgemm: device must be one that can hold values, got meta")
    return _CPU


def place_of(name: str, device_map: DeviceMap) -> Device | None:
    """That of the nearest module around a tensor or module that the map names."""
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name)


def inferred_map(
    model: nn.Module,
    strategy: str,
    max_memory: Mapping[int | str, int | str] | None,
    layers: Collection[str],
) -> DeviceMap:
    """For a model on the meta device, in which these layers are going to be FP8."""
    require("device_map", "accelerate")
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    modules = {name: model.get_submodule(name) for name in layers}
    whole = {type(module).__name__ for module in modules.values()}
    options = {
        "no_split_module_classes": [*whole, *_hints_of(model)[0]],
        "special_dtypes": {
            member(name, attribute): torch.int8
            for name, module in modules.items()
            for attribute, parameter in module.named_parameters(recurse=False)
            if parameter.dim() > 1
        },
    }
    limits = None if max_memory is None else dict(max_memory)  # which accelerate changes
    if strategy != "sequential":
        low_zero = strategy == "balanced_low_0"
        limits = get_balanced_memory(model, limits, low_zero=low_zero, **options)
    return dict(infer_auto_device_map(model, limits, **options))


def _hints_of(model: nn.Module) -> tuple[list[str], Any]:
    if diffusers_models.is_diffusers(model):
        return diffusers_models.dispatch_hints(model)
    return hf.models.dispatch_hints(model)


class Placement:
    """A device map. Parameters that it gives to the disk are written there as they are loaded."""

    def __init__(
        self, device_map: DeviceMap, offload_folder: str | os.PathLike[str] | None = None
    ) -> None:
        self._map = dict(device_map)
        self._devices = {
            place: _CPU if place == DISK else real_device(place) for place in self._map.values()
        }
        self._is_spread = DISK in self._devices or len(set(self._devices.values())) > 1
        if self._is_spread:
            require("device_map", "accelerate")
        self._files = _Offloaded(offload_folder) if DISK in self._devices else None

    def device_of(self, name: str) -> torch.device:
        """Where a tensor or a layer is made, which for the disk is the CPU."""
        if (place := place_of(name, self._map)) is None:
            raise ValueError(f"mirgemm: device_map gives no device for {name}")
        return self._devices[place]

    def fill(self, slot: Slot, values: Tensor) -> None:
        """Buffers stay in memory, and so does a tied parameter that has a name which does."""
        on_disk = [name for name in slot.names if self._is_on_disk(name)]
        if self._files is None or not isinstance(slot.tensor, nn.Parameter):
            on_disk = []
        elif on_disk:
            self._files.add(on_disk, values.to(slot.tensor.dtype))
        if others := [name for name in slot.names if name not in on_disk]:
            slot.fill(values, self.device_of(others[0]))

    def offload(self, layer: nn.Module, names: Collection[str]) -> None:
        """Moves an FP8 layer's weights to the disk, if that is their place. Its scales stay."""
        if self._files is None or not all(map(self._is_on_disk, names)):
            return
        assert isinstance(layer, Fp8Module)
        for attribute in layer._WEIGHTS:
            codes = layer._quantized_tensors()[attribute]
            self._files.add([member(name, attribute) for name in names], codes)
            setattr(layer, attribute, nn.Parameter(codes.to("meta"), requires_grad=False))

    def dispatch(self, model: nn.Module) -> None:
        """Moves the tensors that a constructor made for itself, and adds accelerate's hooks."""
        if not self._is_spread:
            nn.Module.to(model, next(iter(self._devices.values())))
            return
        from accelerate import dispatch_model

        # accelerate knows the CPU only by that word.
        places = {
            name: place if place == DISK or self._devices[place] != _CPU else "cpu"
            for name, place in self._map.items()
        }
        dispatch_model(model, places, offload_index=self._files, skip_keys=_hints_of(model)[1])

    def _is_on_disk(self, name: str) -> bool:
        return place_of(name, self._map) == DISK


class _Offloaded(dict[str, dict[str, str]]):
    """accelerate's index of tensors on the disk. Their files last as long as it does."""

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        if parent is not None:
            Path(parent).mkdir(parents=True, exist_ok=True)
        # A folder of its own, or another model that is offloaded there would replace these.
        self._folder = Path(tempfile.mkdtemp(prefix="mirgemm-offload-", dir=parent)).resolve()
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def add(self, names: Collection[str], tensor: Tensor) -> None:
        from safetensors.torch import save_file

        file = str(self._folder / f"{len(self)}.safetensors")
        save_file({"values": tensor.detach().contiguous()}, file)
        self.update({name: {"safetensors_file": file, "weight_name": "values"} for name in names})

    def __deepcopy__(self, memo: dict[int, object]) -> "_Offloaded":
        return self  # so that a model's copy keeps the files too


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child, such as a data loader's
        shutil.rmtree(folder, ignore_errors=True)


def brought_back(module: nn.Module) -> AbstractContextManager[object]:
    """Gives an offloaded module its values for a while, on the CPU."""
    if not is_offloaded(module):
        return nullcontext()
    from accelerate.utils import align_module_device

    context: AbstractContextManager[object] = align_module_device(module, "cpu")
    return context
