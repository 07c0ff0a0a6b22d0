"""diffusers' models with random weights."""

import pytest
import torch

_SIZES = {"in_channels": 4, "num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}


def diffusion_model(name):
    diffusers = pytest.importorskip("diffusers")
    if name == "Wan":
        sizes = {"out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 32}
        return diffusers.WanTransformer3DModel(**_SIZES, **sizes, rope_max_seq_len=32).eval()
    sizes = _SIZES | {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    if name == "Flux":
        sizes |= {"num_single_layers": 1, "axes_dims_rope": (4, 4, 8)}
        return diffusers.FluxTransformer2DModel(**sizes).eval()
    sizes |= {"caption_projection_dim": 32, "out_channels": 4, "pos_embed_max_size": 8}
    return diffusers.SD3Transformer2DModel(**sizes).eval()


@torch.no_grad()
def prediction(model, dtype=torch.float32):
    """What a model makes of inputs that are always the same."""

    def normal(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)

    inputs = {"encoder_hidden_states": normal(1, 3, 32), "timestep": torch.ones(1)}
    if type(model).__name__.startswith("Wan"):
        return model(normal(1, 4, 1, 4, 4), **inputs).sample
    inputs["pooled_projections"] = normal(1, 32)
    if type(model).__name__.startswith("Flux"):
        return model(normal(1, 5, 4), **inputs, img_ids=normal(5, 3), txt_ids=normal(3, 3)).sample
    return model(normal(1, 4, 4, 4), **inputs).sample
