"""PEFT's adapter files, which transformers applies to the model whose local folder holds them."""

from contextlib import suppress
from pathlib import Path

from torch import nn

from mirgemm._checkpoint.errors import fault, require
from mirgemm.nn._accelerate import is_offloaded
from mirgemm.nn._origins import is_transformers

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def files_in(folder: Path) -> list[Path]:
    """Relative to the folder. Raises for an adapter that would have to be unpickled."""
    if not (folder / CONFIG).exists():
        return []
    if not (folder / WEIGHTS).is_file():
        raise fault(folder / CONFIG, f"has no {WEIGHTS} beside it, and no other kind is read")
    return [Path(CONFIG), Path(WEIGHTS)]


def load(model: nn.Module, folder: Path) -> None:
    """Applies the folder's adapter, if it has one."""
    if is_transformers(model) and files_in(folder):
        require(f"the adapter in {folder}", "peft")
        if any(map(is_offloaded, model.modules())):  # transformers would drop it without a word
            raise fault(folder / CONFIG, "cannot be applied to offloaded layers: merge it first")
        model.load_adapter(str(folder))


def are_saved_alone(model: nn.Module) -> bool:
    """Whether a model's own `save_pretrained` would write only its adapters."""
    with suppress(ValueError):  # which is how it says that there are none
        return is_transformers(model) and bool(model.active_adapters())
    return False


def check_not_alone(folder: Path) -> None:
    """For a folder that has no model's config."""
    if (folder / CONFIG).exists():
        raise fault(folder, "holds an adapter: load its base model, and call load_adapter on that")


def check_none_in(folder: Path, model: nn.Module) -> None:
    """For a folder that is to take a model, which may have that very adapter merged into it."""
    if is_transformers(model) and (folder / CONFIG).exists():
        raise FileExistsError(
            f"mirgemm: {folder} holds an adapter, which would be applied to this model as it is "
            "loaded: save to a folder of its own"
        )
