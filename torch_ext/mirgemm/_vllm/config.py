"""The `QuantizationConfig` that vLLM makes when it is given the flag."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from mirgemm._vllm.hooks import check_hooks

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.models.utils import WeightsMapper

    from mirgemm._vllm.formats import LayerFormats

NAME = "mirgemm"


class Config(QuantizationConfig):
    """It is made in the front end and pickled, so the checkpoint is first read in a worker."""

    def __init__(self, stored: dict[str, Any] | None = None) -> None:
        """`stored` is the checkpoint's `quantization_config`."""
        check_hooks()
        super().__init__()
        self.is_prequantized = stored is not None
        self.kv_cache_scheme = _kv_cache_scheme(stored or {})  # vLLM's attention reads this
        self._mappers: list[WeightsMapper] = []
        self._formats: LayerFormats | None = None

    def get_name(self) -> str:
        # Where a model's code is transformers', as Llama's is, vLLM copies the compiler's options
        # before it builds a layer. This is the only call that it makes earlier.
        self._install_pass()
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, *args: Any, **kwargs: Any
    ) -> str | None:
        """vLLM asks this for every quantized model, so it takes whatever else vLLM may pass."""
        return NAME if user_quant == NAME else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        # Offline, vLLM puts a model's folder in the place of its name, and keeps the revision.
        self.model_name, self.revision = model_name, None if Path(model_name).exists() else revision
        text_config = hf_config.get_text_config()
        self.model_type: str = text_config.model_type
        self.ties_head: bool = getattr(text_config, "tie_word_embeddings", False)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        self._mappers.append(hf_to_vllm_mapper)
        if self._formats is not None:  # a part of the model brings names of its own
            self._formats.rename(hf_to_vllm_mapper)

    @staticmethod
    def get_cache_scale_mapper() -> "WeightsMapper":
        from vllm.model_executor.models.utils import WeightsMapper

        # AutoFP8 stores the scales of queries, keys and values as those of their layers' outputs.
        outputs = {re.compile(r"\.([qkv])_proj\.output_scale$"): r".attn.\1_scale"}
        return (
            WeightsMapper(orig_to_new_regex=outputs) | QuantizationConfig.get_cache_scale_mapper()
        )

    def get_quant_method(self, layer: nn.Module, prefix: str) -> "QuantizeMethodBase | None":
        from mirgemm._vllm.formats import LayerFormats
        from mirgemm._vllm.methods import method_for

        if self._formats is None:
            self._install_pass()
            self._formats = LayerFormats(self)
            for mapper in self._mappers:
                self._formats.rename(mapper)
        return method_for(layer, prefix, self, self._formats)

    @staticmethod
    def _install_pass() -> None:
        from mirgemm._vllm.compiler import install_pass

        if (engine := get_current_vllm_config_or_none()) is not None:
            install_pass(engine)


def _kv_cache_scheme(stored: dict[str, Any]) -> dict[str, Any] | None:
    """vLLM itself reads what ModelOpt says of the cache."""
    scheme: dict[str, Any] | None = stored.get("kv_cache_scheme")
    if scheme is None or stored.get("quant_method") != "compressed-tensors":
        return None
    needed = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True}
    if scheme.get("dynamic") or any(scheme.get(key, it) != it for key, it in needed.items()):
        raise RuntimeError(
            f"mirgemm: kv_cache_scheme must be FP8 with a static scale per tensor, got {scheme}"
        )
    return scheme
