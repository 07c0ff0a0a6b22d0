"""A linear layer of a real model, with the activations that reach it."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = "model.layers.15.mlp.up_proj"

_TEXT = """\
The ferry left the harbour a little after six, while the town was still asleep. There were eleven
passengers on board, two bicycles, a crate of hens, and the post for three islands. The captain,
who had made the crossing every weekday for twenty-six years, kept one eye on the radar and the
other on a bank of fog that lay across the sound like a wall.

At the first island a teacher came down the pier with a question from her class. "Why does the
tide come in twice a day," she asked, "when the Moon passes over us only once?" The captain thought
about it while the sacks were unloaded. The Moon pulls hardest on the water nearest to it, he said,
less on the Earth itself, and least on the water at the far side. So the sea is stretched into two
bulges, and the Earth turns beneath both of them. Each day the tides come about fifty minutes
later, because the Moon has moved on in its orbit. She wrote this on the back of an envelope.

By noon the fog had lifted. The engineer ate his lunch on deck and worked out the week's fuel: 140
litres a crossing, ten crossings, and a tenth more for bad weather, which made 1,540 litres in all.
He ordered 1,600, as he always did. A seal followed the boat for a mile, lost interest, and sank
without a ripple. On the way home nobody spoke much. The hens had been delivered, the bicycles had
gone off up a green lane, and the only cargo left was a broken clock, on its way to be mended.
"""


@dataclass(frozen=True)
class Layer:
    source: str
    weight: Tensor  # bf16 [N, K]
    activations: Tensor  # bf16 [tokens, K]

    def to(self, device: str) -> "Layer":
        return Layer(self.source, self.weight.to(device), self.activations.to(device))

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {"weight": self.weight, "activations": self.activations}
        save_file(tensors, path, metadata={"source": self.source})


def load(path: Path) -> Layer:
    try:
        with safe_open(path, framework="pt") as file:
            source = (file.metadata() or {}).get("source", str(path))
            return Layer(source, file.get_tensor("weight"), file.get_tensor("activations"))
    except (OSError, SafetensorError) as error:
        raise SystemExit(f"{path} is not a file that --save wrote: {error}") from None


def fetch() -> Layer:
    """Takes the layer from the Hugging Face hub or its cache, and failing that makes one up."""
    try:
        return _from_hub()
    except (ImportError, OSError) as error:
        reason = str(error).partition("\n")[0]
        print(f"Could not load {MODEL}: {reason}")
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1536, 576, generator=generator, dtype=torch.bfloat16)
    activations = torch.randn(320, 576, generator=generator, dtype=torch.bfloat16)
    return Layer("generated data, not a real model", weight, activations)


def _from_hub() -> Layer:
    # Imported here, as it takes seconds and a saved layer does not need it.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # float32, as many processors have no fast bf16. The weights are stored as bf16, so stay exact.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL)(_TEXT, return_tensors="pt")
    linear = model.get_submodule(LAYER)
    inputs: list[Tensor] = []
    linear.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    with torch.no_grad():
        model(**tokens)
        weight = linear.get_parameter("weight").bfloat16()
    return Layer(f"{LAYER} of {MODEL}", weight, inputs[0].flatten(0, 1).bfloat16())
