"""The `quantization_config` for transformers, and the marks of a model that has been quantized."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from torch import nn

from mirgemm._checkpoint.errors import require
from mirgemm.nn._module import Fp8Module
from mirgemm.nn._origins import is_transformers
from mirgemm.nn._scheme import Recipe, scheme_of
from mirgemm.nn._survey import as_globs


@dataclass(init=False)
class MirgemmConfig:
    """Has transformers' own ``from_pretrained`` quantize a float checkpoint as it loads.

    Pass it as ``quantization_config``. The arguments are those of ``quantize_model``.

    The model is the one that ``mirgemm.from_pretrained`` gives, with two exceptions. A layer whose
    weight is not in the checkpoint starts at random, and stays float. And weights are rounded to
    ``dtype`` before they are quantized.
    """

    # Pickles store this path. The class has no base in transformers, which may not be installed.
    __module__ = "mirgemm"

    quant_method: ClassVar[str] = "mirgemm"

    recipe: Recipe
    skip: list[str]
    include: list[str]

    def __init__(
        self,
        recipe: Recipe = "row",
        skip: str | Iterable[str] = (),
        include: str | Iterable[str] = (),
    ) -> None:
        scheme_of(recipe)
        self.recipe, self.skip, self.include = recipe, as_globs(skip), as_globs(include)
        require("MirgemmConfig", "transformers")
        from mirgemm._checkpoint.hf import quantizer  # noqa: F401 (which registers itself)

    def to_dict(self) -> dict[str, object]:
        """As transformers shows it in a model's config."""
        return {"quant_method": self.quant_method, **asdict(self)}

    def __reduce__(self) -> tuple[Any, ...]:
        # By way of __init__, so that the quantizer is registered in another process too.
        return type(self), (self.recipe, self.skip, self.include)


def mark_quantized(model: nn.Module) -> None:
    """Leaves on the outermost of transformers' models with FP8 layers what its loader would.

    `Trainer` goes by this, to refuse a model that has no adapters.
    """
    if not is_transformers(model):
        for child in model.children():
            mark_quantized(child)
    elif getattr(model, "hf_quantizer", None) is None and any(
        isinstance(module, Fp8Module) for module in model.modules()
    ):
        from mirgemm._checkpoint.hf.quantizer import Quantizer

        vars(model).update(
            is_quantized=True,
            quantization_method=MirgemmConfig.quant_method,
            hf_quantizer=Quantizer(MirgemmConfig()),  # whose recipe nothing reads from now on
        )
