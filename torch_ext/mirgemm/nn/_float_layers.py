"""The float layers that ``Fp8Linear`` stands in for."""

from collections.abc import Iterator

from torch import Tensor, nn

from mirgemm.nn._module import Fp8Module
from mirgemm.nn._origins import defining_module, is_conv1d
from mirgemm.nn._trainable import float_forward_of

# The module and the name of each class whose forward is nn.Linear's, spelled another way.
_EQUIVALENTS = {("transformers.models.falcon.modeling_falcon", "FalconLinear")}


def linear_class(module: nn.Module) -> type[nn.Module] | None:
    """``nn.Linear`` or transformers' ``Conv1D``, if the module is a float one of either."""
    if isinstance(module, Fp8Module):
        return None
    for cls in type(module).__mro__:
        if cls is nn.Linear or is_conv1d(cls):
            return cls
    return None


def oddities(layer: nn.Module) -> Iterator[str]:
    """How a linear layer differs from a plain one."""
    if not _has_plain_forward(layer):
        yield f"this {type(layer).__name__} has a forward of its own"
    if isinstance(layer.weight, nn.UninitializedParameter):
        yield "its weight is not initialized yet"


def is_transposed(layer: nn.Module) -> bool:
    """Whether a linear layer stores its weight as ``[K, N]``, as ``Conv1D`` does."""
    return linear_class(layer) is not nn.Linear


def weight_of(layer: nn.Module) -> Tensor:
    """A linear layer's weight as ``[N, K]``, with no copy."""
    weight: Tensor = layer.weight  # type: ignore[assignment]
    return weight.detach().T if is_transposed(layer) else weight.detach()


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's N and K. Unlike its weight, these are there even if it is lazy or packed."""
    sizes = vars(layer)
    if is_transposed(layer):
        return sizes["nf"], sizes["nx"]
    return sizes["out_features"], sizes["in_features"]


def bias_of(layer: nn.Module) -> Tensor | None:
    return layer.bias if isinstance(layer.bias, Tensor) else None


def _has_plain_forward(layer: nn.Module) -> bool:
    plain, forward = linear_class(layer), float_forward_of(layer)
    if plain is None:
        return False
    owner = getattr(forward, "__qualname__", "").removesuffix(".forward")
    return forward is plain.forward or (defining_module(forward), owner) in _EQUIVALENTS
