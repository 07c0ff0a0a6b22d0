"""Calls of the operators that a type checker must refuse."""

import torch

import mirgemm

x = torch.randn(4, 256)
w, scale = mirgemm.quantize(x)

# Options are literals.
mirgemm.fp8_mm(x, w, act_quant="row")  # E: Argument "act_quant" to "fp8_mm" has incompatible type "Literal['row']"; expected "Literal['none', 'token', 'group', 'tensor', 'static']"  [arg-type]
mirgemm.fp8_mm(x, w, accum="exact")  # E: Argument "accum" to "fp8_mm" has incompatible type "Literal['exact']"; expected "Literal['precise', 'fast', 'invariant']"  [arg-type]
mirgemm.tiled_mm(x, x, precision="high")  # E: Argument "precision" to "tiled_mm" has incompatible type "Literal['high']"; expected "Literal['fp32', 'tf32']"  [arg-type]

# A block is a pair of ints.
mirgemm.fp8_mm(x, w, x_block=128)  # E: Argument "x_block" to "fp8_mm" has incompatible type "int"; expected "tuple[int, int] | None"  [arg-type]
mirgemm.fp8_mm(x, w, w_block=(128.0, 128))  # E: Argument "w_block" to "fp8_mm" has incompatible type "tuple[float, int]"; expected "tuple[int, int] | None"  [arg-type]
mirgemm.quantize(x, (128,))  # E: Argument 2 to "quantize" has incompatible type "tuple[int]"; expected "tuple[int, int] | None"  [arg-type]
mirgemm.dequantize(w, scale, [128, 128])  # E: Argument 3 to "dequantize" has incompatible type "list[int]"; expected "tuple[int, int] | None"  [arg-type]

# Scales are tensors, and dtypes are not strings.
mirgemm.fp8_mm(x, w, w_scale=0.5)  # E: Argument "w_scale" to "fp8_mm" has incompatible type "float"; expected "Tensor | None"  [arg-type]
mirgemm.quantize(x, scale)  # E: Argument 2 to "quantize" has incompatible type "Tensor"; expected "tuple[int, int] | None"  [arg-type]
mirgemm.dequantize(w, dtype="float32")  # E: Argument "dtype" to "dequantize" has incompatible type "str"; expected "dtype | None"  [arg-type]

# Offsets are a tensor, and cannot be left out.
mirgemm.fp8_grouped_mm(x, w, [4])  # E: Argument 3 to "fp8_grouped_mm" has incompatible type "list[int]"; expected "Tensor"  [arg-type]
mirgemm.fp8_grouped_mm(x, w, w_scale=scale)  # E: Missing positional argument "offsets" in call to "fp8_grouped_mm"  [call-arg]

# Options go by keyword, and under their own operator's name.
mirgemm.dequantize(w, scale, None, torch.float32)  # E: Too many positional arguments for "dequantize"  [call-arg]
mirgemm.tiled_mm(x, x, "tf32")  # E: Too many positional arguments for "tiled_mm"  [call-arg]
mirgemm.quantize(x, accum="fast")  # E: Unexpected keyword argument "accum" for "quantize"  [call-arg]

# Results have types of their own.
mirgemm.fp8_mm(x, mirgemm.quantize(x))  # E: Argument 2 to "fp8_mm" has incompatible type "tuple[Tensor, Tensor]"; expected "Tensor"  [arg-type]
q, s, extra = mirgemm.quantize(x)  # E: Need more than 2 values to unpack (3 expected)  [misc]
text: str = mirgemm.fp8_mm(x, w)  # E: Incompatible types in assignment (expression has type "Tensor", variable has type "str")  [assignment]
