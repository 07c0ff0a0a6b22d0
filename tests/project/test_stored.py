"""What each release stored opens whole, and gives the results that it gave then.

The files are written by tests/data/write.py. A test that fails here is never fixed in them.
"""

import pickle
from collections import OrderedDict

import pytest
import torch
import transformers
from torch import nn

import mirgemm
from support.layers import STORED
from support.stored import DATA, EXPECTED, EXPERTS, HIDDEN, Routed, digests, mlp, output_of

RECORDS = {
    file.parent / name: record
    for file in sorted(DATA.glob(f"*/{EXPECTED}"))
    for name, record in torch.load(file).items()
}

# By the first word of a file's name.
FLOAT_MODELS = {
    "mlp": mlp,
    "routed": Routed,
    "schemes": lambda: nn.Sequential(OrderedDict((s, nn.Linear(HIDDEN, HIDDEN)) for s in STORED)),
}


def each_stored(pattern):
    paths = [path for path in RECORDS if path.match(pattern)]
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(DATA)))


def float_model(path):
    return FLOAT_MODELS[path.stem.partition("_")[0]]().eval()


def float_pretrained(path):
    config = transformers.AutoConfig.from_pretrained(path)
    del config.quantization_config
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_whole(model, path):
    record = RECORDS[path]
    assert digests(model.state_dict()) == record["state"]
    output = output_of(model, record["inputs"])
    errors = (output - record["output"]).norm(dim=1) / record["output"].norm(dim=1)
    # A last bit of one product, which may differ between processors, can change how the next
    # layer's input is rounded to FP8. That is rare, and reaches no other sample.
    assert errors.sort().values[-2] < 1e-5
    assert errors.max() < 0.05


def test_every_stored_file_has_a_record():
    assert set(DATA.glob("[0-9]*/*/*")) == set(RECORDS)


@each_stored("pretrained/*")
@pytest.mark.filterwarnings("error:mirgemm")
def test_from_pretrained_opens_a_checkpoint(path):
    assert_whole(mirgemm.from_pretrained(path), path)


@each_stored("pretrained/*")
def test_load_checkpoint_fills_a_model_of_transformers(path):
    mirgemm.load_checkpoint(model := float_pretrained(path), path)
    assert_whole(model, path)


@each_stored("checkpoints/*")
def test_load_checkpoint_fills_any_module(path):
    mirgemm.load_checkpoint(model := float_model(path), path)
    assert_whole(model, path)


@each_stored("*states/*")
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_a_model_that_was_converted_alike(path, assign):
    recipe = RECORDS[path]["recipe"]
    if path.stem.startswith("experts"):
        model = mirgemm.Fp8Experts(EXPERTS, HIDDEN, 24, recipe=recipe)
    else:
        twin = path.parents[1] / "pretrained" / path.stem
        model = float_pretrained(twin) if twin.exists() else float_model(path)
        mirgemm.quantize_model(model, recipe)
    model.load_state_dict(torch.load(path), assign=assign)
    assert_whole(model, path)


@each_stored("modules/*.pt")
@pytest.mark.parametrize("weights_only", [False, True])
def test_torch_load_opens_a_module(path, weights_only):
    allowed = [nn.Sequential, nn.LayerNorm, nn.GELU, nn.SiLU]
    with torch.serialization.safe_globals([mirgemm.Fp8Linear, mirgemm.Fp8Experts, *allowed]):
        assert_whole(torch.load(path, weights_only=weights_only), path)


@each_stored("modules/*.pickle")
def test_pickle_opens_a_module(path):
    assert_whole(pickle.loads(path.read_bytes()), path)


@each_stored("programs/*")
def test_an_exported_program_runs(path):
    assert_whole(torch.export.load(path).module(), path)
