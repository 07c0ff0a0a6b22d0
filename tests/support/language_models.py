"""transformers' models with random weights. Their sizes are whole blocks."""

import torch
import transformers

VOCABULARY = 128
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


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
