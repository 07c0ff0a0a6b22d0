"""Says which layers of a model can be swapped for FP8 ones, and why the others cannot."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from mirgemm._fakes.checks import FLOAT_TYPES
from mirgemm._torch_private import has_hooks
from mirgemm.nn import _float_experts, _float_layers
from mirgemm.nn._accelerate import HOOK, is_offloaded
from mirgemm.nn._float_experts import bias_names_of, is_plain, stacks_experts, stacks_of
from mirgemm.nn._float_layers import linear_class
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._peft import is_in_adapter, without_adapters
from mirgemm.nn._roles import roles_in
from mirgemm.nn._ties import tied_tensors

# PyTorch's own modules that multiply by their layers' weights in a fused call.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class _Kind(NamedTuple):
    weights: tuple[str, ...]
    other_members: tuple[str, ...]
    oddities: Callable[[nn.Module], Iterator[str]]
    converter: str


_LINEAR = _Kind(("weight",), ("bias",), _float_layers.oddities, "Fp8Linear.from_linear")


def _kind_of(layer: nn.Module) -> _Kind:
    if not stacks_experts(layer):
        return _LINEAR
    others = "act_fn", *bias_names_of(layer)
    return _Kind(stacks_of(layer), others, _float_experts.oddities, "Fp8Experts.from_experts")


def choose_layers(
    model: nn.Module,
    skip: str | Iterable[str],
    include: str | Iterable[str],
    *,
    training: bool = False,
) -> tuple[list[str], dict[str, str]]:
    """Checks a public call's arguments. Returns the layers to take, and why each other is left."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"mirgemm: model must be an nn.Module, got {type(model).__name__}")
    skip, include = as_globs(skip), as_globs(include)
    reasons = survey(model, skip, include, training=training)
    for argument, globs in ("skip", skip), ("include", include):
        for glob in idle_globs(globs, names_for_globs(model)):
            warnings.warn(f"mirgemm: {glob!r} in {argument} matches no layer", stacklevel=3)
    left = {name: reason for name, reason in reasons.items() if reason}
    return [name for name in reasons if name not in left], left


def survey(
    model: nn.Module,
    skip: Sequence[str] = (),
    include: Sequence[str] = (),
    *,
    loading: bool = False,
    training: bool = False,
) -> dict[str, str | None]:
    """Maps each layer's name to the reason to leave it, or to None if there is none.

    It reads no values, so the model may be on the meta device. The result holds no layer, which
    lets each be freed as soon as it is swapped. With `loading`, values will come from elsewhere,
    so a layer may lack them, or be FP8 already. With `training`, a layer is changed in place, so it
    may be FP8 already, or the model itself.
    """
    ties, roles = tied_tensors(model), roles_in(model)
    # In a model with adapters, a glob may also give a layer's name without them.
    bare_names = dict(_layers(without_adapters(model)))
    is_dispatched = any(HOOK in vars(module) for module in model.modules())
    needs_values = not loading and (is_dispatched or not all(p.is_meta for p in model.parameters()))

    def obstacles(layer: nn.Module, names: Sequence[str]) -> Iterator[str]:
        if isinstance(layer, Fp8Module) and not training:
            if not loading:
                yield "it is FP8 already"
            return
        if is_in_adapter(model, names[0]):
            yield "it is part of an adapter"
        known_as = [*names, *bare_names.get(layer, ())]
        for glob in _matching(skip, known_as):
            yield f"it matches {glob!r} in skip"
        if isinstance(layer, Fp8Module):
            return
        kind = _kind_of(layer)
        if names == [""] and not training:
            yield f"it has no parent to swap it in; use {kind.converter}"
        yield from _obstacles_around(model, names)
        yield from _obstacles_within(layer, kind)
        if training and kind is not _LINEAR and not is_plain(layer):
            yield "it has biases, transposed weights or an unusual gate"
        for weight in kind.weights:
            if tie := ties.get(f"{names[0]}.{weight}"):
                yield f"its {weight} is tied to {tie}"
            if needs_values and getattr(layer, weight).is_meta and not is_offloaded(layer):
                yield f"its {weight} is on the meta device, unlike others"
        if layer in roles and not _matching(include, known_as):
            yield f"it is {roles[layer]}, and not in include"

    return {names[0]: next(obstacles(layer, names), None) for layer, names in _layers(model)}


def names_for_globs(model: nn.Module) -> list[str]:
    """Those of its layers, with any adapters and without."""
    views = model, without_adapters(model)
    return [name for view in views for _, names in _layers(view) for name in names]


def as_globs(globs: str | Iterable[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def idle_globs(globs: Iterable[str], layers: Collection[str]) -> list[str]:
    """Those that match none of the layers' names, and so are probably mistyped."""
    return [glob for glob in globs if not _matching([glob], layers)]


def _matching(globs: Iterable[str], names: Collection[str]) -> list[str]:
    return [glob for glob in globs if any(fnmatchcase(name, glob) for name in names)]


def _layers(model: nn.Module) -> Iterable[tuple[nn.Module, list[str]]]:
    """Each layer once, with all of its names."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Fp8Module) or linear_class(module) or stacks_experts(module):
            names[module].append(name)
    return names.items()


def _obstacles_around(model: nn.Module, names: Sequence[str]) -> Iterator[str]:
    """Reasons that lie in how the model holds and uses a layer."""
    # The names of a layer in a block that is used twice all lead to one place, which is harmless.
    places = {}
    for name in names:
        parent, _, attribute = name.rpartition(".")
        places[model.get_submodule(parent), attribute] = name
    if len(places) > 1:
        yield f"it is also registered as {list(places.values())[1]}"

    for holder, _ in places:
        if isinstance(holder, _FUSED):
            yield f"{type(holder).__name__} does not call it, but multiplies by its weight"


def _obstacles_within(layer: nn.Module, kind: _Kind) -> Iterator[str]:
    """What a layer has or does beyond a plain one, and would lose."""
    if is_parametrized(layer):
        yield "it has a parametrization"
    yield from kind.oddities(layer)
    if has_hooks(layer):
        yield "it has hooks"
    members = (*layer.named_parameters(), *layer.named_buffers(), *layer.named_children())
    for name, _ in members:
        if name not in (*kind.weights, *kind.other_members):
            yield f"it also holds {name}"
    for name in kind.weights:
        weight = getattr(layer, name)
        if type(weight) not in (nn.Parameter, Tensor):
            yield f"its {name} is a {type(weight).__name__}"
        if weight.dtype not in FLOAT_TYPES:
            yield f"its {name} is {weight.dtype}"
