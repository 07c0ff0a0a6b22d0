"""The stand-in for ``nn.Linear``."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from typing_extensions import Self

from mirgemm._fakes.checks import FLOAT_TYPES, check_dtype
from mirgemm.nn._float_layers import bias_of, linear_class, weight_of
from mirgemm.nn._functional import fp8_linear, refuse_fp8
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._requantize import requantize
from mirgemm.nn._scheme import Recipe, ScaleForm, Scheme, quantize_weight, scheme_of
from mirgemm.nn._updates import rewrite


class Fp8Linear(Fp8Module, nn.Linear):
    """An ``nn.Linear`` with a frozen FP8 weight. Gradients reach its input and its bias.

    A new layer holds ``nn.Linear``'s random values, quantized.

    ``weight`` and ``weight_scale``, or views of them, pass their stored tensors to mirgemm's
    operators and to ``torch._scaled_mm``. ``weight.copy_(codes)`` writes FP8 codes,
    ``weight.view(torch.uint8)`` shows them, and ``itemsize`` and ``nbytes`` count them.
    ``layer.weight = other.weight`` shares the weight and its scale. The tensors of a state dict
    share the layer's memory, and ``torch.export`` records one ``fp8_mm`` on plain FP8 tensors.

    A layer that refuses a part of a state dict loads none of it. To load shard by shard, keep its
    weight and scales in one shard, or use ``load_checkpoint``. Only a layer on the meta device
    takes them one at a time, with ``assign=True``, as it has no old values for new ones to meet.

    Args:
        in_features: K, the last size of an input.
        out_features: N, the last size of a result.
        bias: Whether the layer has one.
        device: Where its tensors lie.
        dtype: That of the bias, and what the weight shows. A result has the input's or autocast's.
        recipe: ``"row"``, ``"block"`` or ``"tensor"`` for the scales of both the weight and the
            input, or ``"weight_only"`` for row scales and an input that stays float.

    Attributes:
        weight: ``[N, K]``, stored as FP8. It reads as a float tensor of the scaled values.
        weight_scale: What multiplies the FP8 codes. Only a checkpoint can leave it None.
        input_scale: The fixed scale of inputs, if a checkpoint gave one.
        bias: Float ``[N]``, or None.
    """

    # Pickles store this path, and only the public one is sure to last.
    __module__ = "mirgemm"

    _WEIGHTS = ("weight",)
    _QUANTIZED = ("weight", "weight_scale", "input_scale")

    # Without this, transformers would give it random values, as it does a new nn.Linear.
    _is_hf_initialized = True

    in_features: int
    out_features: int
    weight: Tensor
    weight_scale: Tensor | None
    input_scale: Tensor | None
    bias: Tensor | None  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe = "row",
    ) -> None:
        super().__init__()
        scheme = scheme_of(recipe)
        check_dtype("dtype", dtype or torch.get_default_dtype(), FLOAT_TYPES)
        linear = nn.Linear(in_features, out_features, bias, device, dtype)
        weight, scale = quantize_weight(linear.weight, recipe)
        self._adopt(weight, scale, linear.bias, None, scheme, linear.weight.dtype)

    @classmethod
    def from_linear(cls, linear: nn.Module, recipe: Recipe = "row") -> Self:
        """Quantizes an ``nn.Linear`` or transformers' ``Conv1D``, and shares nothing with it."""
        if linear_class(linear) is None:
            raise TypeError(
                "mirgemm: linear must be an nn.Linear or transformers' Conv1D, "
                f"got {type(linear).__name__}"
            )
        weight, bias = weight_of(linear), bias_of(linear)
        check_dtype("linear.weight", weight.dtype, FLOAT_TYPES)
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls._from_floats(weight, bias, recipe).train(linear.training)

    @classmethod
    def _from_floats(cls, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> Self:
        codes, scale = quantize_weight(weight, recipe)
        return cls._from_tensors(codes, scale, bias, scheme=scheme_of(recipe), dtype=weight.dtype)

    @classmethod
    def _from_tensors(
        cls,
        weight: Tensor,
        weight_scale: Tensor | None,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        *,
        scheme: Scheme,
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        """Wraps tensors as they are, unchecked. A bias that is a Parameter stays that object."""
        layer = cls.__new__(cls)
        Fp8Module.__init__(layer)
        layer._adopt(weight, weight_scale, bias, input_scale, scheme, dtype)
        return layer

    def _adopt(
        self,
        weight: Tensor,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        input_scale: Tensor | None,
        scheme: Scheme,
        dtype: torch.dtype,
    ) -> None:
        self.out_features, self.in_features = weight.shape
        self._scheme, self._float_dtype = scheme, dtype
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias)
        self.register_parameter("weight", nn.Parameter(weight, requires_grad=False))
        self.register_parameter("bias", bias)
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("input_scale", input_scale)

    def forward(self, input: Tensor) -> Tensor:
        refuse_fp8("input", input)
        parameters, buffers = self._parameters, self._buffers  # as stored, and quicker than getattr
        if "weight" not in parameters:  # a parametrization computes it, as floats
            return nn.functional.linear(input, self.weight, self.bias)
        return fp8_linear(
            input,
            parameters["weight"],  # type: ignore[arg-type]
            buffers["input_scale"],
            buffers["weight_scale"],
            parameters["bias"],
            self._scheme,
            self._training_recipe,
        )

    if TYPE_CHECKING:  # to which a call of nn.Module returns Any

        def __call__(self, input: Tensor) -> Tensor: ...

    def requantize_(self, weight: Tensor) -> Self:
        """Quantizes a float ``[N, K]`` weight, from any device, into the layer's own storage.

        Compiled and captured graphs stay valid, and use the new weight.
        """
        self._check_new_values("weight", weight)
        stored = self._quantized_tensors()
        codes, scale = stored["weight"], stored.get("weight_scale")
        requantize(codes, scale, self._scheme, weight.to(codes.device))
        return self

    def _rewrite(self, name: str, codes: Tensor, scale: Tensor | None, values: Tensor) -> None:
        rewrite(codes, scale, self._scheme, values)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self._describe()}"
        )

    def _form(self) -> ScaleForm:
        scale = self._buffers["weight_scale"]
        if scale is None:
            return "none"
        if self._scheme.w_block is not None:
            return "block"
        # One element can also be the row scale of a layer with one output.
        return "row" if scale.numel() == self.out_features and scale.dim() > 0 else "tensor"
