"""vLLM's adapters, over FP8 layers."""

import peft
import pytest
from engine import engine, errors_of, reference
from tiny import save_fp8
from vllm.lora.request import LoRARequest

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.mark.parametrize(
    ("model", "targets", "ranks"),
    [
        ("dense", [*ATTENTION, "gate_proj", "up_proj", "down_proj"], 1),
        ("dense", [*ATTENTION, "down_proj"], 2),
        ("mixture", ATTENTION, 1),
    ],
)
def test_an_adapter_applies_only_to_its_requests(model, targets, ranks, tmp_path):
    base = save_fp8(tmp_path / "base", "modelopt-block", model)
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(reference(base), config)
    adapted.save_pretrained(tmp_path / "adapter")
    request = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    options = {"lora_target_modules": targets, "dtype": "float16"}  # adapters cannot be float32
    with engine(base, ranks=ranks, enable_lora=True, **options) as llm:
        assert errors_of(llm, adapted, lora_request=request).median() < 0.01
        assert errors_of(llm, adapted).median() > 0.2
        assert errors_of(llm, reference(base)).median() < 0.01
