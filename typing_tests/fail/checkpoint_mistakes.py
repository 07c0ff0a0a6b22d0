"""Uses of checkpoints that a type checker must refuse."""

import torch

import mirgemm

model = torch.nn.Linear(4, 4)

mirgemm.load_checkpoint("folder", "folder")  # E: Argument 1 to "load_checkpoint" has incompatible type "str"; expected Module  [arg-type]
mirgemm.save_checkpoint(model, b"folder")  # E: Argument 2 to "save_checkpoint" has incompatible type "bytes"; expected "str | PathLike[str]"  [arg-type]
mirgemm.from_pretrained("folder", "cuda")  # E: Too many positional arguments for "from_pretrained"  [call-arg]
mirgemm.from_pretrained("folder", recipe="rows")  # E: Argument "recipe" to "from_pretrained" has incompatible type "Literal['rows']"; expected "Literal['row', 'block', 'tensor', 'weight_only'] | None"  [arg-type]
mirgemm.from_pretrained("folder", device_map=["cpu"])  # E: Argument "device_map" to "from_pretrained" has incompatible type "list[str]"; expected "device | str | int | Mapping[str, device | str | int] | None"  [arg-type]
mirgemm.MirgemmConfig("rows")  # E: Argument 1 to "MirgemmConfig" has incompatible type "Literal['rows']"; expected "Literal['row', 'block', 'tensor', 'weight_only']"  [arg-type]
mirgemm.WeightFormat.from_recipe("rows")  # E: Argument 1 to "from_recipe" of "WeightFormat" has incompatible type "Literal['rows']"; expected "Literal['row', 'block', 'tensor', 'weight_only']"  [arg-type]
mirgemm.read_weight_formats("folder", "main")  # E: Too many positional arguments for "read_weight_formats"  [call-arg]
