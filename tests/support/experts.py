"""Fp8Experts in each form, inputs for them, and what they are to compute."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from mirgemm import Fp8Experts
from mirgemm.nn._experts import Storage
from mirgemm.nn._float_experts import STACKS, Sizes
from mirgemm.nn._scheme import RECIPES
from support import reference
from support.data import F32, normal
from support.layers import STORED

# Gate's last block is partial, and so is that of the hidden size.
E, H, INTERMEDIATE, TOP_K = 5, 200, 160, 3


def float_experts(device="cpu", dtype=F32, **options):
    sizes = {"num_experts": E, "hidden_size": H, "moe_intermediate_size": INTERMEDIATE}
    config = Qwen3MoeConfig(**sizes | options)
    config._experts_implementation = "eager"
    experts = Qwen3MoeExperts(config)
    for stack in experts.parameters():
        stack.data = uneven(stack.shape)
    return experts.to(device, dtype)


def uneven(shape):
    """Random weights in which each expert, row and block has a scale that is its own."""
    e, n, k = (torch.linspace(0.5, 1.5, size) for size in shape)
    return normal(shape, F32, "cpu") * e[:, None, None] * n[:, None] * k * shape[-1] ** -0.5


def make_experts(form, device="cpu"):
    source = float_experts(device)
    if form in RECIPES:
        return Fp8Experts.from_experts(source, form)
    weight_dtype, scale_form, scale_dtype, scheme = STORED[form]
    scale_form = "block" if scheme.w_block else scale_form or "none"
    storage = Storage(scheme, scale_form, weight_dtype, scale_dtype)
    experts = Fp8Experts._empty(Sizes(E, H, INTERMEDIATE), nn.SiLU(), storage, device)
    if scheme.act_quant == "static":
        experts.gate_up_proj_input_scale.uniform_(0.01, 0.02)
        experts.down_proj_input_scale.uniform_(0.1, 0.2)
    return experts.requantize_(source.gate_up_proj, source.down_proj)


def inputs(tokens, device="cpu", dtype=F32, choices=E + 1):
    """By default, some indices stand for no expert."""
    index = torch.rand(tokens, choices, device=device).topk(TOP_K).indices
    weights = normal((tokens, TOP_K), F32, device).softmax(-1)
    return normal((tokens, H), dtype, device), index, weights


def float_stack(experts, name):
    weight, scale, _, scheme, *_ = experts._stack(name)
    if scale is not None and scale.dim() == 1:
        scale = scale[:, None].expand(weight.shape[:2])
    return reference.dequantize(weight, scale, scheme.w_block, dtype=F32)


def exact_result(experts, x, index, weights, *, rounds_hidden=True):
    """In float64, one expert at a time, with rounding to FP8 and to x's dtype as the identity."""
    scheme, dtype = experts._scheme, x.dtype

    def rounded(values):
        return values + (values.to(dtype) - values).detach()

    def product(rows, name):
        """`rows` are [tokens, top_k, K]."""
        stack, y = float_stack(experts, name).double(), 0
        per_tensor = scheme.act_quant == "tensor"
        block = (1, scheme.w_block[1]) if scheme.act_quant == "group" else None
        options = {"pow2": scheme.act_pow2, "amax_limit": scheme.act_amax_limit}
        fixed = experts._stack(name).input_scale
        for expert in range(experts.num_experts):
            own = rows * (index < experts.num_experts)[..., None]
            if scheme.act_quant != "none":
                given = None if fixed is None else fixed[expert]
                q = reference.quantize(own.detach(), block, given, per_tensor=per_tensor, **options)
                own = own + (reference.dequantize(*q, block, dtype=F32) - own).detach()
            y = y + (index == expert)[..., None] * (own @ stack[expert].T)
        return rounded(y)

    gate, up = product(x.double()[:, None].expand(*index.shape, -1), STACKS[0]).chunk(2, -1)
    hidden = rounded(rounded(F.silu(gate)) * up) if rounds_hidden else F.silu(gate) * up
    return (product(hidden, STACKS[1]) * weights[..., None]).sum(1)


def assert_near(actual, expected, bound):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= bound * expected.norm()
