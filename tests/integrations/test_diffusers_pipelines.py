"""Flux, SD3 and Wan with random weights, in pipelines that have no text encoder or VAE."""

import copy
import inspect

import pytest
import torch
from safetensors.torch import load_file

from mirgemm import Fp8Linear, quantize_model
from support.checks import assert_same_bits
from support.data import BF16
from support.diffusion import diffusion_model
from support.language_models import distance
from support.layers import assert_same_state, snapshot

diffusers = pytest.importorskip("diffusers")

PIPELINES = {"Flux": "FluxPipeline", "SD3": "StableDiffusion3Pipeline", "Wan": "WanPipeline"}


@pytest.fixture(params=PIPELINES)
def floats(request):
    """A pipeline that is not converted."""
    pipeline = getattr(diffusers, PIPELINES[request.param])
    arguments = inspect.signature(pipeline).parameters.values()
    parts = {each.name: None for each in arguments if each.default is each.empty}
    parts["transformer"] = diffusion_model(request.param)
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    return pipeline(**parts)


@pytest.fixture
def pipeline(floats):
    pipeline = copy.deepcopy(floats)
    assert list(quantize_model(pipeline.transformer).left) == ["proj_out"]
    return pipeline


def latents(pipeline, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randn(1, 6, 32, generator=generator).to(device, pipeline.transformer.dtype)
    options = {
        "prompt_embeds": prompt,
        "pooled_prompt_embeds": prompt[:, 0],
        "num_frames": 5,
        "height": 32,
        "width": 32,
        "num_inference_steps": 2,
        "guidance_scale": 1.0,
        "output_type": "latent",
        "generator": generator,
    }
    known = inspect.signature(pipeline.__call__).parameters
    return pipeline(**{name: options[name] for name in options if name in known})[0].float().cpu()


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_pipeline_runs(pipeline, floats, dtype, device):
    assert pipeline.to(device, dtype).transformer.dtype == dtype
    assert 0 < distance(latents(pipeline, device), latents(floats.to(device, dtype), device)) < 0.05


def test_a_lora_loads_and_fuses(pipeline, floats, device, tmp_path):
    from support.adapters import lora, randomized

    plain = latents(floats)
    floats.transformer.add_adapter(lora(lora_alpha=16, target_modules=["to_q", "to_v", "to_out.0"]))
    randomized(floats.transformer).save_lora_adapter(tmp_path)
    expected = latents(floats)
    bound = distance(plain, expected) / 2

    model = pipeline.to(device).transformer
    model.load_lora_adapter(tmp_path, prefix=None, use_safetensors=True)
    assert distance(latents(pipeline, device), expected) < bound
    model.fuse_lora()
    assert distance(latents(pipeline, device), expected) < bound
    model.unfuse_lora()
    model.unload_lora()
    assert distance(latents(pipeline, device), plain) < bound

    state = load_file(tmp_path / "pytorch_lora_weights.safetensors")
    state = {f"transformer.{name}": tensor for name, tensor in state.items()}
    pipeline.load_lora_weights(state, adapter_name="style")
    pipeline.set_adapters("style", 4.0)  # alpha over the rank, which only the file's metadata has
    assert distance(latents(pipeline, device), expected) < bound


@pytest.mark.parametrize("converts_first", [False, True])
def test_projections_fuse(floats, converts_first, device):
    expected, model = latents(floats), floats.to(device).transformer
    if converts_first:
        quantize_model(model)
    model.fuse_qkv_projections()
    assert distance(latents(floats, device), expected) < 0.05
    quantize_model(model)
    assert {type(m.to_qkv) for m in model.modules() if hasattr(m, "to_qkv")} == {Fp8Linear}
    assert 0 < distance(latents(floats, device), expected) < 0.05


def groups(kind, **options):
    def offload(pipeline, device):
        pipeline.transformer.enable_group_offload(device, offload_type=kind, **options)

    return offload


def leaf_by_leaf(pipeline, device):
    """What sequential offloading does. That fails on a CPU for float models too."""
    accelerate = pytest.importorskip("accelerate")
    accelerate.cpu_offload(pipeline.transformer, device, offload_buffers=True)


def by_pipeline(method):
    return lambda pipeline, device: getattr(pipeline, method)(device=device)


OFFLOADS = {
    "model": by_pipeline("enable_model_cpu_offload"),
    "sequential": leaf_by_leaf,
    "blocks": groups("block_level", num_blocks_per_group=1),
    "leaves": groups("leaf_level"),
    "copies": groups("leaf_level", low_cpu_mem_usage=True),
}
GPU_OFFLOADS = {
    "sequential": by_pipeline("enable_sequential_cpu_offload"),
    "blocks": groups("block_level", num_blocks_per_group=1, use_stream=True),
    "leaves": groups("leaf_level", use_stream=True, record_stream=True),
    "staged": groups("leaf_level", use_stream=True, low_cpu_mem_usage=True),
}


def assert_offloads(offload, pipeline, device):
    expected = latents(pipeline.to(device), device)
    before = snapshot(pipeline.to("cpu").transformer)
    offload(pipeline, torch.device(device))
    for _ in range(2):
        assert_same_bits(latents(pipeline, device), expected)
    assert not any(parameter.is_cuda for parameter in pipeline.transformer.parameters())
    pipeline.remove_all_hooks()
    assert_same_state(pipeline.transformer.state_dict(), before)


@pytest.mark.parametrize("kind", OFFLOADS)
@pytest.mark.usefixtures("unfused")
def test_offloading_changes_no_bit(pipeline, kind, device):
    assert_offloads(OFFLOADS[kind], pipeline, device)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", GPU_OFFLOADS)
@pytest.mark.usefixtures("unfused")
def test_offloading_from_a_gpu_changes_no_bit(pipeline, kind):
    assert_offloads(GPU_OFFLOADS[kind], pipeline, "cuda")
