"""Models that accelerate has spread over devices, or offloaded."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mirgemm import Fp8Linear, quantize_model
from support import language_models
from support.checks import assert_same_bits
from support.data import BF16
from support.layers import assert_same_state, snapshot

accelerate = pytest.importorskip("accelerate")


@torch.no_grad()
def logits(model):
    return model(language_models.tokens()).logits.float().cpu()


def converted_logits(model, device):
    twin = copy.deepcopy(model).to(device)
    return quantize_model(twin, "block"), language_models.logits(twin), snapshot(twin)


def device_map(device, second):
    main = 0 if str(device).startswith("cuda") else "cpu"
    names = "lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"
    return dict.fromkeys(names, main) | {"model.layers.1": second}


HOOKS = {
    "in_place": lambda model, device, folder: accelerate.dispatch_model(
        model, device_map(device, device_map(device, None)["lm_head"]), force_hooks=True
    ),
    "cpu": lambda model, device, folder: accelerate.cpu_offload(model, device),
    "buffers": lambda model, device, _: accelerate.cpu_offload(model, device, offload_buffers=True),
    "disk": lambda model, device, folder: accelerate.disk_offload(model, folder, device),
    "partly": lambda model, device, folder: accelerate.dispatch_model(
        model, device_map(device, "disk"), offload_dir=folder
    ),
}


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("build", [language_models.gpt2, language_models.qwen3_moe])
@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.usefixtures("unfused")
def test_converting_and_hooking_commute(hooks, build, converts_first, device, tmp_path):
    if build is language_models.gpt2 and hooks in ("in_place", "partly"):
        build = language_models.llama
    model = build().to(BF16)
    report, expected, state = converted_logits(model, device)
    if converts_first:
        quantize_model(model, "block")
    HOOKS[hooks](model, device, tmp_path)
    offloaded = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if not converts_first:
        assert quantize_model(model, "block").converted == report.converted
    for _ in range(2):
        assert_same_bits(logits(model), expected)
    assert [name for name, p in model.named_parameters() if p.is_meta] == offloaded
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same_state(model.state_dict(), state)


@pytest.mark.usefixtures("unfused")
def test_a_model_that_transformers_offloads_to_its_own_files(device, tmp_path):
    model = language_models.llama()
    model.save_pretrained(tmp_path / "model")
    stored = (tmp_path / "model" / "model.safetensors").read_bytes()
    report, expected, _ = converted_logits(model, device)
    options = {"device_map": device_map(device, "disk"), "offload_folder": tmp_path / "offload"}
    model = type(model).from_pretrained(tmp_path / "model", **options)
    assert quantize_model(model, "block") == report
    assert_same_bits(logits(model), expected)
    assert (tmp_path / "model" / "model.safetensors").read_bytes() == stored


def test_the_floats_in_memory_are_freed():
    model = nn.Sequential(nn.Linear(8, 8))
    memory = weakref.ref(model[0].weight.untyped_storage())
    accelerate.cpu_offload(model, "cpu")
    assert memory() is not None
    quantize_model(model)
    gc.collect()
    assert memory() is None


def test_the_files_of_the_codes_go_with_the_model(tmp_path):
    model = accelerate.disk_offload(nn.Sequential(nn.Linear(8, 8)), tmp_path, "cpu")
    before = set(tmp_path.iterdir())
    quantize_model(model)
    assert set(tmp_path.iterdir()) > before
    del model
    gc.collect()
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_an_offloaded_weight_is_never_widened(offload_buffers, device):
    made = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape == (24, 40):
                made.add(result.itemsize)
            return result

    model = nn.Sequential(Fp8Linear(40, 24))
    accelerate.cpu_offload(model, device, offload_buffers=offload_buffers)
    with Watch(), torch.no_grad():
        model(torch.randn(3, 40))
    assert made == {1}


def test_a_model_converts_once_its_hooks_are_removed():
    model = accelerate.cpu_offload(nn.Sequential(nn.Linear(8, 8)), "cpu")
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert list(quantize_model(model).converted) == ["0"]


def test_layers_that_a_hook_does_more_for_are_left():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8)))
    accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.ModelHook())
    assert "0" in quantize_model(model).left
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8)))
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["Sequential"])
    assert not quantize_model(model).converted
    assert model(torch.ones(8)).shape == (8,)


def test_an_adapter_merges_into_an_offloaded_layer(device):
    from support.adapters import adapted, lora

    quantize_model(base := language_models.llama(num_hidden_layers=1), "block")
    model = adapted(base, lora())
    expected = language_models.logits(copy.deepcopy(model).to(device).merge_and_unload())
    accelerate.cpu_offload(model, device)
    assert language_models.distance(logits(model.merge_and_unload()), expected) < 0.02


def test_accelerate_cannot_load_float_values_as_codes():
    layer = Fp8Linear(8, 8, device="meta")
    with pytest.raises(RuntimeError, match="pass float values to requantize_"):
        accelerate.utils.set_module_tensor_to_device(layer, "weight", "cpu", torch.randn(8, 8))
