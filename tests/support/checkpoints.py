"""Small models, and checkpoints of them in each published format, written without mirgemm."""

import copy
import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import mirgemm
from support import layers, reference
from support.data import BF16, E4M3, E5M2, E8M0, F16, F32, block_of, normal, scales

LAYERS = ("up", "down")


class Net(nn.Module):
    """No size is a multiple of a block's, and `head` stays float in every checkpoint."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(200)
        self.up = nn.Linear(200, 136)
        self.down = nn.Linear(136, 264, bias=False)
        self.head = nn.Linear(264, 5)

    def forward(self, x):
        return self.head(self.down(self.up(self.norm(x))))


def quantized(recipe="row", model=None):
    """Every layer, heads too."""
    mirgemm.quantize_model(model := model or Net(), recipe, include="*")
    return model


def loaded(path, model=None):
    mirgemm.load_checkpoint(model := model or Net(), path)
    return model


@dataclass(frozen=True)
class Family:
    """How a format stores a layer, and the keywords of `fp8_mm` that it means."""

    config: dict | None
    form: object
    keywords: dict = field(default_factory=dict)
    scale_name: str = "weight_scale"
    input_name: str | None = None
    scale_dtype: torch.dtype = F32
    weight_dtype: torch.dtype = E4M3
    stored: object = lambda scale: scale
    extras: dict = field(default_factory=dict)
    metadata: dict | None = None
    side_file: dict | None = None

    def write(self, folder, *, shards=1):
        """Writes a checkpoint of a `Net`. Returns the arguments of `fp8_mm` for each FP8 layer."""
        tensors, calls = Net().state_dict() | self.extras, {}
        for layer in LAYERS:
            shape = tensors[f"{layer}.weight"].shape
            w = tensors[f"{layer}.weight"] = normal(shape, self.weight_dtype, "cpu")
            scale = scales(shape, self.form, "cpu", self.scale_dtype, around=1 / 16)
            calls[layer] = {"w": w, "w_scale": scale, "w_block": block_of(self.form)}
            calls[layer] |= {"bias": tensors.get(f"{layer}.bias"), **self.keywords}
            if scale is not None:
                tensors[f"{layer}.{self.scale_name}"] = self.stored(scale)
            if self.input_name:
                input_scale = scales((), "tensor", "cpu", self.scale_dtype, around=1 / 64)
                tensors[f"{layer}.{self.input_name}"] = self.stored(input_scale)
                if self.keywords.get("act_quant") == "static":
                    calls[layer]["x_scale"] = input_scale
        write_weights(folder, tensors, shards=shards, metadata=self.metadata)
        if self.config is not None:
            write_json(folder / "config.json", {"quantization_config": self.config})
        if self.side_file is not None:
            write_json(folder / "hf_quant_config.json", self.side_file)
        return calls


def compressed(weights, inputs=None, format="float-quantized"):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {"targets": ["Linear"], "weights": fp8 | weights}
    group["input_activations"] = inputs and fp8 | inputs
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["head"],
    }


def _fp8(block=None, scheme="dynamic", **more):
    return {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": scheme, **more}


def _comfy(**options):
    listed = {layer: {"format": "float8_e4m3fn", **options} for layer in LAYERS}
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": listed})}


def _comfy_records(**options):
    text = json.dumps({"format": "float8_e4m3fn", **options}).encode()
    return {f"{layer}.comfy_quant": torch.tensor(list(text), dtype=torch.uint8) for layer in LAYERS}


def _modelopt(algorithm):
    return {"quantization": {"quant_algo": algorithm, "exclude_modules": ["head"]}}


def _flat(scale):
    return scale.reshape(-1)


BLOCK, INV = (128, 128), "weight_scale_inv"
_STATIC, _TOKEN, _GROUP = ({"act_quant": mode} for mode in ("static", "token", "group"))
_POW2 = _GROUP | {"act_pow2": True}
_CHANNEL, _TENSOR = {"strategy": "channel"}, {"strategy": "tensor"}
_BY_32 = {"strategy": "group", "group_size": 32}

FAMILIES = {
    "deepseek": Family(_fp8(BLOCK, fmt="e4m3"), BLOCK, _GROUP, INV),
    "qwen-bf16": Family(_fp8(BLOCK), BLOCK, _GROUP, INV, scale_dtype=BF16),
    "qwen-fp16": Family(_fp8(BLOCK), BLOCK, _GROUP, INV, scale_dtype=F16),
    "ue8m0": Family(_fp8(BLOCK, scale_fmt="ue8m0"), BLOCK, _POW2, INV),
    "ue8m0-32": Family(
        _fp8((32, 32), scale_fmt="ue8m0"), (32, 32), _POW2, "scale", scale_dtype=E8M0
    ),
    "autofp8-dynamic": Family(_fp8(ignored_layers=["head"]), "tensor", {"act_quant": "tensor"}),
    "autofp8-static": Family(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["re:.*head"]},
        "tensor",
        _STATIC,
        input_name="input_scale",
        extras={name: torch.ones(()) for name in ("up.output_scale", "k_scale", "attn.kv_scale")},
    ),
    "mistral": Family(_fp8(None, "static"), "tensor", _STATIC, INV, "activation_scale", BF16),
    "mistral-qscale": Family(_fp8(BLOCK), BLOCK, _GROUP, "qscale_weight", scale_dtype=BF16),
    "mxfp8-method": Family(
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        (1, 32),
        _POW2,
        INV,
        scale_dtype=E8M0,
        stored=lambda scale: scale.view(torch.uint8),
    ),
    "compressed-static": Family(
        compressed(_TENSOR, _TENSOR),
        "tensor",
        _STATIC,
        input_name="input_scale",
        scale_dtype=BF16,
        stored=_flat,
        extras={"up.weight_zero_point": torch.zeros(1).to(E4M3)},
    ),
    "compressed-channel": Family(
        compressed(_CHANNEL, {"strategy": "token", "dynamic": True}), "row", _TOKEN
    ),
    "compressed-group": Family(compressed(_BY_32), (1, 32), scale_dtype=BF16),
    "compressed-block": Family(
        compressed({"strategy": "block", "block_structure": [64, 128]}, _BY_32 | {"dynamic": True}),
        (64, 128),
        _GROUP | {"x_block": (1, 32)},
    ),
    "mxfp8": Family(
        compressed(_BY_32, _BY_32 | {"dynamic": True}, "mxfp8-quantized"),
        (1, 32),
        _POW2,
        scale_dtype=E8M0,
        stored=lambda scale: scale.view(torch.uint8),
    ),
    "fbgemm": Family(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1.5},
        "row",
        _TOKEN | {"act_amax_limit": 1.5},
    ),
    "modelopt": Family(
        None, "tensor", _STATIC, input_name="input_scale", side_file=_modelopt("FP8")
    ),
    "modelopt-channel": Family(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        "row",
        _TOKEN,
        stored=_flat,
    ),
    "modelopt-block": Family(
        None, BLOCK, stored=lambda scale: scale[:, None, :, None], side_file=_modelopt("fp8_pb_wo")
    ),
    "comfy-marker": Family(
        None,
        "tensor",
        _STATIC,
        "scale_weight",
        "scale_input",
        extras={"scaled_fp8": torch.empty(0, dtype=E4M3)},
    ),
    "comfy-marker-float": Family(
        None, "tensor", {}, "scale_weight", "scale_input", extras={"scaled_fp8": torch.zeros(2)}
    ),
    "comfy-e5m2": Family(
        None,
        "tensor",
        {},
        "scale_weight",
        "scale_input",
        weight_dtype=E5M2,
        extras={"scaled_fp8": torch.empty(0, dtype=E5M2)},
    ),
    "comfy-header": Family(None, "tensor", _STATIC, input_name="input_scale", metadata=_comfy()),
    "comfy-header-no-inputs": Family(None, "tensor", stored=_flat, metadata=_comfy()),
    "comfy-header-float": Family(
        None, "tensor", input_name="input_scale", metadata=_comfy(full_precision_matrix_mult=True)
    ),
    "comfy-records": Family(
        None, "tensor", _STATIC, input_name="input_scale", extras=_comfy_records()
    ),
    "comfy-records-float": Family(
        None,
        "tensor",
        input_name="input_scale",
        extras=_comfy_records(full_precision_matrix_mult=True),
    ),
    "unscaled": Family(None, None),
    "unscaled-e5m2": Family(None, None, weight_dtype=E5M2),
}


def write_json(file, values):
    file.write_text(json.dumps(values, indent=2))


def write_weights(folder, tensors, *, shards=1, metadata=None):
    """Deals tensors out in turn, so that a weight and its scale land in different shards."""
    folder.mkdir(exist_ok=True)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", metadata)
        return
    homes = {name: f"part-{i % shards}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(homes.values()):
        save_file({n: t for n, t in tensors.items() if homes[n] == file}, folder / file, metadata)
    write_json(folder / "model.safetensors.index.json", {"weight_map": homes})


@contextmanager
def edited(file):
    """The contents of a JSON or safetensors file, which are written back without metadata."""
    if file.suffix == ".json":
        yield (values := json.loads(file.read_text()))
        write_json(file, values)
    else:
        yield (tensors := {name: tensor.clone() for name, tensor in load_file(file).items()})
        save_file(tensors, file)


def assert_same_state(actual, expected):
    """Takes models or state dicts."""
    states = (each if isinstance(each, dict) else each.state_dict() for each in (actual, expected))
    layers.assert_same_state(*states)


@contextmanager
def refused(model, match, error=RuntimeError):
    """Expects an error that leaves each module and tensor of the model as it was."""

    def objects():
        return [*model.modules(), *model.parameters(), *model.buffers()]

    def values():
        return {name: t.clone() for name, t in model.state_dict().items() if not t.is_meta}

    old_objects, old_values = objects(), values()
    with pytest.raises(error, match=match):
        yield
    assert list(map(id, objects())) == list(map(id, old_objects))
    assert_same_state(values(), old_values)


def dequantized(model, floats):
    """A copy of `floats` with the values that the FP8 weights of `model` stand for."""
    twin = copy.deepcopy(floats)
    for name, layer in model.named_modules():
        if isinstance(layer, mirgemm.Fp8Experts):
            from support.experts import float_stack

            for key, tensor in twin.get_submodule(name).named_parameters():
                values = float_stack(layer, key) if tensor.dim() == 3 else getattr(layer, key)
                tensor.data.copy_(
                    values.mT if layer._was_transposed and tensor.dim() == 3 else values
                )
        elif isinstance(layer, mirgemm.Fp8Linear):
            other, state = twin.get_submodule(name), layer.state_dict()
            scale, block = state.get("weight_scale"), layer._scheme.w_block
            weight = reference.dequantize(state["weight"], scale, block, dtype=F32)
            weight = weight if isinstance(other, nn.Linear) else weight.T
            other.weight = nn.Parameter(weight.to(other.weight))  # which ends any tie
    return twin


def loaded_by_transformers(twin, folder, device="cpu"):
    """Checks that plain transformers finds every tensor of `twin` there, and nothing else."""
    theirs, notes = type(twin).from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any(notes.values()), notes
    state = theirs.state_dict()
    for name, expected in twin.state_dict().items():
        actual = state[name].to(expected.device)
        # It may round a scale to the model's dtype, and some versions round experts to bfloat16.
        dtype = max(actual.dtype, expected.dtype, key=lambda d: -d.itemsize)
        rtol = 2 * torch.finfo(dtype).eps if dtype.is_floating_point else 0
        atol = torch.finfo(dtype).smallest_normal * rtol if rtol else 0
        torch.testing.assert_close(actual.to(expected), expected, rtol=rtol, atol=atol, msg=name)
    return theirs


def file_bytes(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}
