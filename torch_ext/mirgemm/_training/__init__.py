"""Products whose backward pass runs in FP8 too.

``functions`` has the autograd functions, ``operands`` quantizes what they multiply, and
``products`` multiplies it. Each serves a linear layer, or stacked experts if given their offsets.
"""

from mirgemm._training.functions import frozen, output_of, trained
from mirgemm._training.operands import Operand, TrainingRecipe

__all__ = ["Operand", "TrainingRecipe", "frozen", "output_of", "trained"]
