"""Products whose backward pass runs in FP8 too.

``functions`` and ``swiglu_block`` have the autograd functions, ``operands`` quantizes what they
multiply, and ``products`` multiplies it. A product is a linear layer's, or that of experts if it is
given their ``routes``.
"""

from mirgemm._training.functions import frozen, output_of, trained
from mirgemm._training.operands import Operand, TrainingRecipe
from mirgemm._training.routes import Routes
from mirgemm._training.swiglu_block import suits_swiglu_block, swiglu_block

__all__ = [
    "Operand",
    "Routes",
    "TrainingRecipe",
    "frozen",
    "output_of",
    "suits_swiglu_block",
    "swiglu_block",
    "trained",
]
