"""Routed experts. vLLM routes the tokens, runs any shared experts, and sums over the ranks."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from mirgemm import WeightFormat, fp8_experts
from mirgemm._vllm.loader import WeightLoader

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")  # vLLM's names for these are ours
_PLAIN_CLASSES = ("RoutedExperts", "TransformersRoutedExperts")
_STACKS = ("gate_up_proj", "down_proj")


def obstacles(layer: RoutedExperts, format: WeightFormat, stored: list[str]) -> Iterator[str]:
    """What the method below would get wrong. `stored` has the names of the layer's weights."""
    moe, lora = layer.moe_config, get_current_vllm_config().lora_config
    if type(layer).__name__ not in _PLAIN_CLASSES:
        yield f"it is a {type(layer).__name__}"
    if moe.has_bias:
        yield "it has biases"
    if moe.activation.value not in _ACTIVATIONS:
        yield f"its activation is {moe.activation.value}"
    if (moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta) != (None, None, None):
        yield "its activation is clamped or shifted"
    if moe.pcp_size > 1:
        yield "prefill context parallelism is on"
    if lora and (lora.target_modules is None or "experts" in lora.target_modules):
        yield "it takes no adapters, and --lora-target-modules does not leave it out"
    is_fused = any("gate_up_proj" in name or ".w13" in name for name in stored)
    if is_fused and format.block and moe.intermediate_size % format.block[0]:
        yield "vLLM would halve a stored block that lies in both gate and up"


class MirgemmExpertsMethod(FusedMoEMethodBase):
    """`w13` is vLLM's name for each expert's gate and up, one above the other; `w2` is down."""

    def __init__(
        self, moe: FusedMoEConfig, format: WeightFormat, prefix: str, *, is_dummy: bool
    ) -> None:
        super().__init__(moe)
        self._format, self._prefix, self._is_dummy = format, prefix, is_dummy

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels need one."""

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        def place(parameter: nn.Parameter, tensor: Tensor, key: tuple[str, int]) -> None:
            layer.weight_loader(parameter, tensor, "weight", *key)

        def loader_for(stack: str, shape: tuple[int, int, int], k_shards: int) -> WeightLoader:
            loader = WeightLoader(
                self._format, self._prefix, shape, k_shards, place, is_dummy=self._is_dummy
            )
            rename = partial(_parameter_name, stack)
            loader.attach(layer, f"{stack}_weight", rename, partial(_weight_loader, layer))
            return loader

        e, h, i = num_experts, hidden_size, intermediate_size_per_partition
        self._w13_loader = loader_for("w13", (e, 2 * i, h), 1)
        self._w2_loader = loader_for("w2", (e, h, i), self.moe.tp_size)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        layer.w13_x_scale, layer.w13_w_scale, w13 = self._w13_loader.finish()
        layer.w2_x_scale, layer.w2_w_scale, w2 = self._w2_loader.finish()
        # The two differ only in their blocks. If w2 names x's groups, those are w13's too.
        self._keywords: dict[str, Any] = {
            **{name: value for name, value in w2.items() if name != "w_block"},
            "gate_up_block": w13["w_block"],
            "down_block": w2["w_block"],
            "activation": self.moe.activation.value,
        }

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **unused: Any
    ) -> Tensor:
        return fp8_experts(
            x,
            topk_ids,
            topk_weights,
            layer.w13_weight,
            layer.w2_weight,
            layer.w13_w_scale,
            layer.w2_w_scale,
            gate_up_input_scale=layer.w13_x_scale,
            down_input_scale=layer.w2_x_scale,
            expert_map=layer.expert_map,
            weights_on_input=layer.apply_router_weight_on_input,
            **self._keywords,
        )


def _parameter_name(stack: str, stored: str) -> str:
    """A stored stack stands for the weight in its tensors' names, as in `down_proj_scale_inv`."""
    for name in _STACKS:
        stored = stored.replace(name, "weight")
    return f"{stack}_{stored}"


def _weight_loader(
    layer: RoutedExperts, take: Callable[[Hashable, Tensor], None]
) -> Callable[..., bool]:
    def is_local(expert: int) -> bool:
        return bool(layer.expert_map_manager.map_global_to_local(expert) >= 0)

    def load(
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if not is_local(expert_id):
            return False
        if loaded_weight.dim() == 3:  # some models pass all of this rank's experts at once
            experts = filter(is_local, range(layer.global_num_experts))
            for expert, matrix in zip(experts, loaded_weight, strict=True):
                take((shard_id, expert), matrix)
        else:
            take((shard_id, expert_id), loaded_weight)
        return True

    vars(load)["supports_moe_loading"] = True  # or some models would leave out the ids
    return load
