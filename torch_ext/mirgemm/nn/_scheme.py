"""How a layer is quantized, and the recipes that name the usual ways."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from torch import Tensor

from mirgemm._fakes.checks import one_of
from mirgemm._library import ops
from mirgemm._ops import ActQuant, Block, product_options, quantize

Recipe: TypeAlias = Literal["row", "block", "tensor", "weight_only"]
ScaleForm: TypeAlias = Literal["none", "tensor", "row", "block"]

_fp8_mm: Callable[..., Tensor] = ops.fp8_mm.default


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """What ``fp8_mm`` needs beside a layer's tensors. Fields are named for its keywords.

    Pickles hold the fields by name, so none may be renamed, and a new one needs a default.
    """

    w_block: Block | None = None
    act_quant: ActQuant = "none"
    x_block: Block | None = None
    act_pow2: bool = False
    act_amax_limit: float | None = None

    def keywords(self) -> dict[str, Any]:
        return {
            "w_block": self.w_block,
            "act_quant": self.act_quant,
            "x_block": self.x_block,
            "act_pow2": self.act_pow2,
            "act_amax_limit": self.act_amax_limit,
        }

    def multiply(self, *tensors: Tensor | None) -> Tensor:
        """``fp8_mm(*tensors, **self.keywords())``, less the microsecond of passing on keywords."""
        options = product_options(
            self.x_block, self.w_block, False, self.act_quant, self.act_pow2, self.act_amax_limit
        )
        return _fp8_mm(*tensors, **options)


RECIPES: dict[str, Scheme] = {
    "row": Scheme(act_quant="token"),
    "block": Scheme(w_block=(128, 128), act_quant="group"),
    "tensor": Scheme(act_quant="tensor"),
    "weight_only": Scheme(),
}
RECIPE_FORMS: dict[str, ScaleForm] = {
    "row": "row",
    "block": "block",
    "tensor": "tensor",
    "weight_only": "row",
}


def check_recipe(recipe: str, names: Collection[str]) -> None:
    if not isinstance(recipe, str) or recipe not in names:
        choices = one_of([repr(name) for name in names])
        raise ValueError(f"mirgemm: recipe must be {choices}, got {recipe!r}")


def scheme_of(recipe: str) -> Scheme:
    check_recipe(recipe, RECIPES)
    return RECIPES[recipe]


def quantize_weight(weight: Tensor, recipe: str) -> tuple[Tensor, Tensor]:
    """The FP8 values and the scale that a recipe makes of a float ``[N, K]`` weight."""
    return quantize(weight.detach(), scheme_of(recipe).w_block, per_tensor=recipe == "tensor")


def describe(scheme: Scheme, form: ScaleForm) -> str:
    """Names the scales of the weight and of the activations, for people to read."""
    cells = "x".join(map(str, scheme.w_block)) if scheme.w_block else form
    return f"weight_scale={cells}, act_quant={scheme.act_quant}"
