"""transformers' ``generate()``, not compiled, on eight layers of Llama with random weights.

A case's N×K is the MLP's up projection, and its M the size of the batch. The host sets the pace.
"""

from typing import Any

import torch
from torch import nn

from benchmarks.contender import Contender, Work
from benchmarks.models import CONVERSIONS, Convert, Models, llama_config
from benchmarks.operands import BF16, Operands, relative_error

_LAYERS = 8
_PROMPT_TOKENS = 16
_NEW_TOKENS = 16

# Of the last step's logits, against what the bf16 model makes of the same tokens.
_BF16_BOUND = 0.15
_FP8_BOUND = 0.6  # about 0.35 is usual, and unrelated logits give 1.4


def _llama(intermediate: int, hidden: int) -> nn.Module:
    from transformers import AutoModelForCausalLM

    config = llama_config(
        intermediate,
        hidden,
        num_hidden_layers=_LAYERS,
        vocab_size=128256 * hidden // 4096,
        eos_token_id=None,  # so that every call makes as many tokens
    )
    model: nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model


_llamas = Models(_llama)


def _contender(name: str, convert: Convert | None = None) -> Contender:
    def prepare(operands: Operands) -> Work:
        model: Any = _llamas.get(operands.weights, convert)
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
            expected = _llamas.get(operands.weights)(tokens[:, :-1].to(operands.device)).logits
            return relative_error(logits, expected[:, -1].double())

        return Work([call], error_of, _FP8_BOUND if convert else _BF16_BOUND)

    return Contender(name, prepare, is_peer=convert is None)


FLOAT = _contender("bf16")
RECIPES = tuple(_contender(*each) for each in CONVERSIONS.items())
