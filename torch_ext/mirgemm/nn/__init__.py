"""FP8 layers, the conversion of whole models to them, and training in FP8."""

from mirgemm.nn._enable_fp8_training import enable_fp8_training
from mirgemm.nn._experts import Fp8Experts
from mirgemm.nn._linear import Fp8Linear
from mirgemm.nn._quantize_model import quantize_model
from mirgemm.nn._report import ConversionReport

__all__ = ["ConversionReport", "Fp8Experts", "Fp8Linear", "enable_fp8_training", "quantize_model"]
