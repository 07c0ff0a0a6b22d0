"""FP8 matrix multiplication for PyTorch.

Importing the package registers its operators under ``torch.ops.mirgemm``.
"""

from mirgemm import _autograd, _fakes, _flops, _vmap
from mirgemm._checkpoint import (
    MirgemmConfig,
    WeightFormat,
    from_pretrained,
    load_checkpoint,
    read_weight_formats,
    save_checkpoint,
)
from mirgemm._experts_op import fp8_experts
from mirgemm._explain import explain
from mirgemm._fused_ops import (
    fp8_fused_mm,
    fp8_fused_mm_quantize,
    fp8_multi_mm,
    gated_quantize,
    norm_quantize,
)
from mirgemm._ops import dequantize, fp8_grouped_mm, fp8_mm, quantize, tiled_mm
from mirgemm._plan import Plan
from mirgemm._scaled_mm import scaled_mm
from mirgemm._training_ops import (
    fp8_wgrad,
    merged_swiglu_grad_quantize_dual,
    quantize_dual,
    swiglu_grad_quantize_dual,
    swiglu_quantize_dual,
)
from mirgemm.nn import ConversionReport, Fp8Experts, Fp8Linear, enable_fp8_training, quantize_model

__all__ = [
    "ConversionReport",
    "Fp8Experts",
    "Fp8Linear",
    "MirgemmConfig",
    "Plan",
    "WeightFormat",
    "__version__",
    "dequantize",
    "enable_fp8_training",
    "explain",
    "fp8_experts",
    "fp8_fused_mm",
    "fp8_fused_mm_quantize",
    "fp8_grouped_mm",
    "fp8_mm",
    "fp8_multi_mm",
    "fp8_wgrad",
    "from_pretrained",
    "gated_quantize",
    "load_checkpoint",
    "merged_swiglu_grad_quantize_dual",
    "norm_quantize",
    "quantize",
    "quantize_dual",
    "quantize_model",
    "read_weight_formats",
    "save_checkpoint",
    "scaled_mm",
    "swiglu_grad_quantize_dual",
    "swiglu_quantize_dual",
    "tiled_mm",
]
__version__ = "0.1.0"

_fakes.register()
_autograd.register()
_vmap.register()
_flops.register()
