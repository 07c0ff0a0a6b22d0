"""Makes a float layer train in FP8, by giving it a subclass that replaces only its forward pass.

The layer stays the same object with the same parameters, and an instance of its own class. So
optimizers, state dicts, PEFT and PyTorch's parallel styles see what they saw before.
"""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mirgemm._torch_private import has_hooks
from mirgemm._training import Routes, TrainingRecipe, suits_swiglu_block, swiglu_block
from mirgemm.nn._accelerate import forward_of, rebind_forward
from mirgemm.nn._functional import autocast_input, is_trained, trained_linear, trained_product
from mirgemm.nn._gate import Gate, name_of
from mirgemm.nn._mixture import check_call
from mirgemm.nn._origins import is_conv1d
from mirgemm.nn._routing import Routing


class Trainable(nn.Module):
    _float_class: ClassVar[type[nn.Module]]
    _training_recipe: TrainingRecipe

    def extra_repr(self) -> str:
        own = f"recipe={self._training_recipe}"
        return ", ".join(filter(None, [super().extra_repr(), own]))

    def __reduce__(self) -> tuple[Any, ...]:
        # Its class is made on demand, so a pickle could not name it.
        return blank_layer, (self._float_class,), nn.Module.__getstate__(self)


class _Linear(Trainable):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return trained_linear(input, self.weight, self.bias, self._training_recipe)


class _Conv1D(Trainable):
    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return trained_linear(x, self.weight.T, self.bias, self._training_recipe)


class _Experts(Trainable):
    gate_up_proj: Tensor
    down_proj: Tensor
    act_fn: nn.Module

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down, recipe = self.gate_up_proj, self.down_proj, self._training_recipe
        check_call(hidden_states, top_k_index, top_k_weights, down)
        routing = Routing.of(top_k_index, down.shape[0])
        places = routing.places()
        routes = Routes.of_block(routing.offsets, routing.order, places, routing.top_k)
        # The weights go in before the second product. Its output then need not be saved for their
        # gradient, and its own gradient is just that of the tokens, gathered.
        weights = top_k_weights.flatten()
        weights = torch.empty_like(weights).index_copy(0, places, weights)  # whose gradient gathers
        x = autocast_input(hidden_states)
        if _is_plain_silu(self.act_fn) and suits_swiglu_block(x, down):
            trains = is_trained(x, gate_up, down, weights)
            y = swiglu_block(x, gate_up, down, weights, routes, recipe, is_trained=trains)
        else:
            rows = trained_product(x, gate_up, None, routes, recipe)
            hidden = (Gate().apply(rows, self.act_fn) * weights[:, None]).to(rows.dtype)
            y = trained_product(hidden, down, None, routes.reversed(), recipe)
        return y.to(hidden_states.dtype)


def _is_plain_silu(activation: nn.Module) -> bool:
    is_hooked = isinstance(activation, nn.Module) and has_hooks(activation)
    return name_of(activation) == "silu" and not is_hooked


def make_trainable(layer: nn.Module) -> None:
    """Takes a layer that the survey has no objection to."""
    if not isinstance(layer, Trainable):
        float_class: type = type(layer)
        layer.__class__ = _subclass_of(float_class)
        rebind_forward(layer)


def float_forward_of(layer: nn.Module) -> object:
    """The function that a call would run, had the layer not been made trainable."""
    forward = forward_of(layer)
    is_ours = forward in (_Linear.forward, _Conv1D.forward, _Experts.forward)
    return layer._float_class.forward if is_ours and isinstance(layer, Trainable) else forward


def blank_layer(float_class: type) -> nn.Module:
    """Pickles store this function's path, so it may not be moved or renamed."""
    return object.__new__(_subclass_of(float_class))


@functools.cache
def _subclass_of(float_class: type) -> type[nn.Module]:
    mixin: type[Trainable] = _Experts
    if issubclass(float_class, nn.Linear):
        mixin = _Linear
    elif any(map(is_conv1d, float_class.__mro__)):
        mixin = _Conv1D
    members = {"__module__": __name__, "_float_class": float_class}
    return type(f"Fp8Training{float_class.__name__}", (mixin, float_class), members)
