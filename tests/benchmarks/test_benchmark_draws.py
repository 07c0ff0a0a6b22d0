"""The suites of other models' layers, and the one that runs beside a collective."""

import json
from collections import Counter

import pytest
import torch

from benchmarks import contention, draws, timing
from benchmarks.__main__ import main
from benchmarks.suites import SUITES


@pytest.mark.parametrize("suite", ["other", "sweep", "contended"])
# The copies of the first weight do not fill the rotation.
@pytest.mark.parametrize("shape", ["16x128", "256x384"])
def test_a_suite_runs_and_prints_its_bars(suite, shape, device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "_CPU_SAMPLE_SECONDS", 1e-9)
    tiny = ["--shape", shape, "--m", "33", "--rounds", "1", "--rotate-mb", "1"]
    assert main([suite, *tiny, "--device", device, "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    ours = [result["contender"] for result in results if not result["is_peer"]]
    assert ours == [product.name for product in SUITES[suite].products]
    assert capsys.readouterr().out.count("incomplete") == len(SUITES[suite].bars)


def test_a_models_layers_have_their_published_sizes():
    (model,) = (model for model in draws.MODELS if model.billions == 70)
    assert model.weights(1)["qkv"] == (10240, 8192)
    assert model.weights(8) == {
        "q": (1024, 8192),
        "kv": (128, 8192),
        "qkv": (1280, 8192),
        "o": (8192, 1024),
        "up": (3584, 8192),
        "down": (8192, 3584),
    }


def test_the_sweep_is_the_same_200_cases_in_every_run():
    layers = SUITES["sweep"].listed
    assert layers == draws.draw(200, seed=0) != draws.draw(200, seed=1)
    assert len({layer[:3] for layer in layers}) == len(SUITES["sweep"].cases()) == 200


def test_draws_cover_every_layer_and_each_octave_of_m_alike():
    layers = draws.draw(1000, seed=0)
    assert {layer[1:3] for layer in layers} <= {
        weight
        for model in draws.MODELS
        for shards in model.shard_counts()
        for weight in model.weights(shards).values()
    }
    assert len({layer.note.split()[-1] for layer in layers}) == 6 * 4
    octaves = Counter(layer.m.bit_length() for layer in layers)
    assert all(50 < octaves[bits] < 110 for bits in range(3, 14))
    assert max(layer.m for layer in layers) <= 8192


@pytest.fixture
def make_holder():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("a block's shared memory is chosen for Hopper")
    return contention.Holder


@pytest.mark.cuda
def test_sms_are_held_until_the_work_has_ended(make_holder):
    holder, x = make_holder(), torch.ones(8, device="cuda").neg_()
    assert x[0].item() == -1  # a first use of anything may wait for the whole device
    for count in 1, 2:
        with holder.holding():
            x.neg_()
            torch.cuda.current_stream().synchronize()
            assert holder._state[0].item() == count * contention.HELD_SMS
            assert not holder._stream.query()
        holder.check()


@pytest.mark.cuda
def test_a_hold_ends_by_itself_and_is_then_an_error(make_holder, monkeypatch):
    monkeypatch.setattr(contention, "_PATIENCE_MS", 20)
    holder = make_holder()
    with holder.holding():
        torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="had not ended after 20 ms"):
        holder.check()
