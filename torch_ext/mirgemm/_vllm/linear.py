"""Dense layers and output heads."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod

from mirgemm import WeightFormat, dequantize, fp8_mm
from mirgemm._vllm.loader import WeightLoader


class MirgemmLinearMethod(LinearMethodBase):
    def __init__(self, format: WeightFormat, prefix: str, *, is_dummy: bool) -> None:
        self._format, self._prefix, self._is_dummy = format, prefix, is_dummy

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        def place(parameter: nn.Parameter, tensor: Tensor, shard_id: tuple[Hashable, ...]) -> None:
            extra_weight_attrs["weight_loader"](parameter, tensor, *shard_id)

        shape = sum(output_partition_sizes), input_size_per_partition
        k_shards = input_size // input_size_per_partition
        self._loader = WeightLoader(
            self._format, self._prefix, shape, k_shards, place, is_dummy=self._is_dummy
        )
        self._loader.attach(layer, "weight", lambda name: name, _weight_loader)
        # vLLM asks this of a layer that it wants as floats, lest it take the weight for FP8.
        layer.quantizes_on_load = self._format.recipe is not None

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if not self._prefix.endswith("kv_b_proj"):
            layer.x_scale, layer.w_scale, self._keywords = self._loader.finish()
            return
        # DeepSeek's attention folds this weight into its queries and outputs. It would find its
        # values by multiplying an identity matrix, which a static input scale rounds or clips.
        layer.weight.data = self.dequantize_weight(layer)
        layer.quant_method = UnquantizedLinearMethod()
        layer.quant_method.process_weights_after_loading(layer)

    def dequantize_weight(self, layer: LinearBase) -> Tensor:
        """vLLM calls this in place of the above, for a layer that a model runs as floats."""
        _, scale, keywords = self._loader.finish()
        return dequantize(layer.weight, scale, keywords["w_block"], dtype=layer.params_dtype)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return fp8_mm(x, layer.weight, layer.x_scale, layer.w_scale, bias, **self._keywords)


def _weight_loader(take: Callable[[Hashable, Tensor], None]) -> Callable[..., None]:
    def load(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Hashable = None) -> None:
        take(() if loaded_shard_id is None else (loaded_shard_id,), loaded_weight)

    return load
