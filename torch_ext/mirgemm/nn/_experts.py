"""The stand-in for transformers' modules of stacked experts."""

import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Self

from mirgemm._fakes.checks import fail, grid_shape
from mirgemm.nn._float_experts import (
    ANY_STACK,
    Sizes,
    activation_of,
    bias_names_of,
    gate_of,
    is_transposed,
    oddities,
    sizes_of,
    stacks_of,
)
from mirgemm.nn._functional import autocast_input
from mirgemm.nn._gate import Gate
from mirgemm.nn._mixture import Mixture, check_call, routing_of_runs
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._requantize import requantize
from mirgemm.nn._scheme import RECIPE_FORMS, Recipe, ScaleForm, Scheme, scheme_of
from mirgemm.nn._stack import Stack, cut_at
from mirgemm.nn._updates import rewrite


class Storage(NamedTuple):
    """How each of a module's matrices is held."""

    scheme: Scheme
    form: ScaleForm
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    scale_dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, recipe: str) -> "Storage":
        return cls(scheme_of(recipe), RECIPE_FORMS[recipe])


def _quantized_names(stacks: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name + part for name in stacks for part in ("", "_scale", "_input_scale"))


class Fp8Experts(Fp8Module):
    """Experts with frozen FP8 weights. Gradients reach hidden states and top-k weights.

    Expert ``e`` makes ``down[e] @ (activation(gate[e] @ x) * (up[e] @ x))`` of a token ``x``. In a
    new module, each of these matrices holds ``nn.Linear``'s random values, quantized. One that
    stands in for a float module also has that one's biases, clamped gate, or lack of a gate.

    Stacks that were ``[E, K, N]`` are turned. Row scales are ``[E, 2I, 1]`` and ``[E, H, 1]``.
    Tensor scales are ``[E]`` for down, and are repeated over the rows of gate and up. Where I is no
    multiple of the blocks' height, their scales are repeated over lower blocks, so that none lies
    in both: I = 192 turns 128×128 into 64×128, which changes no value.

    A call never waits for the GPU. To unpickle with ``weights_only=True``, allow the activation's
    class too.

    Args:
        num_experts: E.
        hidden_dim: H, the last size of an input and of a result.
        intermediate_dim: I, the rows of an expert's gate.
        device: Where its tensors lie.
        activation: An elementwise function or module. By default, SiLU.
        recipe: As for ``Fp8Linear``. It applies to each matrix of each expert.

    Attributes:
        gate_up_proj, down_proj: ``[E, 2I, H]`` with gate's rows first, and ``[E, H, I]``. They are
            stored as FP8, and read as float tensors of the scaled values. Interleaved rows stay
            so, and without a gate the first is ``up_proj``, ``[E, I, H]``.
        gate_up_proj_scale, down_proj_scale: What multiplies the codes. Only a checkpoint has None.
        gate_up_proj_input_scale, down_proj_input_scale: ``[E]``, if a checkpoint gave fixed ones.
        gate_up_proj_bias, down_proj_bias: ``[E, 2I]`` and ``[E, H]``, if ``has_bias``.
    """

    # Pickles store this path, and only the public one is sure to last.
    __module__ = "mirgemm"

    # An instance has two of the stacks, and says which.
    _WEIGHTS: tuple[str, ...] = ANY_STACK
    _QUANTIZED = _quantized_names(ANY_STACK)

    # The fields of a Gate, as a pickle may name no private class.
    _gate: tuple[Any, ...] = tuple(Gate())
    # Whether the float module had its stacks as [E, K, N], as its checkpoints do.
    _was_transposed = False

    has_bias = False

    num_experts: int
    hidden_dim: int
    intermediate_dim: int
    act_fn: Callable[[Tensor], Tensor]
    gate_up_proj: Tensor
    gate_up_proj_scale: Tensor | None
    gate_up_proj_input_scale: Tensor | None
    up_proj: Tensor
    up_proj_scale: Tensor | None
    down_proj: Tensor
    down_proj_scale: Tensor | None
    down_proj_input_scale: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_dim: int,
        intermediate_dim: int,
        device: torch.device | str | int | None = None,
        *,
        activation: Callable[[Tensor], Tensor] | None = None,
        recipe: Recipe = "row",
    ) -> None:
        super().__init__()
        sizes = Sizes(num_experts, hidden_dim, intermediate_dim)
        for name, size in zip(sizes._fields, sizes[:3], strict=False):
            if size < 1:
                raise ValueError(f"mirgemm: {name} must be at least 1, got {size}")
        activation = nn.SiLU() if activation is None else activation
        if not callable(activation):
            raise TypeError(f"mirgemm: activation must be callable, got {activation!r}")
        self._allocate(sizes, activation, Storage.of(recipe), device)

        def random(name: str, expert: int, rows: range) -> Tensor:
            weight = self._stack(name).weight
            values = weight.new_empty(len(rows), weight.shape[2], dtype=torch.float32)
            return values.uniform_(-1, 1).mul_(weight.shape[2] ** -0.5)

        self._quantize_each(random)

    @classmethod
    def from_experts(cls, experts: nn.Module, recipe: Recipe = "row") -> Self:
        """Quantizes one of transformers' modules of stacked experts, and shares nothing with it."""
        if oddity := next(oddities(experts), None):
            raise TypeError(f"mirgemm: experts must be transformers' stacked experts, but {oddity}")
        stacks = [experts.get_parameter(name) for name in stacks_of(experts)]
        module = cls._like(experts, Storage.of(recipe), stacks[0].device)
        for name in "act_fn", *bias_names_of(module):
            setattr(module, name, copy.deepcopy(getattr(module, name)))
        module._float_dtype = stacks[1].dtype
        stacks_nk = (stack.mT if module._was_transposed else stack for stack in stacks)
        return module.requantize_(*stacks_nk).train(experts.training)

    @classmethod
    def _like(cls, experts: nn.Module, storage: Storage, device: torch.device) -> Self:
        """For a module without oddities, whose activation and biases it shares. It is empty."""
        module = cls._empty(sizes_of(experts), activation_of(experts), storage, device)
        module._gate = tuple(gate_of(experts) or Gate())
        module._was_transposed = is_stored_transposed(experts)
        for name in bias_names_of(experts):
            module.has_bias = True
            module.register_parameter(name, experts.get_parameter(name))
        return module

    @classmethod
    def _empty(
        cls,
        sizes: Sizes,
        activation: Callable[[Tensor], Tensor],
        storage: Storage,
        device: torch.device,
    ) -> Self:
        module = cls.__new__(cls)
        Fp8Module.__init__(module)
        module._allocate(sizes, activation, storage, device)
        return module

    def _allocate(
        self,
        sizes: Sizes,
        activation: Callable[[Tensor], Tensor],
        storage: Storage,
        device: torch.device | str | int | None,
    ) -> None:
        self.num_experts, self.hidden_dim, self.intermediate_dim, layout = sizes
        self._gate = tuple(Gate(layout))
        self._name_stacks()
        self.act_fn, self._scheme = activation, storage.scheme
        self._float_dtype = torch.get_default_dtype()
        for name in self._WEIGHTS:
            weight = torch.empty(sizes.shape_of(name), dtype=storage.weight_dtype, device=device)
            scale = input_scale = None
            if storage.form == "tensor" and len(sizes.parts_of(name)) == 1:
                scale = weight.new_empty(self.num_experts, dtype=storage.scale_dtype)
            elif storage.form != "none":
                block = self._scheme_of(name).w_block or (1, weight.shape[2])
                grid = grid_shape(weight.shape, list(block))
                scale = weight.new_empty(grid, dtype=storage.scale_dtype)
            if storage.scheme.act_quant == "static":
                input_scale = weight.new_zeros(self.num_experts, dtype=torch.float32)
            self.register_parameter(name, nn.Parameter(weight, requires_grad=False))
            self.register_buffer(f"{name}_scale", scale)
            self.register_buffer(f"{name}_input_scale", input_scale)

    def _name_stacks(self) -> None:
        self._WEIGHTS = stacks_of(self)
        self._QUANTIZED = _quantized_names(self._WEIGHTS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._name_stacks()  # 0.1.0 did not

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        """Sums the results of each token's experts, times their weights.

        Without a routing, as in Llama 4, each expert in turn takes an equal run of the rows.

        An index beyond -1 or E is an error in eager mode on a CPU, and elsewhere adds nothing.

        Args:
            hidden_states: Float ``[T, H]``.
            top_k_index: int64 or int32 ``[T, top_k]``, from -1 to E. Both ends stand for no expert.
            top_k_weights: Float ``[T, top_k]``.

        Returns:
            ``[T, H]``, in the dtype of ``hidden_states``, or autocast's.
        """
        index, weights = self._routing(hidden_states, top_k_index, top_k_weights)
        x, (first, second) = autocast_input(hidden_states), self._WEIGHTS
        if first in self._parameters and second in self._parameters:
            return self._mixture().of_fp8(
                x, index, weights, self._stack(first), self._stack(second)
            )
        # A parametrization computes it as floats. PEFT's adapters for stacks are such.
        stacks = [getattr(self, name) for name in self._WEIGHTS]
        biases = [self._bias(name) for name in self._WEIGHTS]
        return self._mixture().of_floats(x, index, weights, stacks, biases)

    if TYPE_CHECKING:  # to which a call of nn.Module returns Any

        def __call__(
            self,
            hidden_states: Tensor,
            top_k_index: Tensor | None = None,
            top_k_weights: Tensor | None = None,
        ) -> Tensor: ...

    def _routing(
        self, x: Tensor, index: Tensor | None, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Checks a call."""
        if index is None and weights is None:
            # Only a product of two factors that are 0 has a gradient of 0 too.
            skips_zeros = not self.has_bias and Gate(*self._gate) == Gate()
            index, weights = routing_of_runs(x, self.num_experts, skips_zeros=skips_zeros)
        if index is None or weights is None:
            fail("top_k_index and top_k_weights must both be tensors, or both be None")
        down = self._parameters.get("down_proj")
        check_call(x, index, weights, self.down_proj if down is None else down)
        return index, weights

    def _mixture(self) -> Mixture:
        return Mixture(self.act_fn, Gate(*self._gate))

    def requantize_(self, gate_up_proj: Tensor, down_proj: Tensor) -> Self:
        """Quantizes float ``[E, 2I, H]`` and ``[E, H, I]`` weights into the module's own storage.

        They may be on any device. Compiled and captured graphs stay valid, and use the new weights.
        """
        given = dict(zip(self._WEIGHTS, (gate_up_proj, down_proj), strict=True))
        for name, values in given.items():
            self._check_new_values(name, values)
        self._quantize_each(lambda name, expert, rows: given[name][expert, rows.start : rows.stop])
        return self

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_dim={self.hidden_dim}, "
            f"intermediate_dim={self.intermediate_dim}, {self._describe()}"
        )

    def _form(self) -> ScaleForm:
        scale = self._stack("down_proj").scale
        if scale is None:
            return "none"
        if self._scheme.w_block is not None:
            return "block"
        return "tensor" if scale.dim() == 1 else "row"

    def _scheme_of(self, name: str) -> Scheme:
        is_halved = name == "gate_up_proj" and self._gate[0] == "halves"
        return cut_at(self._scheme, self.intermediate_dim) if is_halved else self._scheme

    def _bias(self, name: str) -> Tensor | None:
        return getattr(self, f"{name}_bias") if self.has_bias else None

    def _stack(self, name: str) -> Stack:
        """Its tensors as they are stored."""
        weight: Tensor = self._parameters[name]  # type: ignore[assignment]
        scale, input_scale = self._buffers[f"{name}_scale"], self._buffers[f"{name}_input_scale"]
        scheme, recipe = self._scheme_of(name), self._training_recipe
        return Stack(weight, scale, input_scale, scheme, recipe, self._bias(name))

    def _matrices(self) -> Iterator[tuple[str, int, range]]:
        """The stack, the expert and the rows of each expert's gate, up and down, in that order."""
        sizes = sizes_of(self)
        for expert in range(self.num_experts):
            for name in self._WEIGHTS:
                yield from ((name, expert, rows) for rows in sizes.parts_of(name))

    def _quantize_each(self, values_of: Callable[[str, int, range], Tensor]) -> None:
        if not self._stack("down_proj").weight.is_meta:
            for matrix in self._matrices():
                self._quantize(*matrix, values_of(*matrix))

    def _quantize(self, name: str, expert: int, rows: range, values: Tensor) -> None:
        self._write(requantize, self._stack(name), expert, rows, values)

    def _rewrite(self, name: str, codes: Tensor, scale: Tensor | None, values: Tensor) -> None:
        stack = self._stack(name)._replace(weight=codes, scale=scale)
        for of, expert, rows in self._matrices():
            if of == name:
                self._write(rewrite, stack, expert, rows, values[expert, rows.start : rows.stop])

    @torch.no_grad()
    def _write(
        self, encode: Callable[..., None], stack: Stack, expert: int, rows: range, values: Tensor
    ) -> None:
        block = self._scheme.w_block
        weight, scale = stack.read(expert, rows, block, per_tensor=self._form() == "tensor")
        encode(weight, scale, self._scheme, values.to(weight.device))
        stack.write_scale(expert, rows, scale, block)


def is_stored_transposed(experts: nn.Module) -> bool:
    """Whether the checkpoints of a float or FP8 module have its stacks as ``[E, K, N]``."""
    return experts._was_transposed if isinstance(experts, Fp8Experts) else is_transposed(experts)
