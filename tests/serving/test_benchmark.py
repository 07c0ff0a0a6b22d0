"""The serve suite's engine runs the weights that it drew, with all of a case's requests at once."""

import random

import pytest
import torch
from engine import OPTIONS
from safetensors.torch import save_file
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

import mirgemm
from benchmarks.serve.cases import OURS, Case, Checkpoint, Model
from benchmarks.serve.engine import Engine
from benchmarks.serve.weights import draw, write_skeleton

MODEL = Model(2, hidden=128, intermediate=256, kv_heads=1, vocabulary=128, heads=2)
CASE = Case("batch 2", batch=2, prompt_tokens=6, new_tokens=12, bar=1.0)


def test_its_results_and_its_guard(tmp_path, request):
    request.addfinalizer(cleanup_dist_env_and_memory)
    request.addfinalizer(lambda: register_model_loader("safetensors")(DefaultModelLoader))
    checkpoint = Checkpoint("tiny", MODEL, "block")
    write_skeleton(checkpoint, folder := tmp_path / "model")
    engine = Engine(checkpoint, folder, OURS, (CASE,), OPTIONS | {"max_num_batched_tokens": 64})
    actual = torch.tensor(engine.log_probabilities(CASE)).view(2, 4, 16)
    assert engine.seconds(CASE) > 0
    with pytest.raises(RuntimeError, match="some requests waited"):
        engine.seconds(CASE._replace(batch=3))

    save_file(dict(draw(checkpoint, "cpu")), folder / "model.safetensors")
    model = mirgemm.from_pretrained(folder, dtype=torch.float32)
    prompts = [[*random.Random(index).choices(range(128), k=6), 0, 0, 0] for index in range(2)]
    expected = model(torch.tensor(prompts)).logits.log_softmax(-1)[:, -4:, :16]
    assert expected.std() > 0.5
    assert (actual - expected).abs().mean() < 0.05
