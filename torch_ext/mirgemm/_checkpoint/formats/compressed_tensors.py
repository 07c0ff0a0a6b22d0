"""`quant_method: compressed-tensors`, in which groups of layers each have a scheme."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from mirgemm._checkpoint.errors import fault
from mirgemm._checkpoint.formats.base import Format, Layout, in_groups, layer_of
from mirgemm._checkpoint.settings import Settings
from mirgemm._ops import Block
from mirgemm.nn._scheme import ScaleForm, Scheme

SCALE = "weight_scale"
INPUT_SCALE = "input_scale"

_MXFP8 = "mxfp8-quantized"
_FORMATS = ("float-quantized", _MXFP8, "naive-quantized", "mixed-precision")
_FORMS: dict[str, ScaleForm] = {
    "tensor": "tensor",
    "channel": "row",
    "group": "block",
    "block": "block",
}

_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
# The weights and the input activations of each recipe.
_RECIPES: dict[str, tuple[dict[str, object], dict[str, object] | None]] = {
    "row": ({"strategy": "channel"}, {"strategy": "token"}),
    "block": (
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128},
    ),
    "tensor": ({"strategy": "tensor"}, {"strategy": "tensor"}),
    "weight_only": ({"strategy": "channel"}, None),
}


def read(config: Settings) -> Format:
    default_format = config.choice("format", _FORMATS)
    if config.values.get("transform_config"):
        # Such weights are right only for inputs that were rotated to match.
        raise config.wrong("transform_config", "empty, as transforms are not supported")
    groups = config.section("config_groups")
    layouts: dict[str, Layout] = {}
    for group in map(groups.section, groups.values):
        if "weights" in group:  # the others quantize attention's inputs, which stay float here
            layouts |= dict.fromkeys(_targets(group), _layout(group, default_format))
    distinct = set(layouts.values())

    def layout_of(name: str) -> Layout | None:
        layer = layer_of(name)
        if layer is None:
            return None
        # Targets may use names that the layers had in another program, so avoid them if possible.
        if len(distinct) == 1:
            return next(iter(distinct))
        if (target := _best_target(layer, layouts)) is None:
            raise fault(config.file, f"{name} is FP8, but no group in config_groups targets it")
        return layouts[target]

    # Old releases stored zero points for symmetric schemes too, all of them 0.
    spare = ("weight_zero_point", "input_zero_point", "output_zero_point")
    return Format("compressed-tensors", layout_of, (SCALE,), (INPUT_SCALE,), spare)


def config_for(
    recipes: Mapping[str, str], float_layers: Sequence[str], heads: Collection[str]
) -> dict[str, object]:
    """`recipes` has the recipe of each FP8 layer, and `heads` names the output heads among them."""
    used = sorted(set(recipes.values()))
    groups = {}
    for index, recipe in enumerate(used):
        weights, inputs = _RECIPES[recipe]
        layers = [layer for layer in recipes if recipes[layer] == recipe]
        # A server's head is no Linear, and may have another prefix there.
        own_heads = {f"re:.*{name.rpartition('.')[2]}$" for name in heads if name in layers}
        groups[f"group_{index}"] = {
            "targets": [*sorted(own_heads), *(layers if len(used) > 1 else ["Linear"])],
            "weights": {**_FP8, **weights, "dynamic": False},
            "input_activations": inputs and {**_FP8, **inputs, "dynamic": True},
        }
    # SGLang ignores each layer whose name contains a listed one, as `gate_proj` does `gate`.
    fp8_names = "\n".join(recipes)
    ignore = [f"re:{re.escape(name)}$" if name in fp8_names else name for name in float_layers]
    return {
        # Only transformers reads this. Otherwise it dequantizes as the whole model is first called,
        # which is too late for `generate`'s encoder. Told to, it takes one group's scheme for all.
        "dequantize": "block" not in used,
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignore,
    }


def _targets(group: Settings) -> list[str]:
    targets: list[str] = group.get("targets", list)
    for target in targets:
        if not isinstance(target, str):
            raise group.wrong("targets", "a list of strings")
        if target.startswith("re:"):
            try:
                re.compile(target.removeprefix("re:"))
            except (re.error, OverflowError) as error:
                raise group.wrong("targets", f"valid regular expressions ({error})") from None
    return targets


def _best_target(layer: str, layouts: Mapping[str, Layout]) -> str | None:
    """The format's order: the layer's name, a pattern (the first by spelling), its class."""
    patterns = sorted(target for target in layouts if target.startswith("re:"))
    matches = [target for target in patterns if re.match(target.removeprefix("re:"), layer)]
    return next((target for target in (layer, *matches, "Linear") if target in layouts), None)


def _layout(group: Settings, default_format: str) -> Layout:
    weights = _fp8_section(group, "weights")
    strategy = weights.choice("strategy", _FORMS)
    block: Block | None = None
    if strategy == "block":
        block = weights.block("block_structure")
    elif strategy == "group":
        block = (1, weights.size("group_size"))
    exponents = group.choice("format", _FORMATS, default_format) == _MXFP8
    scheme = Scheme(w_block=block)
    if "input_activations" in group:
        scheme = _with_inputs(scheme, _fp8_section(group, "input_activations"), pow2=exponents)
    return Layout(_FORMS[strategy], scheme, byte_exponents=exponents)


def _with_inputs(scheme: Scheme, inputs: Settings, *, pow2: bool) -> Scheme:
    if not inputs.get("dynamic", bool, False):
        inputs.choice("strategy", ["tensor"])
        return replace(scheme, act_quant="static")
    strategy = inputs.choice("strategy", ("token", "tensor", "group"))
    if strategy != "group":
        return replace(
            scheme, act_quant="token" if strategy == "token" else "tensor", act_pow2=pow2
        )
    return replace(in_groups(scheme, (1, inputs.size("group_size"))), act_pow2=pow2)


def _fp8_section(group: Settings, key: str) -> Settings:
    section = group.section(key)
    section.choice("type", ["float"])
    if section.get("num_bits", int, 8) != 8:
        raise section.wrong("num_bits", "8")
    if not section.get("symmetric", bool, True):
        raise section.wrong("symmetric", "true")
    return section
