"""Tiny random models of many architectures. Most of their weights end in partial blocks."""

import torch
import transformers

from support.language_models import VOCABULARY, tokens

# Blocks of 32 divide the first sizes, and no block that a config could name divides the second.
EVEN, ODD = 192, 200


def _text(intermediate=EVEN, **more):
    sizes = {"hidden_size": 160, "intermediate_size": intermediate, "num_hidden_layers": 1}
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return sizes | ids | {"num_attention_heads": 5} | more


def _decoder(intermediate=EVEN, **more):
    return _text(intermediate, num_key_value_heads=5, head_dim=32) | more


def _mixture(count, intermediate=EVEN, **more):
    """Every expert is chosen, so that rounding cannot tip a token to another one."""
    return _decoder(intermediate, num_experts_per_tok=2, **{count: 2}) | more


def _two_stacks(**more):
    sizes = {"layers": 1, "attention_heads": 5, "ffn_dim": ODD}
    sides = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "decoder_start_token_id": 1}
    return sides | ids | {"d_model": 160} | more


def _vision(intermediate=EVEN, **more):
    sizes = {"hidden_size": 160, "intermediate_size": intermediate, "num_hidden_layers": 1}
    return sizes | {"num_attention_heads": 5, "image_size": 16, "patch_size": 8} | more


_SHARED = {"moe_intermediate_size": EVEN, "shared_expert_intermediate_size": EVEN}
_GROUPED = {"moe_intermediate_size": 160, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
_LATENT = {"q_lora_rank": 160, "kv_lora_rank": 128, "qk_rope_head_dim": 32, "v_head_dim": 32}
_T5 = {"vocab_size": VOCABULARY, "d_model": 160, "d_kv": 32, "d_ff": ODD, "num_layers": 1}
_T5 |= {"num_heads": 5, "decoder_start_token_id": 0}
_QWEN_VISION = {"depth": 1, "hidden_size": 160, "intermediate_size": EVEN, "num_heads": 5}
_QWEN_VISION |= {"out_hidden_size": 160}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}

# Each class, with the arguments of its config.
ARCHITECTURES = {
    "LlamaForCausalLM": _decoder(),
    "Qwen3ForCausalLM": _decoder(ODD, tie_word_embeddings=True),
    "Gemma3ForCausalLM": _decoder(),
    "Phi3ForCausalLM": _text(ODD),
    "PhiForCausalLM": _text(),
    "GPT2LMHeadModel": _text(n_inner=ODD),
    "GPTNeoXForCausalLM": _text(),
    "OPTForCausalLM": _text(ffn_dim=EVEN, word_embed_proj_dim=136),
    "BloomForCausalLM": _text(),
    "FalconForCausalLM": _text(),
    "MambaForCausalLM": _text(num_hidden_layers=2),
    "BertForMaskedLM": _text(ODD),
    "ModernBertForSequenceClassification": _text(cls_token_id=1, sep_token_id=2),
    "NomicBertModel": _text(head_dim=32),
    "MixtralForCausalLM": _mixture("num_local_experts"),
    "PhimoeForCausalLM": _mixture("num_local_experts", ODD),
    "OlmoeForCausalLM": _mixture("num_experts", ODD),
    "Qwen2MoeForCausalLM": _mixture("num_experts", **_SHARED),
    "Qwen3MoeForCausalLM": _mixture("num_experts", moe_intermediate_size=136),
    "DeepseekV3ForCausalLM": _mixture("n_routed_experts", **_GROUPED, **_LATENT),
    "Glm4MoeForCausalLM": _mixture("n_routed_experts", **_GROUPED),
    "GraniteMoeForCausalLM": _mixture("num_local_experts", ODD),
    "GptOssForCausalLM": _mixture("num_local_experts"),
    "Llama4ForCausalLM": _mixture("num_local_experts", intermediate_size_mlp=EVEN),
    "JambaForCausalLM": _mixture(
        "num_experts",
        attn_layer_offset=0,
        expert_layer_offset=0,
        use_mamba_kernels=False,
    ),
    "T5ForConditionalGeneration": _T5,
    "SwitchTransformersForConditionalGeneration": _T5
    | {"num_decoder_layers": 1, "num_experts": 1}
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "BartForConditionalGeneration": _two_stacks(),
    "MarianMTModel": _two_stacks(max_position_embeddings=32),
    "WhisperForConditionalGeneration": _two_stacks(num_mel_bins=8, max_source_positions=8),
    "ViTForImageClassification": _vision(ODD),
    "Dinov2Model": _vision(),
    "SwinForImageClassification": {"embed_dim": 136, "depths": [1], "num_heads": [2]}
    | {"image_size": 16, "patch_size": 4, "window_size": 2},
    "ConvNextModel": {"hidden_sizes": [136], "depths": [1], "num_stages": 1},
    "SiglipVisionModel": _vision(),
    "CLIPModel": {"text_config": _text(), "vision_config": _vision(ODD), "projection_dim": 136},
    "LlavaForConditionalGeneration": {
        "text_config": _decoder(model_type="llama"),
        "vision_config": _vision(model_type="clip_vision_model"),
    },
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": _decoder(**_MROPE),
        "vision_config": _QWEN_VISION,
    },
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": _mixture("num_experts", moe_intermediate_size=EVEN, **_MROPE),
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [], "patch_size": 2},
    },
}


def build(name):
    """Each row and each block has a scale that is its own."""
    cls = getattr(transformers, name)
    options = {k: v.copy() if isinstance(v, dict) else v for k, v in ARCHITECTURES[name].items()}
    model = cls(cls.config_class(**options)).eval()
    fixed = model._keys_to_ignore_on_save or ()
    for key, weight in model.named_parameters():
        if weight.dim() in (2, 3) and key not in fixed:
            rows, cols = (torch.linspace(0.3, 1.5, size) for size in weight.shape[-2:])
            weight.data *= rows[:, None] * cols
    return model


@torch.no_grad()
def result_of(model):
    """An encoder runs first and alone, as it does in `generate`."""
    ids, name = tokens(model.device), type(model).__name__
    signal = torch.linspace(0, 500, 768).sin().to(model.device, model.dtype)
    inputs = {
        "input_ids": ids,
        "pixel_values": signal.view(1, 3, 16, 16),
        "input_features": signal[:128].view(1, 8, 16),
    }
    if name == "CLIPModel":
        return model(ids, inputs["pixel_values"]).image_embeds.float().cpu()
    given = {model.main_input_name: inputs[model.main_input_name]}
    if model.config.is_encoder_decoder:
        given = {"encoder_outputs": model.get_encoder()(**given), "decoder_input_ids": ids}
    return model(**given)[0].float().cpu()
