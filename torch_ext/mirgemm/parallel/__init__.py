"""Tensor parallelism: styles for ``parallelize_module`` that know ``Fp8Linear``.

``import mirgemm`` leaves this package out, as ``torch.distributed`` is slow to load and optional.
"""

import torch.distributed

if not torch.distributed.is_available():
    raise ImportError("mirgemm.parallel needs a PyTorch that was built with torch.distributed")

from mirgemm.parallel._styles import Fp8ColwiseParallel, Fp8RowwiseParallel

__all__ = ["Fp8ColwiseParallel", "Fp8RowwiseParallel"]
