"""One compiled block of a diffusion transformer, laid out as the image's side of Flux's.

A case's N×K is the MLP's first layer, and its M the number of tokens. As in ``layers``, a sum
stands in for attention.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.contender import Contender, Work
from benchmarks.models import CONVERSIONS, Convert, Models, inference
from benchmarks.operands import BF16, Operands, relative_error

_HEAD_WIDTH = 128

# Of what the block adds to its input, against the eager bf16 block.
_BF16_BOUND = 0.04
_FP8_BOUND = 0.15


class Block(nn.Module):
    def __init__(self, intermediate: int, hidden: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(hidden, 6 * hidden)
        self.q, self.k, self.v, self.out = (nn.Linear(hidden, hidden) for _ in range(4))
        self.q_norm, self.k_norm = (nn.RMSNorm(_HEAD_WIDTH, eps=1e-6) for _ in range(2))
        self.mlp = nn.Sequential(
            nn.Linear(hidden, intermediate), nn.GELU("tanh"), nn.Linear(intermediate, hidden)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        parts = self.modulation(F.silu(condition))[:, None].chunk(6, dim=-1)
        for branch, (shift, scale, gate) in (self._attend, parts[:3]), (self.mlp, parts[3:]):
            normed = F.layer_norm(x, x.shape[-1:], eps=1e-6)
            x = x + gate * branch(normed * (1 + scale) + shift)
        return x

    def _attend(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, _HEAD_WIDTH)) for layer in (self.q, self.k, self.v))
        y: Tensor = self.out((self.q_norm(q) + self.k_norm(k) + v).flatten(-2))
        return y


_blocks = Models(lambda intermediate, hidden: Block(intermediate, hidden).bfloat16())


def _contender(name: str, convert: Convert | None = None) -> Contender:
    def prepare(operands: Operands) -> Work:
        block = torch.compile(_blocks.get(operands.weights, convert), fullgraph=True, dynamic=False)
        x = operands.x(BF16).values[None]
        condition = x[:, 0].clone()

        @torch.no_grad()
        def error_of(y: Tensor) -> float:
            expected = _blocks.get(operands.weights)(x, condition)
            return relative_error(y.double() - x, expected.double() - x)

        bound = _FP8_BOUND if convert else _BF16_BOUND
        return Work([partial(block, x, condition)], error_of, bound, context=inference)

    return Contender(name, prepare, is_peer=convert is None)


FLOAT = _contender("bf16")
RECIPES = tuple(_contender(*each) for each in CONVERSIONS.items())
