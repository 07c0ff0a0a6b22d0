"""The plug-in behind `vllm serve MODEL --quantization mirgemm`. It uses only public names of ours.

    config      the class that vLLM knows by the flag's name
    hooks       checks that vLLM still calls the plug-in as it expects
    methods     chooses each layer's method
    formats     which format each of vLLM's layers has, by the checkpoint or by a recipe
    loader      takes in one weight and its scales, as vLLM merges and shards them
    linear      the method for dense layers
    experts     the method for routed experts
    compiler    hands vLLM's compiler a pass
    fusing      that pass, which has norms and gates go straight to FP8
    gates       recognises a gated activation in a graph
    nodes       reads and writes a graph's calls

vLLM calls `register` in each of its processes, with the flag or without. So that does nothing else,
and only `config` and `hooks` are imported before the flag is seen.
"""

import warnings


def register() -> None:
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from mirgemm._vllm.config import NAME, Config
    except ImportError as error:  # which must not stop a server that has no use for mirgemm
        warnings.warn(f"mirgemm: this vLLM cannot load the plug-in: {error}", stacklevel=1)
    else:
        register_quantization_config(NAME)(Config)
