"""FP8 layers, and the conversion of whole models to them."""

from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._quantize_model import quantize_model
from mirgemm.nn._report import ConversionReport

__all__ = ["ConversionReport", "Fp8Experts", "Fp8Linear", "quantize_model"]
