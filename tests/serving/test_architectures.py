"""vLLM renames, fuses, reorders or transposes the weights of these models as it loads them."""

import pytest
from engine import assert_matches, engine, errors_of, reference

import mirgemm
from support.architectures import build

MODELS = ("Bloom", "Falcon", "Gemma3", "Glm4Moe", "GPTNeoX", "Mixtral", "Olmoe", "OPT", "Phi3")
NAMES = ["GPT2LMHeadModel", *(f"{model}ForCausalLM" for model in (*MODELS, "Qwen2Moe", "Qwen3"))]


@pytest.mark.parametrize("name", [*NAMES, "GraniteMoeForCausalLM"])
def test_a_float_checkpoint(name, tmp_path):
    build(name).save_pretrained(tmp_path)
    with engine(tmp_path, "weight_only", skip_tokenizer_init=True) as llm:
        assert_matches(llm, reference(tmp_path, recipe="weight_only"), exactly=True)


@pytest.mark.parametrize("recipe", ["row", "block"])
@pytest.mark.parametrize("name", NAMES)
def test_an_fp8_checkpoint(name, recipe, tmp_path):
    build(name).save_pretrained(tmp_path)
    mirgemm.save_checkpoint(model := reference(tmp_path, recipe=recipe), tmp_path)
    with engine(tmp_path, skip_tokenizer_init=True) as llm:
        errors = errors_of(llm, model)
    assert errors.min() < 1e-4  # before any input is rounded the other way
    assert errors.median() < 0.05


def test_llama_4(tmp_path):
    """Its experts come all at once, and weigh their inputs."""
    build("Llama4ForCausalLM").save_pretrained(tmp_path)
    model = reference(tmp_path, recipe="weight_only")
    assert isinstance(model.model.layers[0].feed_forward.experts, mirgemm.Fp8Experts)
    with engine(tmp_path, "weight_only", skip_tokenizer_init=True) as llm:
        assert_matches(llm, model, exactly=True)


def test_llama_4_with_block_scales_is_refused(tmp_path):
    build("Llama4ForCausalLM").save_pretrained(tmp_path)
    mirgemm.save_checkpoint(reference(tmp_path, recipe="block"), tmp_path)
    with (
        pytest.raises(RuntimeError, match="block scales"),
        engine(tmp_path, skip_tokenizer_init=True),
    ):
        pass
