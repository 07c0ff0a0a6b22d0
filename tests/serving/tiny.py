"""Tiny models, and checkpoints of them in the published formats, written without mirgemm.

Blocks of 128 divide few of their sizes, so merging and sharding both cut through blocks.
"""

import json
import re
from collections import defaultdict

import torch
from safetensors.torch import load_file

from support import checkpoints, language_models, reference
from support.checkpoints import edited, write_json, write_weights
from support.data import E4M3, block_of, scales

_SIZES = {"hidden_size": 160, "intermediate_size": 416, "initializer_range": 0.06}
_HEADS = {"num_key_value_heads": 1, "head_dim": 96}  # so two ranks hold the same keys
_EXPERTS = {"moe_intermediate_size": 192}
# The only sizes of latents that vLLM takes on a CPU.
_LATENTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 160, "v_head_dim": 32}
_LATENTS |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # which transformers assumes

MODELS = {
    "dense": lambda **more: language_models.llama(**_SIZES | _HEADS | more),
    "mixture": lambda **more: language_models.qwen3_moe(**_SIZES | _EXPERTS | more),
    "deepseek": lambda **more: language_models.deepseek_v3(**_SIZES | _EXPERTS | _LATENTS | more),
}
# ComfyUI's are for diffusion models.
FAMILIES = {
    name: family for name, family in checkpoints.FAMILIES.items() if not name.startswith("comfy")
}


def save_float(folder, model="dense", **options):
    """Each row and each block of a weight has a magnitude of its own."""
    model = MODELS[model](**options)
    for name, weight in model.named_parameters():
        if "_proj" in name and weight.dim() > 1:
            rows, cols = (torch.linspace(0.3, 1.5, size) for size in weight.shape[-2:])
            weight.data *= rows[:, None] * cols
        elif name.endswith(".bias"):
            weight.data.normal_(std=0.3)
    language_models.save_with_tokenizer(model, folder)
    return folder


def save_fp8(folder, family, model="dense", chosen=lambda name: "_proj" in name, **options):
    """Scales are random, so one that is misplaced changes its weights severalfold."""
    if family == "torchao":
        return _as_torchao(save_fp8(folder, "compressed-channel", model, chosen, **options))
    family = FAMILIES[family]
    tensors = load_file(save_float(folder, model, **options) / "model.safetensors")
    for name, weight in list(tensors.items()):
        if not (name.endswith(".weight") and weight.dim() == 2 and chosen(name)):
            continue
        layer = name.removesuffix(".weight")
        scale = scales(weight.shape, family.form, "cpu", family.scale_dtype, around=1 / 256)
        ones = torch.ones(weight.shape).to(E4M3)
        factors = reference.dequantize(ones, scale, block_of(family.form), dtype=torch.float32)
        tensors[name] = (weight / factors).clamp(-448, 448).to(family.weight_dtype)
        if scale is not None:
            tensors[f"{layer}.{family.scale_name}"] = family.stored(scale)
        if family.input_name:
            # Layers that share an input have one scale, as they do after calibration.
            value = 0.021 if layer.endswith("down_proj") else 0.0132
            scale = torch.tensor(value, dtype=family.scale_dtype)
            tensors[f"{layer}.{family.input_name}"] = family.stored(scale)
    write_weights(folder, tensors)
    if family.config is not None:
        with edited(folder / "config.json") as config:
            config["quantization_config"] = family.config
    if family.side_file is not None:
        write_json(folder / "hf_quant_config.json", family.side_file)
    return folder


def stack_experts(folder):
    """Rewrites a checkpoint with all experts of a layer in two tensors, and their scales in two."""
    with edited(folder / "model.safetensors") as tensors:
        stacks = defaultdict(lambda: defaultdict(list))
        for name in sorted(tensors):  # so gate comes before up
            if found := re.fullmatch(r"(.*experts)\.(\d)\.(\w+)_proj\.weight(\w*)", name):
                experts, expert, part, suffix = found.groups()
                stack = f"{experts}.{'down' if part == 'down' else 'gate_up'}_proj{suffix}"
                stacks[stack][expert].append(tensors.pop(name))
        for name, experts in stacks.items():
            tensors[name] = torch.stack([torch.cat(parts) for parts in experts.values()])


def _as_torchao(folder):
    tensors, header = load_file(folder / "model.safetensors"), {"tensor_names": "[]"}
    inputs = {"_data": {"granularity": {"_type": "PerRow"}}}
    for name in [name for name, tensor in tensors.items() if tensor.dtype == E4M3]:
        layer = name.removesuffix(".weight")
        data = {"block_size": [1, tensors[name].shape[1]], "act_quant_kwargs": inputs}
        header[name] = json.dumps({"_type": "Float8Tensor", "_data": data})
        tensors[f"{layer}._weight_qdata"] = tensors.pop(name).clone()
        tensors[f"{layer}._weight_scale"] = tensors.pop(f"{name}_scale").clone()
    write_weights(folder, {name: t.clone() for name, t in tensors.items()}, metadata=header)
    with edited(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "torchao"}
    return folder
