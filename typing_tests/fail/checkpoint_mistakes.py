"""Uses of checkpoints that a type checker must refuse."""

import torch

import mirgemm

model = torch.nn.Linear(4, 4)

mirgemm.load_checkpoint("folder", "folder")  # E: Argument 1 to "load_checkpoint" has incompatible type "str"; expected Module  [arg-type]
mirgemm.save_checkpoint(model, b"folder")  # E: Argument 2 to "save_checkpoint" has incompatible type "bytes"; expected "str | PathLike[str]"  [arg-type]
mirgemm.from_pretrained("folder", "cuda")  # E: Too many positional arguments for "from_pretrained"  [call-arg]
mirgemm.from_pretrained("folder", recipe="rows")  # E: Argument "recipe" to "from_pretrained" has incompatible type "Literal['rows']"; expected "Literal['row', 'block', 'tensor', 'weight_only'] | None"  [arg-type]
mirgemm.from_pretrained("folder", dtype="auto")  # E: Argument "dtype" to "from_pretrained" has incompatible type "str"; expected "dtype | None"  [arg-type]
