"""A form of fp8_mm whose ``act_quant`` a compiler can share between products, and fuse.

``fp8_mm`` is one opaque node, so q, k and v would each quantize the same x, in a kernel of its
own. ``_fusing_fp8_mm`` has the same schema, results and gradients, but comes apart when
``torch.compile`` functionalizes it: into plain ATen operators that quantize x, once for each value
of x, and a product of two FP8 operands. That is below autograd, which never sees the parts.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mirgemm._fakes.fp8_mm import fake_fp8_mm
from mirgemm._fusing.split import split_product
from mirgemm._library import library, ops
from mirgemm._torch_private import MOVED, FunctionalTensorMode, schema_of

_NAME = "_fusing_fp8_mm"

library.define(str(schema_of(ops.fp8_mm.default)).replace("mirgemm::fp8_mm", _NAME))
library.impl(_NAME, ops.fp8_mm.default, "CompositeExplicitAutograd")
torch.library.register_fake(f"mirgemm::{_NAME}", fake_fp8_mm, lib=library)

fusing_fp8_mm: Callable[..., Tensor] = ops._fusing_fp8_mm.default

# It uses private parts of PyTorch. If one has moved, the operator stays whole, and still right.
if not MOVED:
    torch.library.register_torch_dispatch(
        f"mirgemm::{_NAME}", FunctionalTensorMode, split_product, lib=library
    )
