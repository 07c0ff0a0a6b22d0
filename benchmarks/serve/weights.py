"""FP8 checkpoints with seeded random weights, which every engine draws for itself.

The file has only the header, with a hole for the tens of gigabytes after it. vLLM's own dummy
weights would not do: they differ by method, so results could not be compared, nor tokens routed
alike.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.serve.cases import Checkpoint, Model

_BLOCK = 128
_CODE_SPREAD = 100.0  # so that the largest codes are near e4m3's 448, as in a real checkpoint
_DTYPE_NAMES = {torch.float8_e4m3fn: "F8_E4M3", torch.bfloat16: "BF16", torch.float32: "F32"}

_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_QUANTIZATION: dict[str, dict[str, Any]] = {
    "row": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": _FP8 | {"strategy": "channel", "dynamic": False},
                "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
    "block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
    },
}


class _Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    size: float  # of a typical value
    is_factor: bool = False  # positive, as scales and the weights of norms are


def write_skeleton(checkpoint: Checkpoint, folder: Path) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_config(checkpoint)))
    header, end = {}, 0
    for name, shape, dtype, *_ in _entries(checkpoint):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def draw(checkpoint: Checkpoint, device: str) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator(device).manual_seed(0)
    for name, shape, dtype, size, is_factor in _entries(checkpoint):
        values = torch.empty(shape, dtype=torch.bfloat16, device=device)
        if is_factor:
            values.uniform_(0.5 * size, 1.5 * size, generator=generator)
        else:
            values.normal_(std=size, generator=generator).clamp_(-448, 448)
        yield name, values.to(dtype)


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    model = checkpoint.model
    floats = [
        entry.name.removesuffix(".weight")
        for entry in _entries(checkpoint)
        if entry.name.endswith(("lm_head.weight", ".gate.weight"))
    ]
    ignored = "ignore" if checkpoint.scales == "row" else "modules_to_not_convert"
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "intermediate_size": model.intermediate,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_width,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "quantization_config": _QUANTIZATION[checkpoint.scales] | {ignored: floats},
    }
    mixture = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "moe_intermediate_size": model.intermediate,
        "num_experts": model.experts,
        "num_experts_per_tok": model.top_k,
        "norm_topk_prob": True,
    }
    return config | mixture if model.experts else config


def _entries(checkpoint: Checkpoint) -> Iterator[_Entry]:
    """Each product keeps its input's magnitude, so logits have a spread of about 1."""
    model = checkpoint.model
    table, gain = (model.vocabulary, model.hidden), model.hidden**-0.5
    norms = {"model.norm": model.hidden}
    yield _Entry("model.embed_tokens.weight", table, torch.bfloat16, 1.0)
    yield _Entry("lm_head.weight", table, torch.bfloat16, gain)
    for layer in (f"model.layers.{index}" for index in range(model.layers)):
        for name, (n, k) in _products(model).items():
            yield from _fp8_layer(f"{layer}.{name}", n, k, checkpoint.scales)
        norms |= {f"{layer}.{at}_layernorm": model.hidden for at in ("input", "post_attention")}
        if model.experts:
            norms |= {f"{layer}.self_attn.{part}_norm": model.head_width for part in "qk"}
            router = model.experts, model.hidden
            yield _Entry(f"{layer}.mlp.gate.weight", router, torch.bfloat16, gain)
    for name, width in norms.items():
        yield _Entry(f"{name}.weight", (width,), torch.bfloat16, 1.0, is_factor=True)


def _products(model: Model) -> dict[str, tuple[int, int]]:
    queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
    shapes = {
        "self_attn.q_proj": (queries, model.hidden),
        "self_attn.k_proj": (keys, model.hidden),
        "self_attn.v_proj": (keys, model.hidden),
        "self_attn.o_proj": (model.hidden, queries),
    }
    for mlp in [f"mlp.experts.{index}" for index in range(model.experts)] or ["mlp"]:
        shapes[f"{mlp}.gate_proj"] = shapes[f"{mlp}.up_proj"] = model.intermediate, model.hidden
        shapes[f"{mlp}.down_proj"] = model.hidden, model.intermediate
    return shapes


def _fp8_layer(layer: str, n: int, k: int, scales: str) -> Iterator[_Entry]:
    yield _Entry(f"{layer}.weight", (n, k), torch.float8_e4m3fn, _CODE_SPREAD)
    name, shape = "weight_scale", (n, 1)
    if scales == "block":
        name, shape = "weight_scale_inv", (n // _BLOCK, k // _BLOCK)
    yield _Entry(f"{layer}.{name}", shape, torch.float32, k**-0.5 / _CODE_SPREAD, is_factor=True)
