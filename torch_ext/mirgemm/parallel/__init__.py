"""Tensor and expert parallelism: styles for ``parallelize_module`` that know FP8 layers.

``import mirgemm`` leaves this package out, as ``torch.distributed`` is slow to load and optional.
"""

import torch.distributed

if not torch.distributed.is_available():
    raise ImportError("mirgemm.parallel needs a PyTorch that was built with torch.distributed")

from mirgemm.parallel._experts import Fp8ExpertParallel
from mirgemm.parallel._styles import Fp8ColwiseParallel, Fp8RowwiseParallel

__all__ = ["Fp8ColwiseParallel", "Fp8ExpertParallel", "Fp8RowwiseParallel"]
