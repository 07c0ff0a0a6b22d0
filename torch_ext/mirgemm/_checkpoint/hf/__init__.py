"""What mirgemm knows of transformers' loading and saving. Importing this does not import it.

models      builds a model from its configs, and describes one in them
names       how stored names match a model's
ties        tied weights, where a config and the tensors disagree
adapters    PEFT's files beside a model's
config      `MirgemmConfig`, for its own `from_pretrained`
quantizer   what that stands for. This one does import transformers
"""

from mirgemm._checkpoint.hf import adapters, models, names, ties

__all__ = ["adapters", "models", "names", "ties"]
