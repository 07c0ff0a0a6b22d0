"""Chooses the method of each layer that vLLM builds, or refuses the layer."""

import re
from typing import TYPE_CHECKING

from torch import nn
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import GateLinear, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from mirgemm._vllm.experts import MirgemmExpertsMethod, obstacles
from mirgemm._vllm.formats import LayerFormats
from mirgemm._vllm.linear import MirgemmLinearMethod

if TYPE_CHECKING:
    from mirgemm._vllm.config import Config

_SENSITIVE = re.compile(r"(^|[._])(gate|router|score|classifier|lm_head)(\.\w+)?$")


def method_for(
    layer: nn.Module, prefix: str, config: "Config", formats: LayerFormats
) -> QuantizeMethodBase | None:
    if isinstance(layer, Attention | MLAAttention):
        return BaseKVCacheMethod(config) if formats.is_fp8 else None
    if isinstance(layer, RoutedExperts):
        return _for_experts(layer, prefix, formats)
    if isinstance(layer, ParallelLMHead) and not config.ties_head:
        format = formats.of_linear(prefix, is_sensitive=True)
        return format and MirgemmLinearMethod(format, prefix, is_dummy=formats.is_dummy)
    if isinstance(layer, LinearBase):
        return _for_linear(layer, prefix, config, formats)
    return None


def _for_linear(
    layer: LinearBase, prefix: str, config: "Config", formats: LayerFormats
) -> QuantizeMethodBase:
    is_sensitive = isinstance(layer, GateLinear) or bool(_SENSITIVE.search(prefix))
    format = formats.of_linear(prefix, is_sensitive=is_sensitive)
    if format is None:
        return UnquantizedLinearMethod()
    if config.model_type.startswith("llama4") and format.scale_name and format.block:
        raise RuntimeError(
            "mirgemm: vLLM reorders the rows of Llama 4's attention, which block scales "
            "cannot follow"
        )
    return MirgemmLinearMethod(format, prefix, is_dummy=formats.is_dummy)


def _for_experts(
    layer: RoutedExperts, prefix: str, formats: LayerFormats
) -> MirgemmExpertsMethod | None:
    block = prefix.rpartition(".")[0]
    formats.check_asked([f"{block}.gate.weight", f"{block}.router.weight"])
    format = formats.of_experts(prefix)
    if format is None:
        return None
    if obstacle := next(obstacles(layer, format, formats.names_in(prefix)), None):
        remedy = f": add '*.{prefix.rpartition('.')[2]}' to skip" if format.recipe else ""
        raise RuntimeError(f"mirgemm: {prefix} cannot be served in FP8, as {obstacle}{remedy}")
    return MirgemmExpertsMethod(layer.moe_config, format, prefix, is_dummy=formats.is_dummy)
