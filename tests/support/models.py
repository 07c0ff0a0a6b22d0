"""Small models built on the operators."""

import torch
from torch.utils.checkpoint import checkpoint

import mirgemm
from support import reference
from support.data import BF16, F32, normal


def frozen(*tensors):
    return torch.nn.ParameterList(torch.nn.Parameter(t, requires_grad=False) for t in tensors)


class Layers(torch.nn.Module):
    """Uses each operator, with nothing between them that a compiler could round otherwise."""

    def __init__(self, device):
        super().__init__()
        self.first = frozen(*mirgemm.quantize(normal((256, 384), BF16, device), (128, 128)))
        self.second = frozen(
            *mirgemm.quantize(normal((40, 256), BF16, device)), normal(40, BF16, device)
        )
        self.floats = frozen(normal((384, 24), BF16, device))

    def forward(self, x):
        (w1, w1_scale), (w2, w2_scale, bias) = self.first, self.second
        hidden = mirgemm.fp8_mm(x, w1, w_scale=w1_scale, w_block=(128, 128), act_quant="group")
        q, scale = torch.ops.mirgemm.quantize(hidden, amax_limit=50.0)
        y = torch.ops.mirgemm.fp8_mm(q, w2, scale, w2_scale, bias, accum="invariant")
        return y, mirgemm.dequantize(q, scale), mirgemm.tiled_mm(x, self.floats[0].mT)


class FusedLayer(torch.nn.Module):
    """Uses each fused operator, roughly as a transformer layer does."""

    WIDTH = 64

    def __init__(self, device):
        super().__init__()
        self.norm, self.eps = frozen(normal(self.WIDTH, BF16, device)), 1e-5
        self.narrow = frozen(*mirgemm.quantize(normal((self.WIDTH, self.WIDTH), BF16, device)))
        self.wide = frozen(*mirgemm.quantize(normal((2 * self.WIDTH, self.WIDTH), BF16, device)))

    def forward(self, x):
        (w, w_scale), (wide, wide_scale) = self.narrow, self.wide
        q, scale, _ = mirgemm.norm_quantize(x, self.norm[0], eps=self.eps)
        first, second = mirgemm.fp8_multi_mm(q, [w, wide], scale, [w_scale, wide_scale])
        q, scale = mirgemm.gated_quantize(*second.chunk(2, -1))
        q, scale = mirgemm.fp8_fused_mm_quantize(q, wide, scale, wide_scale, merged=True)
        y = mirgemm.fp8_fused_mm(q, w, scale, w_scale, residual=first, activation="gelu")
        return mirgemm.norm_quantize(y, residual=x, norm="layer", block=(1, 32))


class Experts(torch.nn.Module):
    """Frozen experts, applied twice. Their biases train, through the second product's x."""

    WIDTH = 160

    def __init__(self, device):
        super().__init__()
        weight = normal((3, self.WIDTH, self.WIDTH), BF16, device, 1 / 8)
        self.weight = frozen(*mirgemm.quantize(weight, (128, 128)))
        self.bias = torch.nn.Parameter(normal((3, self.WIDTH), F32, device))

    def forward(self, x, offsets):
        w, scale = self.weight
        for act_quant in ("group", "none"):
            x = mirgemm.fp8_grouped_mm(
                x, w, offsets, None, scale, self.bias, w_block=(128, 128), act_quant=act_quant
            )
        return x


def weight_gradient(x, offsets):
    """That of experts whose input is also their output's gradient."""
    *_, x_t, scale = mirgemm.quantize_dual(x, (1, 128), offsets=offsets)
    return mirgemm.fp8_wgrad(x_t, x_t, scale, scale, offsets, block=(1, 128))


def swiglu_step(x):
    """The operands of an MLP's backward pass, if x is its gate, its up and their gradient."""
    return (
        mirgemm.swiglu_quantize_dual(x, x),
        mirgemm.swiglu_grad_quantize_dual(x, x, x, (1, 128)),
        mirgemm.merged_swiglu_grad_quantize_dual(x, x, x, row_weights=x[:, 0]),
        torch.ops.mirgemm._combine(x, torch.zeros_like(x[:, :2], dtype=torch.int32)),
    )


class ExpertBlock(torch.nn.Module):
    """A router, and a block of experts in one call."""

    WIDTH = 64

    def __init__(self, device):
        super().__init__()
        shapes = (4, 2 * self.WIDTH, self.WIDTH), (4, self.WIDTH, self.WIDTH)
        stacks = (mirgemm.quantize(normal(shape, BF16, device, 1 / 8)) for shape in shapes)
        self.gate_up, self.down = (frozen(*stack) for stack in stacks)

    def forward(self, x):
        (gate_up, gate_up_scale), (down, down_scale) = self.gate_up, self.down
        weights, ids = x[:, :4].topk(2)
        stacks = gate_up, down, gate_up_scale, down_scale
        return mirgemm.fp8_experts(x, ids, weights, *stacks, act_quant="token", limit=7.0)


class Lora(torch.nn.Module):
    """An adapter beside a frozen FP8 layer. Its gradient must cross a second such layer."""

    WIDTH, HIDDEN, RANK = 64, 160, 4

    def __init__(self, device, act_quant="none", use_reentrant=None):
        super().__init__()
        self.act_quant, self.use_reentrant = act_quant, use_reentrant
        first = normal((self.HIDDEN, self.WIDTH), F32, device, 1 / 8)
        self.first = frozen(*mirgemm.quantize(first))
        self.second = frozen(*mirgemm.quantize(first.T, (128, 128)))
        self.down = torch.nn.Parameter(normal((self.WIDTH, self.RANK), F32, device, 1 / 8))
        self.up = torch.nn.Parameter(normal((self.RANK, self.HIDDEN), F32, device, 1 / 8))

    def head(self, hidden):
        w, scale = self.second
        return torch.ops.mirgemm.fp8_mm(
            hidden.tanh(), w, w_scale=scale, w_block=(128, 128), act_quant=self.act_quant
        )

    def forward(self, x):
        w, scale = self.first
        hidden = mirgemm.fp8_mm(x, w, w_scale=scale) + mirgemm.tiled_mm(x @ self.down, self.up.mT)
        if self.use_reentrant is None:
            return self.head(hidden)
        return checkpoint(self.head, hidden, use_reentrant=self.use_reentrant)

    def in_floats(self, x):
        """The same without mirgemm, and without quantized activations."""
        first = reference.dequantize(*self.first, dtype=F32)
        second = reference.dequantize(*self.second, (128, 128), dtype=F32)
        return (x @ first.T + x @ self.down @ self.up).tanh() @ second.T
