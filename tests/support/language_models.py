"""transformers' models with random weights. Their sizes are whole blocks."""

import json

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 128
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
_OWN_CODE = """
import torch
import transformers

class Config(transformers.PreTrainedConfig):
    model_type = "own"

class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(128, 128, bias=False)
        self.post_init()

    def _init_weights(self, module):
        if module is self.layer:
            module.weight.data.normal_()
"""


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES | options)).eval()


def tied_llama():
    return llama(tie_word_embeddings=True)


def gpt2():
    sizes = {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def llava():
    """Its checkpoints have other names than its modules."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_SIZES),
        vision_config=transformers.CLIPVisionConfig(**vision, num_hidden_layers=1, image_size=32),
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def mixture():
    """Its checkpoints have a tensor for each expert, and its modules have them stacked."""
    config = transformers.MixtralConfig(**_SIZES, num_local_experts=2)
    return transformers.MixtralForCausalLM(config).eval()


def qwen3_moe(**options):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = transformers.Qwen3MoeConfig(**_SIZES | sizes | options)
    return transformers.Qwen3MoeForCausalLM(config).eval()


def deepseek_v3(**options):
    """One dense layer, and one with routed and shared experts."""
    sizes = {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 128,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
    }
    config = transformers.DeepseekV3Config(**_SIZES | sizes | options)
    return transformers.DeepseekV3ForCausalLM(config).eval()


def granite_moe(**options):
    """Its checkpoints have the experts stacked, under other names than its modules."""
    sizes = {"num_local_experts": 3, "intermediate_size": 128}
    config = transformers.GraniteMoeConfig(**_SIZES | sizes | options)
    return transformers.GraniteMoeForCausalLM(config).eval()


def gpt_oss():
    """Its experts have biases, and weights that are transposed, interleaved and square."""
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 128}
    return transformers.GptOssForCausalLM(transformers.GptOssConfig(**_SIZES | sizes)).eval()


def model_with_its_own_code(folder):
    """Writes one, and returns the class that loads it. Like many, it sets weights by `data`."""
    (folder / "own.py").write_text(_OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    save_file({"layer.weight": torch.randn(128, 128)}, folder / "model.safetensors")
    return transformers.AutoModel


def save_with_tokenizer(model, folder, **options):
    """The tokenizer has a token for each ASCII character."""
    from tokenizers import Tokenizer, decoders, models

    characters = Tokenizer(models.BPE({chr(code): code for code in range(VOCABULARY)}, []))
    characters.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(folder)
    model.save_pretrained(folder, **options)


def tokens(device="cpu"):
    return torch.arange(3, VOCABULARY, 7, device=device)[None]


@torch.no_grad()
def logits(model):
    return model(tokens(model.device)).logits.float().cpu()


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
