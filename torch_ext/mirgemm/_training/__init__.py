"""Products whose backward pass runs in FP8 too.

``functions`` has the autograd functions, ``operands`` quantizes what they multiply, and
``products`` multiplies it. Each serves a linear layer, or experts if given their ``routes``.
"""

from mirgemm._training.functions import frozen, output_of, trained
from mirgemm._training.operands import Operand, TrainingRecipe
from mirgemm._training.routes import Routes

__all__ = ["Operand", "Routes", "TrainingRecipe", "frozen", "output_of", "trained"]
