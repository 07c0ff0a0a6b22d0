"""Layers of real models, drawn at random: the calls that users make, whatever suits the kernels."""

import random
from typing import NamedTuple

_MOST_ROWS = 8192
_SHARDED_FROM_BILLIONS = 7


class Layer(NamedTuple):
    m: int
    n: int
    k: int
    note: str | None = None


class Model(NamedTuple):
    family: str
    billions: float  # of parameters
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int

    def shard_counts(self) -> list[int]:
        if self.billions < _SHARDED_FROM_BILLIONS:
            return [1]
        return [count for count in (1, 2, 4, 8) if self.heads % count == 0]

    def weights(self, shards: int) -> dict[str, tuple[int, int]]:
        """N×K of each layer on one rank. With too few key heads for all, ranks repeat them."""
        q = self.heads // shards * self.head_dim
        kv = max(self.kv_heads // shards, 1) * self.head_dim
        up = self.intermediate // shards
        return {
            "q": (q, self.hidden),
            "kv": (kv, self.hidden),  # either of the two
            "qkv": (q + 2 * kv, self.hidden),
            "o": (self.hidden, q),
            "up": (up, self.hidden),
            "down": (self.hidden, up),
        }


MODELS = (
    Model("SmolLM2", 0.135, hidden=576, intermediate=1536, heads=9, kv_heads=3, head_dim=64),
    Model("SmolLM2", 0.36, hidden=960, intermediate=2560, heads=15, kv_heads=5, head_dim=64),
    Model("Qwen2.5", 0.5, hidden=896, intermediate=4864, heads=14, kv_heads=2, head_dim=64),
    Model("Qwen3", 0.6, hidden=1024, intermediate=3072, heads=16, kv_heads=8, head_dim=128),
    Model("Llama-3.2", 1, hidden=2048, intermediate=8192, heads=32, kv_heads=8, head_dim=64),
    Model("Qwen2.5", 1.5, hidden=1536, intermediate=8960, heads=12, kv_heads=2, head_dim=128),
    Model("Gemma-2", 2, hidden=2304, intermediate=9216, heads=8, kv_heads=4, head_dim=256),
    Model("Llama-3.2", 3, hidden=3072, intermediate=8192, heads=24, kv_heads=8, head_dim=128),
    Model("Phi-3", 3.8, hidden=3072, intermediate=8192, heads=32, kv_heads=32, head_dim=96),
    Model("Qwen2.5", 7, hidden=3584, intermediate=18944, heads=28, kv_heads=4, head_dim=128),
    Model("Llama-3.1", 8, hidden=4096, intermediate=14336, heads=32, kv_heads=8, head_dim=128),
    Model("Gemma-2", 9, hidden=3584, intermediate=14336, heads=16, kv_heads=8, head_dim=256),
    Model("Qwen2.5", 14, hidden=5120, intermediate=13824, heads=40, kv_heads=8, head_dim=128),
    Model("Mistral-3", 24, hidden=5120, intermediate=32768, heads=32, kv_heads=8, head_dim=128),
    Model("Gemma-3", 27, hidden=5376, intermediate=21504, heads=32, kv_heads=16, head_dim=128),
    Model("Qwen3", 32, hidden=5120, intermediate=25600, heads=64, kv_heads=8, head_dim=128),
    Model("Llama-3.1", 70, hidden=8192, intermediate=28672, heads=64, kv_heads=8, head_dim=128),
)


def draw(count: int, seed: int) -> tuple[Layer, ...]:
    """Layers of different sizes, sorted by weight. M is log-uniform, and all else is uniform."""
    generator = random.Random(seed)
    layers: dict[tuple[int, int, int], str] = {}
    while len(layers) < count:
        model = generator.choice(MODELS)
        shards = generator.choice(model.shard_counts())
        name, (n, k) = generator.choice(list(model.weights(shards).items()))
        m = round(_MOST_ROWS ** generator.random())
        part = f"/{shards}" if shards > 1 else ""
        layers.setdefault((n, k, m), f"({model.family}-{model.billions}B {name}{part})")
    return tuple(Layer(m, n, k, note) for (n, k, m), note in sorted(layers.items()))
