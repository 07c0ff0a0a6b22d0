"""Calls of scaled_mm that a type checker must refuse."""

import torch

import mirgemm

a, scale = mirgemm.quantize(torch.randn(4, 256), per_tensor=True)

mirgemm.scaled_mm(a, a.t())  # E: Missing positional arguments "scale_a", "scale_b" in call to "scaled_mm"  [call-arg]
mirgemm.scaled_mm(a, a.t(), 1.0, scale)  # E: Argument 3 to "scaled_mm" has incompatible type "float"; expected "Tensor"  [arg-type]
mirgemm.scaled_mm(a, a.t(), scale, None)  # E: Argument 4 to "scaled_mm" has incompatible type "None"; expected "Tensor"  [arg-type]
mirgemm.scaled_mm(a, a.t(), scale, scale, torch.bfloat16)  # E: Argument 5 to "scaled_mm" has incompatible type "dtype"; expected "Tensor | None"  [arg-type]
mirgemm.scaled_mm(a, a.t(), scale, scale, use_fast_accum="fast")  # E: Argument "use_fast_accum" to "scaled_mm" has incompatible type "str"; expected "bool"  [arg-type]
mirgemm.scaled_mm(a, a.t(), scale, scale, None, None, None, False, a)  # E: Too many positional arguments for "scaled_mm"  [call-arg]
