"""Models of transformers and diffusers reach the fused operators, compiled or not."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import mirgemm
from support.graphs import called, compiled, summary

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("fresh_compiler")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}


def decoder(kind, device, layers=1):
    heads = {"num_key_value_heads": 2, "head_dim": 32}
    config = transformers.AutoConfig.for_model(
        kind, **SIZES, **heads, num_hidden_layers=layers, vocab_size=64, pad_token_id=0
    )
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    return model.to(device).eval(), torch.randint(64, (2, 9), device=device)


def check(model, run, recipe="row"):
    """Returns the calls when compiled, and those in eager mode."""
    with torch.no_grad():
        expected = run().float()
        mirgemm.quantize_model(model, recipe, include="*")
        y, graph = compiled(run)
        with called() as eager:
            results = y, run()
    for y in results:
        assert (y - expected).norm() < 0.08 * expected.norm()
    return summary(graph), " ".join(eager)


def test_a_llama_layer_is_four_products_and_two_norms(device):
    model, tokens = decoder("llama", device, layers=2)
    calls, eager = check(model, lambda: model(tokens, use_cache=False)[0], "block")
    layer = "multi_mm mm norm_quantize+ fused_mm_quantize"
    assert calls == f"norm_quantize {layer} mm norm_quantize+ {layer} mm"
    assert eager == "rms_norm mm mm mm mm rms_norm fused_mm_quantize mm " * 2 + "rms_norm"


@torch.no_grad()
def test_one_kernel_computes_the_cosines_for_all_layers(device):
    model, tokens = decoder("llama", device, layers=2)
    mirgemm.quantize_model(model)
    _, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), tokens, use_cache=False)
    assert sum(".cos(" in kernel or "::cos(" in kernel for kernel in code.split("'''")) == 1


@pytest.mark.parametrize(
    ("kind", "expected", "norms"),
    [
        ("qwen2", "norm_quantize multi_mm mm norm_quantize+ fused_mm_quantize mm", 3),
        ("qwen3", "norm_quantize multi_mm mm norm_quantize+ fused_mm_quantize mm", 5),
        ("gemma", "norm_quantize multi_mm mm norm_quantize+ fused_mm_quantize mm", 3),
        ("phi3", "norm_quantize mm mm norm_quantize+ fused_mm_quantize mm", 3),
    ],
)
def test_other_decoders(device, kind, expected, norms):
    model, tokens = decoder(kind, device)
    calls, eager = check(model, lambda: model(tokens, use_cache=False)[0])
    assert calls == expected
    assert (eager.count("rms_norm"), eager.count("fused_mm_quantize")) == (norms, 1)


def test_a_vision_transformer(device):
    config = transformers.ViTConfig(**SIZES, num_hidden_layers=1, image_size=32)
    model = transformers.ViTModel(config, add_pooling_layer=False).to(device).eval()
    image = torch.randn(2, 3, 32, 32, device=device)
    calls, _ = check(model, lambda: model(image)[0])
    assert calls == "norm_quantize multi_mm mm norm_quantize+ fused_mm_quantize mm"


def test_a_block_of_flux(device):
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    block = flux.FluxTransformerBlock(128, 4, 32).to(device, torch.bfloat16).eval()
    shapes = (2, 9, 128), (2, 4, 128), (2, 128)
    inputs = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
    calls, eager = check(block, lambda: torch.cat(block(*inputs), 1))
    counts = {"norm_quantize": 4, "multi_mm": 2, "fused_mm_quantize": 2}
    assert {name: calls.split().count(name) for name in counts} == counts
    assert eager.count("fused_mm_quantize") == 2


@pytest.mark.parametrize("way", ["from_pretrained", "load_checkpoint", "MirgemmConfig"])
@torch.no_grad()
def test_a_model_is_fused_however_it_was_loaded(way, tmp_path):
    model, tokens = decoder("llama", "cpu")
    model.save_pretrained(tmp_path / "float")
    if way == "from_pretrained":
        model = mirgemm.from_pretrained(tmp_path / "float", recipe="row")
    elif way == "MirgemmConfig":
        options = {"quantization_config": mirgemm.MirgemmConfig()}
        model = transformers.AutoModel.from_pretrained(tmp_path / "float", **options)
    else:
        mirgemm.quantize_model(model)
        mirgemm.save_checkpoint(model, tmp_path / "fp8")
        mirgemm.load_checkpoint(model := decoder("llama", "cpu")[0], tmp_path / "fp8")
    with called() as eager:
        model(tokens)
    assert (eager.count("rms_norm"), eager.count("fused_mm_quantize")) == (3, 1)


@torch.no_grad()
def test_an_adapter_takes_effect_and_merging_it_fuses_again():
    peft = pytest.importorskip("peft")
    model, tokens = decoder("llama", "cpu")
    mirgemm.quantize_model(model)
    before = model(tokens)[0]
    config = peft.LoraConfig(target_modules=["up_proj"], lora_alpha=64, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    with called() as eager:
        after = adapted(tokens)[0]
    assert "fused_mm_quantize" not in eager
    merged = adapted.merge_and_unload()
    with called() as eager:
        y = merged(tokens)[0]
    assert "fused_mm_quantize" in eager
    assert (y - after).norm() < 0.2 * (after - before).norm()
