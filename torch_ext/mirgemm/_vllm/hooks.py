"""Refuses a vLLM that would no longer call the plug-in as it expects.

An override of a method that has been renamed is simply never called, and the result may be wrong.
"""

import inspect
from importlib import import_module
from operator import attrgetter

_TESTED = "0.36"
# The first parameters of each method that the plug-in overrides or calls, by module.
_HOOKS = {
    "quantization.base_config": {
        "QuantizationConfig.apply_vllm_mapper": "self hf_to_vllm_mapper",
        "QuantizationConfig.get_cache_scale_mapper": "",
        "QuantizationConfig.get_quant_method": "self layer prefix",
        "QuantizationConfig.maybe_update_config": "self model_name hf_config revision",
        "QuantizeMethodBase.dequantize_weight": "self layer",
        "QuantizeMethodBase.process_weights_after_loading": "self layer",
    },
    "linear": {
        "LinearMethodBase.create_weights": "self layer input_size_per_partition "
        "output_partition_sizes input_size output_size params_dtype",
        "LinearMethodBase.apply": "self layer x bias",
    },
    "fused_moe": {
        "FusedMoEMethodBase.create_weights": "self layer num_experts hidden_size "
        "intermediate_size_per_partition params_dtype",
        "FusedMoEMethodBase.maybe_roundup_sizes": "self hidden_size "
        "intermediate_size_per_partition",
        "FusedMoEMethodBase.apply": "self layer x topk_weights topk_ids",
        "RoutedExperts.weight_loader": "self param loaded_weight weight_name shard_id expert_id "
        "return_success",
    },
}


def check_hooks() -> None:
    try:
        for module, hooks in _HOOKS.items():
            for name, parameters in hooks.items():
                hook = attrgetter(name)(import_module(f"vllm.model_executor.layers.{module}"))
                expected, found = parameters.split(), list(inspect.signature(hook).parameters)
                if found[: len(expected)] != expected:
                    raise TypeError(f"{name} takes {', '.join(found)}")
        import_module("mirgemm._vllm.compiler")
        import_module("mirgemm._vllm.methods")
    except (AttributeError, ImportError, TypeError) as error:
        raise RuntimeError(
            f"mirgemm: the hooks of vLLM {import_module('vllm').__version__} are not those of "
            f"{_TESTED}: {error}. Upgrade mirgemm, or install vLLM {_TESTED}"
        ) from error
