"""Uses of explain and Plan that a type checker must refuse."""

import torch

import mirgemm

w, scale = mirgemm.quantize(torch.randn(4, 256))
plan = mirgemm.explain(mirgemm.fp8_mm, w, w)

mirgemm.explain("fp8_mm", w, w)  # E: Argument 1 to "explain" has incompatible type "str"; expected "Callable[..., object]"  [arg-type]
mirgemm.explain(mirgemm.fp8_mm(w, w))  # E: Argument 1 to "explain" has incompatible type "Tensor"; expected "Callable[..., object]"  [arg-type]
mirgemm.explain(mirgemm.fp8_mm, w, w, target="cuda")  # E: Argument "target" to "explain" has incompatible type "Literal['cuda']"; expected "Literal['h100', 'a100', 'l40s', 'rtx4090', 'rtx5090', 'b200'] | None"  [arg-type]
plan.split_k = 2  # E: Property "split_k" defined in "Plan" is read-only  [misc]
plan.kernel.startswith("sm90")  # E: Item "None" of "str | None" has no attribute "startswith"  [union-attr]
