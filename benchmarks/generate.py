"""transformers' ``generate()``, not compiled, on a few layers of a model with random weights.

A case's N×K is Llama's up projection, or one of Qwen3-MoE's experts', and its M is the size of the
batch. The host sets the pace.
"""

from typing import Any

import torch
from torch import nn

from benchmarks.contender import Contender, Work
from benchmarks.experts import QWEN3_30B
from benchmarks.models import CONVERSIONS, Convert, Models, llama_config
from benchmarks.operands import BF16, Operands, relative_error

_LLAMA_LAYERS = 8
_QWEN3_MOE_LAYERS = 4
_PROMPT_TOKENS = 16
_NEW_TOKENS = 16

# Of the last step's logits, against what the bf16 model makes of the same tokens.
_BF16_BOUND = 0.15
_FP8_BOUND = 0.6  # about 0.35 is usual, and unrelated logits give 1.4


def _llama(intermediate: int, hidden: int) -> nn.Module:
    config = llama_config(
        intermediate,
        hidden,
        num_hidden_layers=_LLAMA_LAYERS,
        vocab_size=128256 * hidden // 4096,
        eos_token_id=None,  # so that every call makes as many tokens
    )
    return _model_of(config)


def _qwen3_moe(intermediate: int, hidden: int) -> nn.Module:
    """The other sizes follow as in Qwen3-30B-A3B."""
    from transformers import Qwen3MoeConfig

    kv_heads = max(hidden // 512, 1)
    config = Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=intermediate,
        num_experts=QWEN3_30B.experts,
        num_experts_per_tok=QWEN3_30B.top_k,
        norm_topk_prob=True,
        num_attention_heads=8 * kv_heads,
        num_key_value_heads=kv_heads,
        num_hidden_layers=_QWEN3_MOE_LAYERS,
        vocab_size=151936 * hidden // 2048,
        eos_token_id=None,
    )
    config.head_dim = 128
    return _model_of(config)


def _model_of(config: Any) -> nn.Module:
    from transformers import AutoModelForCausalLM

    model: nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model


_llamas, _mixtures = Models(_llama), Models(_qwen3_moe)


def _contender(models: Models, name: str, convert: Convert | None = None) -> Contender:
    def prepare(operands: Operands) -> Work:
        model: Any = models.get(operands.weights, convert)
        shape = len(operands.x(BF16).values), _PROMPT_TOKENS
        prompt = torch.randint(model.config.vocab_size, shape, device=operands.device)
        mask = torch.ones_like(prompt)

        def call() -> tuple[torch.Tensor, torch.Tensor]:
            result = model.generate(
                prompt,
                attention_mask=mask,
                max_new_tokens=_NEW_TOKENS,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
            return result.sequences.cpu(), result.logits[-1]  # the copy waits for the device

        @torch.no_grad()
        def error_of(result: tuple[torch.Tensor, torch.Tensor]) -> float:
            tokens, logits = result
            expected = models.get(operands.weights)(tokens[:, :-1].to(operands.device)).logits
            return relative_error(logits, expected[:, -1].double())

        return Work([call], error_of, _FP8_BOUND if convert else _BF16_BOUND)

    return Contender(name, prepare, is_peer=convert is None)


FLOAT = _contender(_llamas, "bf16")
RECIPES = tuple(_contender(_llamas, *each) for each in CONVERSIONS.items())
MOE_FLOAT = _contender(_mixtures, "bf16")
MOE_RECIPES = tuple(_contender(_mixtures, *each) for each in CONVERSIONS.items())
