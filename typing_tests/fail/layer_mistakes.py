"""Uses of layers and models that a type checker must refuse."""

import torch

import mirgemm

layer = mirgemm.Fp8Linear(256, 8)
report = mirgemm.quantize_model(layer)

mirgemm.Fp8Linear(256, 8, recipe="token")  # E: Argument "recipe" to "Fp8Linear" has incompatible type "Literal['token']"; expected "Literal['row', 'block', 'tensor', 'weight_only']"  [arg-type]
mirgemm.Fp8Linear.from_linear(torch.ones(8, 256))  # E: Argument 1 to "from_linear" of "Fp8Linear" has incompatible type "Tensor"; expected Module  [arg-type]
layer([1.0])  # E: Argument 1 to "__call__" of "Fp8Linear" has incompatible type "list[float]"; expected "Tensor"  [arg-type]
layer.weight_scale.max()  # E: Item "None" of "Tensor | None" has no attribute "max"  [union-attr]
mirgemm.quantize_model(layer, skip=[layer])  # E: List item 0 has incompatible type "Fp8Linear"; expected "str"  [list-item]
mirgemm.quantize_model(layer, include=True)  # E: Argument "include" to "quantize_model" has incompatible type "bool"; expected "str | Iterable[str]"  [arg-type]
mirgemm.enable_fp8_training(layer, "weight_only")  # E: Argument 2 to "enable_fp8_training" has incompatible type "Literal['weight_only']"; expected "Literal['row', 'block', 'tensor']"  [arg-type]
report.left["0"] = "no"  # E: Unsupported target for indexed assignment ("Mapping[str, str]")  [index]

experts = mirgemm.Fp8Experts(4, 256, 64)

mirgemm.Fp8Experts(4, 256, 64, activation="silu")  # E: Argument "activation" to "Fp8Experts" has incompatible type "str"; expected "Callable[[Tensor], Tensor] | None"  [arg-type]
experts(torch.ones(1, 256), 0, torch.ones(1, 2))  # E: Argument 2 to "__call__" of "Fp8Experts" has incompatible type "int"; expected "Tensor | None"  [arg-type]
