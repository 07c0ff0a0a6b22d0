"""mirgemm's record of each FP8 layer, in the header of the file that holds it.

No published config can express every scheme, so what mirgemm writes has both. Every later release
must read these versions as this does. Whatever this reader would misread needs a new version.

Version 2 adds `stored_block`, and what `notes` puts into a header. A file without them has 1.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import cast, get_args

from mirgemm._checkpoint.errors import fault
from mirgemm._checkpoint.files import Files
from mirgemm._checkpoint.formats import compressed_tensors, fp8
from mirgemm._checkpoint.formats.base import Format, Layout, member
from mirgemm._checkpoint.settings import Settings
from mirgemm._fakes.checks import FP8_TYPES
from mirgemm._ops import ActQuant
from mirgemm.nn._scheme import ScaleForm, Scheme

TITLE = "mirgemm"

_KEY = "mirgemm"
_VERSION = 2


def metadata_for(layouts: Mapping[str, Layout], *, has_notes: bool) -> dict[str, str]:
    layers = {name: _record(layout) for name, layout in layouts.items()}
    version = 2 if has_notes or any(layout.stored_block for layout in layouts.values()) else 1
    return {_KEY: json.dumps({"version": version, "layers": layers}, separators=(",", ":"))}


def read(files: Files) -> Format | None:
    if not any(_KEY in metadata for metadata in files.metadata.values()):
        return None
    layouts = {}
    for file, metadata in files.metadata.items():
        if _KEY not in metadata:
            raise fault(file, "was not written by mirgemm, unlike other shards of this checkpoint")
        header = Settings.parse(metadata[_KEY], file, _KEY)
        if (version := header.size("version")) > _VERSION:
            raise fault(file, f"is in version {version} of mirgemm's format: upgrade mirgemm")
        layers = header.section("layers")
        for layer in layers.values:
            name = member(layer, "weight")
            # A stack of experts' weights is recorded under the tensor's own name.
            weight = files.tensors.get(name) or files.tensors.get(layer)
            if weight is None or weight.dtype not in FP8_TYPES:
                raise fault(file, f"{name} is missing or not FP8, though the header lists it")
            layouts[name] = _layout(layers.section(layer))
    return Format(
        TITLE,
        layouts.get,
        (compressed_tensors.SCALE, fp8.SCALE),
        (compressed_tensors.INPUT_SCALE, fp8.INPUT_SCALE),
    )


def _record(layout: Layout) -> dict[str, object]:
    scheme = layout.scheme
    record = {
        "scale": layout.form,
        "act_quant": scheme.act_quant,
        "w_block": scheme.w_block,
        "x_block": scheme.x_block,
        "act_pow2": scheme.act_pow2,
        "act_amax_limit": scheme.act_amax_limit,
        "transposed": layout.transposed,
        "stored_block": layout.stored_block,
    }
    return {key: value for key, value in record.items() if value}


def _layout(record: Settings) -> Layout:
    form = cast(ScaleForm, record.choice("scale", get_args(ScaleForm)))
    scheme = Scheme(
        w_block=record.block("w_block") if form == "block" else None,
        act_quant=cast(ActQuant, record.choice("act_quant", get_args(ActQuant))),
        x_block=record.block("x_block") if "x_block" in record else None,
        act_pow2=record.get("act_pow2", bool, False),
        act_amax_limit=record.limit("act_amax_limit") if "act_amax_limit" in record else None,
    )
    layout = Layout(form, scheme, record.get("transposed", bool, False))
    if scheme.w_block and "stored_block" in record:
        stored = record.block("stored_block")
        if any(side % part for side, part in zip(scheme.w_block, stored, strict=True)):
            raise record.wrong("stored_block", "a block that divides w_block")
        layout = replace(layout, stored_block=stored)
    for key in record.values.keys() - _record(layout).keys():
        if record.values[key]:
            raise record.wrong(key, "absent")
    return layout
