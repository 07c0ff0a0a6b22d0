"""What is changed in a file for other programs' sake, mirgemm recovers bit for bit."""

import base64
import copy
import json

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import mirgemm
from mirgemm._checkpoint import packing
from mirgemm._checkpoint.files import Stored
from mirgemm.nn._experts import Storage
from mirgemm.nn._float_experts import sizes_of
from support.architectures import build
from support.checkpoints import (
    assert_same_state,
    dequantized,
    loaded,
    loaded_by_transformers,
    quantized,
    refused,
)
from support.data import BF16, E4M3, F16, F32
from support.language_models import granite_moe, llama
from support.layers import STORED, make_layer

pytest.importorskip("accelerate")
pytest.importorskip("compressed_tensors")


@pytest.mark.parametrize("recipe", ["row", "block", "tensor"])
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_every_code_comes_back_under_any_scale(dtype, recipe, device, tmp_path):
    model = quantized(recipe, granite_moe(intermediate_size=200).to(device, dtype))
    state = model.model.layers[0].block_sparse_moe.experts.state_dict()
    codes = state["down_proj"].view(torch.uint8)
    codes.copy_(torch.arange(codes.numel()).view_as(codes))
    for scale, value in zip(state["down_proj_scale"], [0, 1e-7, 1e3], strict=True):
        scale.fill_(value)
    mirgemm.save_checkpoint(model, tmp_path)
    assert_same_state(mirgemm.from_pretrained(tmp_path, device=device), model)


@pytest.mark.parametrize("form", STORED)
def test_schemes_of_other_programs_are_saved_so_that_transformers_reads_them(form, tmp_path):
    floats = build("GraniteMoeForCausalLM")
    model = copy.deepcopy(floats)
    attention, mixture = model.model.layers[0].self_attn, model.model.layers[0].block_sparse_moe
    attention.q_proj = layer = make_layer(form, 160, 160)
    layer.bias = None
    state, old = layer.state_dict(), mixture.experts
    scale_dtype = state["weight_scale"].dtype if "weight_scale" in state else F32
    storage = Storage(layer._scheme, layer._form(), state["weight"].dtype, scale_dtype)
    mixture.experts = mirgemm.Fp8Experts._empty(sizes_of(old), old.act_fn, storage, "cpu")
    mixture.experts.requantize_(old.gate_up_proj, old.down_proj)
    for name, tensor in mixture.experts.state_dict().items():
        if name.endswith("input_scale"):
            tensor.fill_(0.01)
    mirgemm.save_checkpoint(model, tmp_path)
    assert_same_state(mirgemm.from_pretrained(tmp_path), model)
    loaded_by_transformers(dequantized(model, floats), tmp_path)


@pytest.mark.parametrize("recipe", ["row", "block"])
@pytest.mark.parametrize("name", ["inject_weight", "scale"])
def test_a_layer_may_be_named_like_a_tensor(name, recipe, tmp_path):
    class Mine(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].add_module(name, torch.nn.Linear(128, 128))

    model = quantized(recipe, copy.deepcopy(floats := Mine(llama().config)))
    mirgemm.save_checkpoint(model, tmp_path)
    loaded_by_transformers(dequantized(model, floats), tmp_path)


def test_a_stack_is_read_once(tmp_path, monkeypatch):
    mirgemm.save_checkpoint(quantized("row", granite_moe()), tmp_path)
    read, stacks = Stored.read, []

    def watched(stored):
        stacks.extend([stored.name] if len(stored.shape) == 3 else [])
        return read(stored)

    monkeypatch.setattr(Stored, "read", watched)
    mirgemm.from_pretrained(tmp_path)
    assert len(stacks) == len(set(stacks)) == 4


def test_a_full_header_ends_a_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_NOTES_BYTES", 4000)
    mirgemm.save_checkpoint(model := quantized("row", granite_moe()), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 4
    assert_same_state(mirgemm.from_pretrained(tmp_path), model)


def test_a_file_for_mirgemm_alone_holds_only_fp8(tmp_path):
    mirgemm.save_checkpoint(model := quantized("row", granite_moe()), tmp_path / "a.safetensors")
    tensors = load_file(tmp_path / "a.safetensors")
    assert tensors["model.layers.0.block_sparse_moe.experts.2.up_proj.weight"].dtype == E4M3
    assert_same_state(loaded(tmp_path / "a.safetensors", granite_moe()), model)


def test_version_2_is_read_as_it_always_was(tmp_path):
    """These values must never change."""
    block = {"scale": "block", "act_quant": "none", "w_block": [2, 2], "stored_block": [1, 1]}
    row = {"scale": "row", "act_quant": "none"}
    codes = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]).to(E4M3)
    exact = torch.tensor([[0.1], [0.0]])
    notes = {
        "1.weight_scale": exact,
        "2.weight_scale": exact.clone(),
        "2.weight:indices": torch.tensor([3, 4, 5]),
        "2.weight:codes": codes[1].clone(),
    }
    place = {"in": "floats", "start": 2, "rows": 2, "scale": "2.weight_scale", "block": None}
    metadata = {
        "mirgemm": json.dumps({"version": 2, "layers": {"0": block, "1": row, "2": row}}),
        "mirgemm_as_floats": json.dumps({"2.weight": place}),
        "mirgemm_scales": base64.b64encode(save(notes)).decode(),
    }
    tensors = {
        "0.weight": codes,
        "0.weight_scale_inv": torch.tensor([[2.0, 2.0, 7.0], [2.0, 2.0, 7.0]]),
        "1.weight": codes.clone(),
        "1.weight_scale": exact.to(BF16),
        "floats": torch.stack([torch.ones(2, 3), codes.float() * exact]).to(BF16),
    }
    save_file(tensors, tmp_path / "a.safetensors", metadata)
    layers = (torch.nn.Linear(3, 2, bias=False) for _ in range(3))
    expected = {}
    for layer, scale in enumerate([torch.tensor([[2.0, 7.0]]), exact, exact]):
        expected |= {f"{layer}.weight": codes, f"{layer}.weight_scale": scale}
    assert_same_state(loaded(tmp_path, torch.nn.Sequential(*layers)), expected)


def moved(**change):
    def edit(metadata):
        places = json.loads(metadata["mirgemm_as_floats"])
        places["lm_head.weight"] |= change
        metadata["mirgemm_as_floats"] = json.dumps(places)

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (moved(start=1), "a float tensor of this file that has such rows"),
        (moved(**{"in": "absent"}), "a float tensor of this file that has such rows"),
        (moved(scale="absent"), "mirgemm_scales in its header is damaged"),
        (lambda metadata: metadata.pop("mirgemm_scales"), "mirgemm_scales .* is damaged"),
        (lambda metadata: metadata.update(mirgemm_scales="A"), "mirgemm_scales .* is damaged"),
    ],
)
def test_damaged_notes_are_refused(edit, message, tmp_path):
    mirgemm.save_checkpoint(quantized("block", llama()), tmp_path)
    with safe_open(file := tmp_path / "model.safetensors", "pt") as reader:
        edit(metadata := reader.metadata())
    save_file({name: t.clone() for name, t in load_file(file).items()}, file, metadata)
    with refused(model := llama(), message):
        mirgemm.load_checkpoint(model, tmp_path)
