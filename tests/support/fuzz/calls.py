"""Draws valid calls. A kernel, where one is given, only suggests the operator, types and sizes."""

import math
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.data import (
    BF16,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    FLOATS,
    FP8S,
    SCALE_DTYPES,
    block_of,
    scale_shape,
    short_name,
)
from support.fused import ACTIVATIONS
from support.fuzz.operands import Exactly, Integers, Normal, Operand, Scales, draw_operand
from support.wgrad import WANTED

_DTYPES = {"e4m3": E4M3, "e5m2": E5M2, "bf16": BF16, "f16": F16, "f32": F32}
_ANY_TILE = (32, 64, 128)
_USUAL_BLOCKS = ((128, 128), (128, 128), (1, 128), (1, 128), (64, 64), (32, 32), (1, 32))
# Of scaled FP8 values, and of all others. Either keeps subnormals rare, and float16 results finite.
_FP8_SPREAD, _SPREAD = 32, 4


@dataclass(frozen=True)
class Call:
    op: str
    sizes: tuple  # M, N and K, or a conversion's shape
    keywords: dict

    def __str__(self):
        given = ((name, value) for name, value in self.keywords.items() if value is not None)
        return f"{self.op}({', '.join(f'{name}={short_name(value)}' for name, value in given)})"

    @property
    def is_product(self):
        """Whether it is one product and no more, which the planner can be asked about."""
        return self.op in ("fp8_mm", "fp8_grouped_mm", "tiled_mm")

    @property
    def largest(self):
        """The elements of its largest tensor."""
        operands = [value for value in tree_leaves(self.keywords) if isinstance(value, Operand)]
        counts = [max(operand.span, math.prod(operand.shape)) for operand in operands]
        if self.op == "fp8_experts":
            counts.append(self.sizes[0] * max(self.sizes[1:]))
        if self.op in ("quantize_dual", "fp8_wgrad"):
            counts.append(math.prod(self.sizes))
        return max(*counts, self.sizes[0] * self.sizes[1] if "_mm" in self.op else 0)

    def arguments(self, device, guard_bytes=0):
        return tree_map_only(Operand, lambda each: each.make(device, guard_bytes), self.keywords)


def draw_call(rng, kernel=None):
    if kernel is None:
        draws = (_dense, _grouped, _tiled, _quantize, _dequantize, _multi, _fused, _norm, _gate)
        draws += _experts, _dual, _swiglu, _wgrad
        return rng.choices(draws, (4, 2, 2, 3, 1, 1, 3, 2, 2, 3, 3, 2, 2))[0](rng, None)
    if kernel.scaling == "none":
        return _tiled(rng, kernel)
    if kernel.grouped:
        return _grouped(rng, kernel)
    return rng.choice((_dense, _dense, _grouped, _tiled))(rng, kernel)


def _size(rng, tile, tiles):
    """Often beside the edge of a tile."""
    edge = tiles * tile
    sizes = (0, rng.randint(1, 9), edge + rng.randint(-1, 1), edge - rng.randrange(tile))
    size = rng.choices(sizes, (1, 10, 30, 60))[0]
    return size + -size % rng.choice((1, 1, 2, 16))


def _sizes(rng, kernel):
    """M, N and K. A few calls have more tiles than a GPU runs at once."""
    tile = kernel.tile if kernel and all(kernel.tile) else _ANY_TILE
    if rng.random() < 0.1:
        return [_size(rng, side, rng.randint(8, 40)) for side in tile]
    counts = (1, 2, 3, rng.randint(4, 12), rng.randint(13, 150))
    return [_size(rng, side, rng.choices(counts, (7, 4, 3, 4, 2))[0]) for side in tile]


def _batch(rng):
    return [rng.randint(1, 3) for _ in range(rng.choices((0, 1, 2), (6, 2, 1))[0])]


def _form(rng, *, only_rows=False):
    """The form of a scale. With `only_rows`, its blocks are one row high."""
    rare = rng.choice((1, 16, 48, 64, 256, 2**20)), rng.choice((32, 64, 96, 128, 256, 384, 2**20))
    wild = rng.randint(1, 200), rng.randint(1, 200)
    forms = (None, "tensor", "row", rng.choice(_USUAL_BLOCKS), rare, wild)
    form = rng.choices(forms, (1, 2, 5, 8, 2, 1))[0]
    return (1, form[1]) if only_rows and block_of(form) else form


def _scale(rng, shape, form, around, *, has_experts=False):
    """In any of its spellings."""
    if form is None:
        return None
    grid = scale_shape(shape, form)
    if form == "tensor":
        grid = rng.choice([(), (1, 1, 1)] if has_experts else [(), (1,), (1, 1)])
    elif form in ("row", "expert") and rng.random() < 0.5:
        grid = grid[:-1] if form == "row" else grid[:1]
    return draw_operand(rng, Scales(around), grid, rng.choice((F32, F32, E8M0, *SCALE_DTYPES)))


def _values(rng, shape, dtype, form=None):
    return draw_operand(rng, Normal(_SPREAD if form is None else _FP8_SPREAD), shape, dtype)


def _rule(rng):
    """`pow2` and `amax_limit`."""
    return rng.random() < 0.2, rng.choice((None, None, None, rng.uniform(1, 3 * _SPREAD)))


def _activations(rng, shape, dtype, w_dtype, experts):
    """The keywords that describe x. One that is e4m3 in the product may come as floats."""
    if dtype in FLOATS:
        return {"x": _values(rng, shape, dtype)}
    if E5M2 in (dtype, w_dtype) or rng.random() < 0.65:
        form = _form(rng, only_rows=len(shape) != 2 or rng.random() < 0.7)
        scale = _scale(rng, shape, form, 1 / _FP8_SPREAD)
        return {"x": _values(rng, shape, dtype, form), "x_scale": scale, "x_block": block_of(form)}
    return _to_be_quantized(rng, shape, rng.choice(FLOATS), experts)


def _to_be_quantized(rng, shape, dtype, experts):
    mode = rng.choice(("token", "token", "group", "group", "tensor", "static"))
    keywords = {"x": _values(rng, shape, dtype), "act_quant": mode}
    if mode == "static":
        grid = rng.choice(((), (1,) if experts is None else (experts,)))
        scale = draw_operand(rng, Scales(1 / _FP8_SPREAD), grid, rng.choice(SCALE_DTYPES))
        return keywords | {"x_scale": scale}
    if mode == "group":
        keywords["x_block"] = block_of(_form(rng, only_rows=True))
    keywords["act_pow2"], keywords["act_amax_limit"] = _rule(rng)
    return keywords


def _fp8_keywords(rng, kernel, x_shape, w_shape):
    """Those that the dense and the grouped product share."""
    x = _DTYPES[kernel.x] if kernel and kernel.x else rng.choice((E4M3, E4M3, *FP8S, *FLOATS))
    w = _DTYPES[kernel.w] if kernel and kernel.w else rng.choice((E4M3, E4M3, *FP8S))
    experts = w_shape[0] if len(w_shape) == 3 else None
    form = "expert" if experts is not None and rng.random() < 0.1 else _form(rng)
    divides = form is not None and rng.random() < 0.2
    around = _FP8_SPREAD if divides else 1 / _FP8_SPREAD
    if kernel and kernel.resident_k:
        keywords = _to_be_quantized(rng, x_shape, rng.choice(FLOATS), experts)
    else:
        keywords = _activations(rng, x_shape, x, w, experts)
    accum = rng.choices(("precise", "fast", "invariant"), (6, 3, 1))[0]
    return keywords | {
        "w": _values(rng, w_shape, w, form),
        "w_scale": _scale(rng, w_shape, form, around, has_experts=experts is not None),
        "w_block": block_of(form),
        "w_scale_divides": divides,
        "bias": rng.choice((None, _values(rng, w_shape[:-1], rng.choice(FLOATS)))),
        "out_dtype": rng.choice((None, F32, F32, *FLOATS)),
        "accum": "precise"
        if (accum, keywords.get("act_quant")) == ("invariant", "tensor")
        else accum,
    }


def _dense(rng, kernel):
    m, n, k = _sizes(rng, kernel)
    rows = [] if m == 1 and rng.random() < 0.5 else [*_batch(rng), m]
    return Call("fp8_mm", (math.prod(rows), n, k), _fp8_keywords(rng, kernel, (*rows, k), (n, k)))


def _offsets(rng, experts, rows):
    """Drawn from a few places, so that some experts are empty. Rows after the last have none."""
    places = [rows, *(rng.randint(0, rows) for _ in range(2 * experts))]
    ends = tuple(sorted(rng.choices(places, k=experts)))
    return draw_operand(rng, Exactly(ends), [experts], rng.choice((torch.int32, torch.int64)))


def _grouped(rng, kernel):
    m, n, k = _sizes(rng, kernel)
    experts = rng.choices((rng.randint(1, 4), rng.randint(5, 12), rng.randint(0, 300)), (5, 3, 1))[
        0
    ]
    m *= rng.randint(1, 3)
    offsets = _offsets(rng, experts, m)
    keywords = _fp8_keywords(rng, kernel, (m, k), (experts, n, k))
    return Call("fp8_grouped_mm", (m, n, k), keywords | {"offsets": offsets})


def _integers(rng, shape, low, high):
    return draw_operand(rng, Integers(low, high), shape, rng.choice((torch.int32, torch.int64)))


def _experts(rng, _):
    tokens, width, hidden = _sizes(rng, None)
    width, top_k, experts = max(width, 1), rng.randint(1, 9), rng.choice((1, 3, 8, 40))
    gate = rng.choice(("halves", "halves", "interleaved", "none"))
    keywords = _to_be_quantized(rng, (tokens, hidden), rng.choice((BF16, *FLOATS)), experts)
    if rng.random() < 0.2:
        keywords = {"x": keywords["x"]}
    input_scale = keywords.pop("x_scale", None)
    rows = width if gate == "none" else 2 * width
    for name, shape in ("gate_up", (experts, rows, hidden)), ("down", (experts, hidden, width)):
        # Each product keeps the size of its input, or float16 would overflow.
        form, around = _form(rng) or "expert", max(shape[2], 1) ** -0.5 / (2 * _FP8_SPREAD)
        keywords |= {
            name: _values(rng, shape, E4M3, form),
            f"{name}_scale": _scale(rng, shape, form, around, has_experts=True),
            f"{name}_block": block_of(form),
            f"{name}_bias": _maybe_floats(rng, shape[:2]),
            f"{name}_input_scale": input_scale,
        }
    if gate != "none" and rng.random() < 0.3:
        keywords |= {
            "limit": rng.uniform(1, 7),
            "alpha": 1.702,
            "up_offset": rng.choice((0.0, 1.0)),
        }
    ids = rng.choice((experts, 4 * experts))
    keywords |= {
        "top_k_ids": _integers(rng, (tokens, top_k), -1, ids),
        "top_k_weights": draw_operand(rng, Normal(0.5), (tokens, top_k), rng.choice(FLOATS)),
        "expert_map": None if ids == experts else _integers(rng, (ids,), -1, experts),
        "activation": rng.choice(list(ACTIVATIONS)),
        "gate": gate,
        "weights_on_input": rng.random() < 0.2,
    }
    return Call("fp8_experts", (tokens * top_k, rows, hidden), keywords)


def _tiled(rng, kernel):
    (m, n, k), batch = _sizes(rng, kernel), _batch(rng)
    dtype = _DTYPES.get(kernel and kernel.x)
    dtype = dtype if dtype in FLOATS else rng.choice((F32, *FLOATS))
    keywords = {
        "a": _values(rng, (*batch, m, k), dtype),
        "b": _values(rng, (*rng.choice((batch, batch, [])), n, k), dtype),
        "precision": rng.choice(("fp32", "tf32")),
        "out_dtype": rng.choice((None, F32, *FLOATS)),
    }
    return Call("tiled_mm", (math.prod(batch) * m, n, k), keywords)


def _shape_and_form(rng):
    m, _, k = _sizes(rng, None)
    shape = (k,) if rng.random() < 0.05 else (*_batch(rng), m, k)
    return shape, _form(rng, only_rows=len(shape) == 1)


def _quantize(rng, _):
    shape, form = _shape_and_form(rng)
    keywords = {"x": _values(rng, shape, rng.choice(FLOATS)), "block": block_of(form)}
    if form is not None and rng.random() < 0.25:
        keywords["scale"] = _scale(rng, shape, form, 1 / _FP8_SPREAD)
    else:
        keywords["per_tensor"] = form == "tensor"
        keywords["pow2"], keywords["amax_limit"] = _rule(rng)
    return Call("quantize", shape, keywords | {"dtype": rng.choice((None, *FP8S))})


def _dual(rng, _):
    rows, _, cols = _sizes(rng, None)
    stack = _batch(rng)[:1]
    keywords = {"x": _values(rng, (*stack, rows, cols), rng.choice(FLOATS))}
    forms = [{}, {"block": (1, 128)}, {"per_tensor": True}]
    forms.append({"scale": draw_operand(rng, Scales(1 / _FP8_SPREAD), (), F32)})
    if not stack and rng.random() < 0.3:
        keywords["index"] = draw_operand(rng, Integers(-1, rows), [2 * rows + 1], torch.int64)
        rows = 2 * rows + 1
    if not stack and rng.random() < 0.5:
        keywords["offsets"] = _offsets(rng, rng.randint(1, 5), rows)
    else:
        forms.append({"block": (128, 128)})
    keywords |= rng.choice(forms) | rng.choices(WANTED, (3, 1, 1))[0]
    return Call("quantize_dual", (*stack, rows, cols), keywords)


def _swiglu(rng, _):
    (rows, _, cols), dtype = _sizes(rng, None), rng.choice((BF16, F16))
    op = rng.choice(("swiglu", "swiglu_grad", "merged_swiglu_grad"))
    names = ("gate", "up") if op == "swiglu" else ("grad", "gate", "up")
    keywords = {name: _values(rng, (rows, cols), dtype) for name in names}
    forms = [{}, {"block": (1, 128)}, {"per_tensor": True}]
    if op != "swiglu_grad" and rng.random() < 0.5:
        keywords["row_weights"] = draw_operand(rng, Scales(1), (rows,), rng.choice(FLOATS))
    if op != "swiglu_grad" and rng.random() < 0.5:
        keywords["offsets"] = _offsets(rng, rng.randint(1, 5), rows)
    else:
        forms.append({"block": (128, 128)})
    keywords |= rng.choice(forms) | {"transposed": rng.random() < 0.8}
    if op == "merged_swiglu_grad":
        keywords["recomputes"] = rng.random() < 0.7
    return Call(f"{op}_quantize_dual", (rows, cols), keywords)


def _wgrad(rng, _):
    (n, k, t), block = _sizes(rng, None), rng.choice((None, (1, 128)))
    experts = rng.choice(((), (rng.randint(1, 5),)))
    keywords = {"block": block, "out_dtype": rng.choice((None, *FLOATS))}
    for name, rows in ("grad", n), ("x", k):
        grid = scale_shape((rows, t), block) if block else rng.choice(((*experts, rows, 1), ()))
        keywords[f"{name}_t"] = _values(rng, (rows, t), E4M3, "row")
        keywords[f"{name}_scale"] = draw_operand(rng, Scales(1 / _FP8_SPREAD), grid, F32)
    keywords["offsets"] = _offsets(rng, *experts, t) if experts else None
    return Call("fp8_wgrad", (*experts, n, k), keywords)


def _dequantize(rng, _):
    shape, form = _shape_and_form(rng)
    keywords = {
        "q": _values(rng, shape, rng.choice(FP8S), form),
        "scale": _scale(rng, shape, form, 1 / _FP8_SPREAD),
        "block": block_of(form),
        "dtype": rng.choice((None, *FLOATS)),
    }
    return Call("dequantize", shape, keywords)


def _maybe_floats(rng, shape, usual=None):
    """Mostly of the `usual` dtype, if there is one."""
    dtype = usual if usual and rng.random() < 0.8 else rng.choice(FLOATS)
    return _values(rng, shape, dtype) if rng.random() < 0.7 else None


def _other_weight(rng, keywords, n):
    """A weight, scale and bias that suit the keywords of a dense product."""
    w, scale = keywords["w"], keywords["w_scale"]
    shape, form = (n, w.shape[1]), scale and (keywords["w_block"] or rng.choice(("row", "tensor")))
    scale = scale and _scale(rng, shape, form, scale.values.around)
    return _values(rng, shape, w.dtype, form), scale, _maybe_floats(rng, (n,))


def _multi(rng, _):
    dense = _dense(rng, None)
    m, n, k = dense.sizes
    heights = [n, *(_sizes(rng, None)[1] for _ in range(rng.randint(0, 3)))]
    weights = zip(*(_other_weight(rng, dense.keywords, n) for n in heights), strict=True)
    lists = dict(zip(("w", "w_scale", "bias"), map(list, weights), strict=True))
    return Call("fp8_multi_mm", (m, sum(heights), k), dense.keywords | lists)


def _fp8_result(rng, prefix=""):
    if rng.random() < 0.15:
        return {prefix + "scale": _scale(rng, (), "tensor", 1 / _FP8_SPREAD)}
    options = block_of(_form(rng, only_rows=True)), *_rule(rng)
    names = (prefix + name for name in ("block", "pow2", "amax_limit"))
    return dict(zip(names, options, strict=True))


def _fused(rng, _):
    dense = _dense(rng, None)
    keywords, n = dense.keywords | {"activation": rng.choice(list(ACTIVATIONS))}, dense.sizes[1]
    gate = rng.choice((None, "apart", "merged" if n % 2 == 0 else "apart"))
    if gate == "apart":
        keywords |= zip(("up", "up_scale", "up_bias"), _other_weight(rng, keywords, n), strict=True)
    elif gate == "merged":
        keywords["merged"], n = True, n // 2
    if gate and (keywords["out_dtype"] or keywords["x"].dtype) == F16:
        keywords["out_dtype"] = BF16  # a product of two products would overflow
    keywords["residual"] = _maybe_floats(rng, (*keywords["x"].shape[:-1], n))
    if rng.random() < 0.5:
        return Call("fp8_fused_mm", dense.sizes, keywords)
    return Call("fp8_fused_mm_quantize", dense.sizes, keywords | _fp8_result(rng, "out_"))


def _norm(rng, _):
    shape, dtype = _shape_and_form(rng)[0], rng.choice((BF16, *FLOATS))
    affine = shape[-1:], *[(shape[0], 1, shape[-1])] * (len(shape) == 3)
    keywords = {
        "x": _values(rng, shape, dtype),
        "weight": (weight := _maybe_floats(rng, rng.choice(affine))),
        "bias": _maybe_floats(rng, rng.choice(affine)),
        "residual": _maybe_floats(rng, shape, dtype),
        "norm": rng.choice(("rms", "layer")),
        "eps": rng.choice((1e-6, 1.0)),
        "weight_offset": rng.choice((0.0, 1.0)) if weight else 0.0,
    }
    return Call("norm_quantize", shape, keywords | _fp8_result(rng))


def _gate(rng, _):
    shape, dtype = _shape_and_form(rng)[0], rng.choice((BF16, *FLOATS))
    keywords = {"gate": _values(rng, shape, dtype), "up": _maybe_floats(rng, shape, dtype)}
    keywords["activation"] = rng.choice(list(ACTIVATIONS))
    return Call("gated_quantize", shape, keywords | _fp8_result(rng))
