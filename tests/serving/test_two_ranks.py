"""Tensor and expert parallelism. Each rank's shard of these models cuts through blocks."""

import pytest
from engine import assert_matches, engine, reference
from tiny import MODELS, save_float, save_fp8

# Each rank scales its own part of an input, so only float inputs give the results of one rank.
EXACT = ("modelopt-block", "compressed-group")


@pytest.mark.parametrize("family", [*EXACT, "deepseek", "autofp8-static", "fbgemm", "torchao"])
@pytest.mark.parametrize("model", MODELS)
def test_tensor_parallelism(model, family, tmp_path):
    with engine(save_fp8(tmp_path, family, model), ranks=2) as llm:
        assert_matches(llm, reference(tmp_path), exactly=family in EXACT)


@pytest.mark.parametrize("model", ["mixture", pytest.param("deepseek", marks=pytest.mark.short)])
def test_expert_parallelism(model, tmp_path):
    save_fp8(tmp_path, "modelopt-block", model)
    with engine(tmp_path, ranks=2, enable_expert_parallel=True) as llm:
        assert_matches(llm, reference(tmp_path), exactly=True)


@pytest.mark.parametrize("spreads_experts", [False, True])
def test_a_float_checkpoint_gets_the_weights_of_one_rank(spreads_experts, tmp_path):
    save_float(tmp_path, "deepseek")
    options = {"recipe": "weight_only", "include": ["lm_head"]}
    with engine(tmp_path, options, ranks=2, enable_expert_parallel=spreads_experts) as llm:
        assert_matches(llm, reference(tmp_path, **options), exactly=True)


def test_pipeline_parallelism(tmp_path):
    with engine(save_fp8(tmp_path, "modelopt-block", "mixture"), pipeline_parallel_size=2) as llm:
        assert_matches(llm, reference(tmp_path), exactly=True)
