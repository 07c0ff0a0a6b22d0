"""Says which linear layers of a model can be swapped for FP8 ones, and why the others cannot."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm.nn._float_layers import linear_class
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._ties import tied_tensors
from mirgemm.nn._weight_reads import weight_reads

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def survey(model: nn.Module, skip: Iterable[str] = ()) -> dict[str, str | None]:
    """Maps each linear layer's name to the reason to leave it, or to None if there is none.

    It reads no values, so the model may be on the meta device. The result holds no layer, which
    lets each be freed as soon as it is swapped.
    """
    globs = list(skip)
    ties = tied_tensors(model)
    has_values = not all(parameter.is_meta for parameter in model.parameters())

    def obstacles(layer: nn.Module, names: Sequence[str]) -> Iterator[str]:
        if isinstance(layer, Fp8Linear):
            yield "it is FP8 already"
        for glob in globs:
            if any(fnmatchcase(name, glob) for name in names):
                yield f"it matches {glob!r} in skip"
        yield from _obstacles_around(model, names)
        yield from _obstacles_within(layer)
        if tie := ties.get(f"{names[0]}.weight"):
            yield f"its weight is tied to {tie}"
        if has_values and layer.weight.is_meta:
            yield "its weight is on the meta device, unlike others"

    return {names[0]: next(obstacles(layer, names), None) for layer, names in _layers(model)}


def _layers(model: nn.Module) -> Iterable[tuple[nn.Module, list[str]]]:
    """Each linear layer once, with all of its names."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Fp8Linear) or linear_class(module) is not None:
            names[module].append(name)
    return names.items()


def _obstacles_around(model: nn.Module, names: Sequence[str]) -> Iterator[str]:
    """Reasons that lie in how the model holds and uses a layer."""
    if names == [""]:
        yield "it has no parent to swap it in; use Fp8Linear.from_linear"

    # The names of a layer in a block that is used twice all lead to one place, which is harmless.
    places = {}
    for name in names:
        parent, _, attribute = name.rpartition(".")
        places[model.get_submodule(parent), attribute] = name
    if len(places) > 1:
        yield f"it is also registered as {list(places.values())[1]}"

    for name in names:
        parts = name.split(".")
        for depth in reversed(range(len(parts))):
            ancestor: type = type(model.get_submodule(".".join(parts[:depth])))
            below = "." + ".".join(parts[depth:])
            if any(below.endswith(f".{path}") for path in weight_reads(ancestor)):
                yield f"{ancestor.__name__} reads its weight directly"


def _obstacles_within(layer: nn.Module) -> Iterator[str]:
    """What a layer has or does beyond a plain one, and would lose."""
    plain = linear_class(layer)
    if is_parametrized(layer):
        yield "it has a parametrization"
    if "forward" in vars(layer) or plain is None or type(layer).forward is not plain.forward:
        yield f"this {type(layer).__name__} has a forward of its own"
    if isinstance(layer.weight, nn.UninitializedParameter):
        yield "its weight is not initialized yet"
    if any(getattr(layer, hooks) for hooks in _HOOKS):
        yield "it has hooks"
    members = (*layer.named_parameters(), *layer.named_buffers(), *layer.named_children())
    for name, _ in members:
        if name not in ("weight", "bias"):
            yield f"it also holds {name}"
    if type(layer.weight) not in (nn.Parameter, Tensor):
        yield f"its weight is a {type(layer.weight).__name__}"
    if layer.weight.dtype not in FLOAT_TYPES:
        yield f"its weight is {layer.weight.dtype}"
