"""What is served and timed, and the bars for an H100."""

from typing import NamedTuple

OURS, THEIRS = "mirgemm", "vLLM"
ROOM_BAR = 0.99
# The root mean square of the two engines' differences in log-probability. Unrelated ones give 1.4.
ERROR_BOUND = 0.25


class Case(NamedTuple):
    name: str
    batch: int
    prompt_tokens: int
    new_tokens: int  # with one, the whole call is timed, and otherwise a step of decoding
    bar: float


CASES = (
    Case("batch 1", 1, 64, 40, 1.05),
    Case("batch 8", 8, 64, 40, 1.05),
    Case("batch 32", 32, 64, 40, 1.05),
    Case("batch 128", 128, 64, 40, 1.0),
    Case("prefill 4×2048", 4, 2048, 1, 1.0),
)


class Model(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    kv_heads: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0
    heads: int = 32
    head_width: int = 128


# Qwen has 48 layers, but a model's four engines must fit on an H100 at once.
MODELS = {
    "llama": Model(layers=32, hidden=4096, intermediate=14336, kv_heads=8, vocabulary=128256),
    "qwen": Model(
        layers=20,
        hidden=2048,
        intermediate=768,
        kv_heads=4,
        vocabulary=151936,
        experts=128,
        top_k=8,
    ),
}
SCALES = "row", "block"


class Checkpoint(NamedTuple):
    name: str
    model: Model
    scales: str

    def __str__(self) -> str:
        return f"{self.name}-{self.model.layers}-{self.scales}"
