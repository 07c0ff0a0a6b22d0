"""``mirgemm explain``: the plan of a product that is described by its sizes."""

import argparse
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from mirgemm._explain import Target, explain
from mirgemm._fakes.checks import FP8_TYPES, fail
from mirgemm._ops import Accum, ActQuant, Block, fp8_mm, tiled_mm
from mirgemm._plan import Plan

ScaleForm: TypeAlias = Literal["none", "tensor", "row"] | Block

_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_DTYPES = _FP8 | _FLOATS
_TILED = _FLOATS | {"tf32": torch.float32}
# The options that only fp8_mm has, and their defaults.
_FP8_MM_OPTIONS = {
    "x_dtype": None,
    "w_dtype": "e4m3",
    "x_scale": None,
    "w_scale": "row",
    "w_stride": None,
    "act_quant": "none",
    "accum": "precise",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("m", metavar="M", type=_size, help="rows of x")
    add("n", metavar="N", type=_size, help="rows of w")
    add("k", metavar="K", type=_size, help="columns of both")
    add("--x-dtype", choices=_DTYPES, help="default: e4m3, or bf16 with --act-quant")
    add("--w-dtype", choices=_FP8, help="default: e4m3")
    add("--out-dtype", choices=_FLOATS, help="default: that of a float x, or else bf16")
    forms = "none, tensor, row or a block such as"
    add("--x-scale", type=_form, metavar="FORM", help=f"{forms} 1x128; default: row for an FP8 x")
    add("--w-scale", type=_form, metavar="FORM", help=f"{forms} 128x128; default: row")
    add("--w-stride", type=_size, metavar="BYTES", help="from one row of w to the next; default: K")
    add("--act-quant", choices=get_args(ActQuant), help="default: none")
    add("--accum", choices=get_args(Accum), help="default: precise")
    add("--tiled", choices=_TILED, help="plan tiled_mm on such operands, instead of fp8_mm")
    add("--target", choices=get_args(Target), help="default: this machine's GPU, or else its CPU")
    parser.set_defaults(**_FP8_MM_OPTIONS)


def report(options: argparse.Namespace) -> str:
    return str(_plan_tiled_mm(options) if options.tiled else _plan_fp8_mm(options))


def _plan_tiled_mm(options: argparse.Namespace) -> Plan:
    for name, default in _FP8_MM_OPTIONS.items():
        if getattr(options, name) != default:
            fail(f"--{name.replace('_', '-')} is for fp8_mm, and does not go with --tiled")
    a, b = (
        torch.empty(rows, options.k, dtype=_TILED[options.tiled], device="meta")
        for rows in (options.m, options.n)
    )
    return explain(
        tiled_mm,
        a,
        b,
        precision="tf32" if options.tiled == "tf32" else "fp32",
        out_dtype=_FLOATS.get(options.out_dtype),
        target=options.target,
    )


def _plan_fp8_mm(options: argparse.Namespace) -> Plan:
    m, n, k, act_quant = options.m, options.n, options.k, options.act_quant
    x_dtype = _DTYPES[options.x_dtype or ("e4m3" if act_quant == "none" else "bf16")]
    x_form = options.x_scale or _usual_x_form(x_dtype, act_quant)
    w_strides = (k if options.w_stride is None else options.w_stride, 1)
    x = torch.empty(m, k, dtype=x_dtype, device="meta")
    w = torch.empty_strided((n, k), w_strides, dtype=_FP8[options.w_dtype], device="meta")
    # With "group", the form only sizes the groups, whose scales the operator computes.
    computes_scale = act_quant == "group" and isinstance(x_form, tuple)
    return explain(
        fp8_mm,
        x,
        w,
        None if computes_scale else _scale(x_form, m, k),
        _scale(options.w_scale, n, k),
        x_block=_block(x_form),
        w_block=_block(options.w_scale),
        act_quant=act_quant,
        out_dtype=_FLOATS.get(options.out_dtype),
        accum=options.accum,
        target=options.target,
    )


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"must be a whole number below 2^31, got {text!r}")
    return int(text)


def _form(text: str) -> ScaleForm:
    match text.split("x"):
        case ["none" | "tensor" | "row" as name]:
            return name
        case [rows, cols] if rows.isdecimal() and cols.isdecimal() and int(rows) * int(cols) > 0:
            return _size(rows), _size(cols)
    raise argparse.ArgumentTypeError(
        f"must be none, tensor, row or a block such as 128x128, got {text!r}"
    )


def _usual_x_form(dtype: torch.dtype, act_quant: ActQuant) -> ScaleForm:
    if dtype in FP8_TYPES:
        return "row"
    return "tensor" if act_quant == "static" else "none"


def _block(form: ScaleForm) -> Block | None:
    return form if isinstance(form, tuple) else None


def _scale(form: ScaleForm, rows: int, cols: int) -> Tensor | None:
    if isinstance(form, tuple):
        return torch.empty(-(-rows // form[0]), -(-cols // form[1]), device="meta")
    return None if form == "none" else torch.empty(rows if form == "row" else 1, device="meta")
