"""Hypothesis strategies for calls of every operator, with sketches in place of tensors."""

import torch
from hypothesis import strategies as st

from support.data import E4M3, E8M0, FLOATS, FP8S, LAYOUTS, SCALE_DTYPES, block_of, scale_shape
from support.samples import OPERATORS
from support.sketch import Sketch
from support.wgrad import WANTED

ACT_QUANTS = ("none", "token", "group", "tensor", "static")
ACCUMS = ("precise", "fast", "invariant")
PRECISIONS = ("fp32", "tf32")
ACTIVATIONS = ("none", "silu", "gelu", "gelu_tanh")
GATES = ("halves", "interleaved", "none")
NORMS = ("rms", "layer")

one = st.sampled_from
sizes = one([3, 0, 1, 2, 5, 16, 130])
limits = one([None, 2.0, float("inf")])


def shapes(min_rank=1):
    # Only the last two sizes may be large.
    leading = st.lists(one([2, 0, 1, 3]), max_size=2)
    last = st.lists(sizes, min_size=min_rank, max_size=2)
    return st.builds(lambda a, b: (*a, *b) if len(b) == 2 else tuple(b), leading, last)


def tensors(shape, dtypes):
    return st.builds(Sketch, st.just(shape), one(dtypes), one(LAYOUTS))


def blocks(tall):
    return st.tuples(one([1, 2, 128] if tall else [1]), one([1, 4, 128]))


@st.composite
def scales(draw, shape, tall=True, *, of_experts=False):
    """A scale in any form and spelling, and its block."""
    forms = [None, "tensor", "row", *["expert"] * of_experts]
    form = draw(one(forms) | blocks(tall and len(shape) > 1))
    if form is None:
        return None, None
    spellings = {
        "tensor": [(), (1,), (1, 1, 1)],
        "row": [shape[:-1], (*shape[:-1], 1)],
        "expert": [shape[:1], (shape[0], 1, 1)],
    }
    cells = draw(one(spellings.get(form, [scale_shape(shape, form)])))
    return draw(tensors(cells, SCALE_DTYPES)), block_of(form)


# A sketch holds zeros, and such offsets suit any number of rows.
def offsets(experts):
    return tensors((experts,), (torch.int32, torch.int64))


@st.composite
def _weight(draw, shape, dtypes=FP8S):
    """A 3-D one comes with offsets."""
    of_experts = len(shape) == 3
    scale, block = draw(scales(shape, of_experts=of_experts))
    return {
        "w": draw(tensors(shape, dtypes)),
        **({"offsets": draw(offsets(shape[0]))} if of_experts else {}),
        "w_scale": scale,
        "w_block": block,
        "w_scale_divides": scale is not None and draw(st.booleans()),
    }


@st.composite
def _rows_and_experts(draw, grouped):
    """The shape of x, and the sizes that w has before its N and K."""
    if grouped:
        return (draw(sizes), draw(sizes)), (draw(one([3, 0, 1, 5])),)
    return draw(shapes()), ()


@st.composite
def _fp8_mm(draw, *, grouped=False):
    shape, experts = draw(_rows_and_experts(grouped))
    n, mode = draw(sizes), draw(one(["fp8", "fp8", *ACT_QUANTS]))
    call = {
        "x": draw(tensors(shape, FP8S if mode == "fp8" else FLOATS)),
        **draw(_weight((*experts, n, shape[-1]), FP8S if mode in ("fp8", "none") else [E4M3])),
        "bias": draw(st.none() | tensors((*experts, n), FLOATS)),
        "out_dtype": draw(one([None, *FLOATS])),
        "accum": draw(one(ACCUMS[:2] if mode == "tensor" else ACCUMS)),
    }
    if mode == "fp8":
        call["x_scale"], call["x_block"] = draw(scales(shape, tall=len(shape) == 2))
        return call
    if mode == "static":
        call["x_scale"] = draw(tensors(draw(one([experts, (1, 1)])), SCALE_DTYPES))
    elif mode != "none":
        call |= {"act_pow2": draw(st.booleans()), "act_amax_limit": draw(limits)}
    if mode == "group":
        call["x_block"] = draw(st.none() | blocks(tall=False))
    return call | {"act_quant": mode}


def _maybe_floats(shape):
    return st.none() | tensors(shape, FLOATS)


@st.composite
def _other_weight(draw, call, n):
    """A weight, scale and bias that suit the options of a call of fp8_mm."""
    shape, scale = (n, call["w"].shape[1]), call["w_scale"]
    if scale is not None:
        cells = scale_shape(shape, call["w_block"] or draw(one(["row", "tensor"])))
        scale = draw(tensors(cells, SCALE_DTYPES))
    return draw(tensors(shape, [call["w"].dtype])), scale, draw(_maybe_floats((n,)))


@st.composite
def _fp8_multi_mm(draw):
    call = draw(_fp8_mm())
    weights = [draw(_other_weight(call, n)) for n in draw(st.lists(sizes, min_size=1, max_size=3))]
    w, w_scale, bias = map(list, zip(*weights, strict=True))
    lists = {"w": w, "w_scale": w_scale if any(w_scale) else [], "bias": draw(one([bias, []]))}
    return {"x_scale": None} | call | lists


@st.composite
def _fp8_result(draw, prefix=""):
    if draw(one([False, False, True])):
        return {prefix + "scale": draw(tensors(draw(one([(), (1, 1)])), SCALE_DTYPES))}
    options = {"block": st.none() | blocks(tall=False), "pow2": st.booleans(), "amax_limit": limits}
    return {prefix + name: draw(values) for name, values in options.items()}


@st.composite
def _fp8_fused_mm(draw, *, quantizes=False):
    call = draw(_fp8_mm())
    n = call["w"].shape[0]
    if draw(st.booleans()):
        call |= zip(("up", "up_scale", "up_bias"), draw(_other_weight(call, n)), strict=True)
    elif n % 2 == 0 and draw(st.booleans()):
        call["merged"], n = True, n // 2
    call["residual"] = draw(_maybe_floats((*call["x"].shape[:-1], n)))
    call["activation"] = draw(one(ACTIVATIONS))
    return call | draw(_fp8_result("out_")) if quantizes else call


@st.composite
def _fp8_experts(draw):
    tokens, hidden, width = draw(sizes), draw(sizes), draw(sizes.filter(bool))
    experts, choices = draw(one([3, 0, 1, 5])), (tokens, draw(one([2, 0, 1])))
    mode, gate = draw(one(ACT_QUANTS)), draw(one(GATES))
    call = {
        "x": draw(tensors((tokens, hidden), FLOATS)),
        "top_k_ids": draw(tensors(choices, (torch.int32, torch.int64))),
        "top_k_weights": draw(tensors(choices, FLOATS)),
        "expert_map": draw(st.none() | sizes.flatmap(offsets)),
        "act_quant": mode,
        "accum": draw(one(ACCUMS[:2] if mode == "tensor" else ACCUMS)),
        "activation": draw(one(ACTIVATIONS)),
        "gate": gate,
        "limit": None if gate == "none" else draw(limits),
        "weights_on_input": draw(st.booleans()),
    }
    rows = width if gate == "none" else 2 * width
    for name, shape in ("gate_up", (experts, rows, hidden)), ("down", (experts, hidden, width)):
        call[name] = draw(tensors(shape, FP8S if mode == "none" else [E4M3]))
        call[f"{name}_scale"], call[f"{name}_block"] = draw(scales(shape, of_experts=True))
        call[f"{name}_bias"] = draw(_maybe_floats(shape[:2]))
        if mode == "static":
            call[f"{name}_input_scale"] = draw(tensors(draw(one([(experts,), ()])), SCALE_DTYPES))
    return call


@st.composite
def _norm_quantize(draw):
    shape = draw(shapes())
    affine = one([shape[-1:], *[(shape[0], 1, shape[-1])] * (len(shape) == 3)])
    weight, bias = (draw(affine.flatmap(_maybe_floats)) for _ in range(2))
    return draw(_fp8_result()) | {
        "x": draw(tensors(shape, FLOATS)),
        "weight": weight,
        "bias": bias,
        "residual": draw(_maybe_floats(shape)),
        "norm": draw(one(NORMS)),
        "eps": draw(one([1e-5, 0.0])),
        "weight_offset": 0.0 if weight is None else draw(one([0.0, 1.0])),
    }


@st.composite
def _gated_quantize(draw):
    shape = draw(shapes())
    call = {"gate": draw(tensors(shape, FLOATS)), "up": draw(_maybe_floats(shape))}
    return call | {"activation": draw(one(ACTIVATIONS))} | draw(_fp8_result())


@st.composite
def _quantize(draw):
    shape = draw(shapes())
    scale, block = draw(scales(shape))
    call = {"x": draw(tensors(shape, FLOATS)), "block": block, "dtype": draw(one([None, *FP8S]))}
    if scale is not None and draw(st.booleans()):
        return call | {"scale": scale}
    per_tensor = block is None and draw(st.booleans())
    return call | {
        "per_tensor": per_tensor,
        "pow2": draw(st.booleans()),
        "amax_limit": draw(limits),
    }


@st.composite
def _quantize_dual(draw):
    shape = draw(shapes(min_rank=2))[-3:]
    call = {"x": draw(tensors(shape, FLOATS)), **draw(one(WANTED))}
    if len(shape) == 2:
        call["offsets"] = draw(st.none() | one([3, 1, 5]).flatmap(offsets))
        call["index"] = draw(st.none() | tensors((draw(sizes),), [torch.int64]))
    forms = [{}, {"block": (1, 128)}, {"per_tensor": True}, {"scale": Sketch(())}]
    return call | draw(one(forms if call.get("offsets") else [*forms, {"block": (128, 128)}]))


@st.composite
def _swiglu(draw, *names, is_routed=True):
    shape, dtype = (draw(sizes), draw(sizes)), draw(one([torch.bfloat16, torch.float16]))
    call = {name: draw(tensors(shape, [dtype])) for name in names}
    if is_routed:
        call["offsets"] = draw(st.none() | one([3, 1, 5]).flatmap(offsets))
        call["row_weights"] = draw(st.none() | tensors(shape[:1], FLOATS))
    if is_routed and "grad" in names:
        call["recomputes"] = draw(st.booleans())
    forms = [{}, {"block": (1, 128)}, {"per_tensor": True}, {"transposed": False}]
    return call | draw(one(forms if call.get("offsets") else [*forms, {"block": (128, 128)}]))


@st.composite
def _fp8_wgrad(draw):
    t, experts, block = draw(sizes), draw(one([(), (3,), (1,)])), draw(one([None, (1, 128)]))
    call = {"offsets": draw(offsets(*experts)) if experts else None, "block": block}
    for name in "grad", "x":
        shape = draw(sizes), t
        cells = scale_shape(shape, block) if block else draw(one([(*experts, shape[0], 1), ()]))
        call[f"{name}_t"] = draw(tensors(shape, [E4M3]))
        call[f"{name}_scale"] = draw(tensors(cells, [torch.float32]))
    return call | {"out_dtype": draw(one([None, *FLOATS]))}


@st.composite
def _dequantize(draw):
    shape = draw(shapes())
    scale, block = draw(scales(shape))
    dtype = draw(one([None, *FLOATS]))
    return {"q": draw(tensors(shape, FP8S)), "scale": scale, "block": block, "dtype": dtype}


@st.composite
def _tiled_mm(draw):
    shape, dtype = draw(shapes(min_rank=2)), draw(one(FLOATS))
    leading = draw(one([(), shape[:-2]]))
    return {
        "a": draw(tensors(shape, [dtype])),
        "b": draw(tensors((*leading, draw(sizes), shape[-1]), [dtype])),
        "precision": draw(one(PRECISIONS)),
        "out_dtype": draw(one([None, *FLOATS])),
    }


@st.composite
def _grad_x(draw, *, grouped=False):
    shape, experts = draw(_rows_and_experts(grouped))
    weight = draw(_weight((*experts, shape[-1], draw(sizes))))
    return {"grad": draw(tensors(shape, FLOATS)), **weight, "dtype": draw(one(FLOATS))}


@st.composite
def _sum_by_expert(draw):
    shape, (experts,) = draw(_rows_and_experts(grouped=True))
    rows, dtype = draw(tensors(shape, FLOATS)), draw(one(FLOATS))
    return {"rows": rows, "offsets": draw(offsets(experts)), "dtype": dtype}


@st.composite
def _combine(draw):
    rows, places = st.tuples(sizes, sizes), st.tuples(sizes, sizes)
    return {
        "rows": draw(tensors(draw(rows), FLOATS)),
        "places": draw(tensors(draw(places), (torch.int32,))),
    }


GOOD_CALLS = {
    "fp8_mm": _fp8_mm(),
    "fp8_grouped_mm": _fp8_mm(grouped=True),
    "fp8_experts": _fp8_experts(),
    "fp8_multi_mm": _fp8_multi_mm(),
    "fp8_fused_mm": _fp8_fused_mm(),
    "fp8_fused_mm_quantize": _fp8_fused_mm(quantizes=True),
    "norm_quantize": _norm_quantize(),
    "gated_quantize": _gated_quantize(),
    "quantize": _quantize(),
    "quantize_dual": _quantize_dual(),
    "swiglu_quantize_dual": _swiglu("gate", "up"),
    "swiglu_grad_quantize_dual": _swiglu("grad", "gate", "up", is_routed=False),
    "merged_swiglu_grad_quantize_dual": _swiglu("grad", "gate", "up"),
    "fp8_wgrad": _fp8_wgrad(),
    "dequantize": _dequantize(),
    "tiled_mm": _tiled_mm(),
    "_fp8_mm_grad_x": _grad_x(),
    "_fp8_grouped_mm_grad_x": _grad_x(grouped=True),
    "_combine": _combine(),
    "_sum_by_expert": _sum_by_expert(),
}

_ANY_DTYPE = (*FLOATS, *FP8S, E8M0, torch.float64, torch.int32, torch.float8_e4m3fnuz)
_ANY_TENSOR = shapes(min_rank=0).flatmap(lambda shape: tensors(shape, _ANY_DTYPE))
_ANY_VALUE = {
    "Tensor": _ANY_TENSOR,
    "List[Tensor]": st.lists(_ANY_TENSOR, max_size=2),
    "List[Optional[Tensor]]": st.lists(st.none() | _ANY_TENSOR, max_size=2),
    "List[int]": blocks(tall=True) | st.lists(one([1, 4, 0, -1]), max_size=3),
    "ScalarType": one(_ANY_DTYPE),
    "bool": st.booleans(),
    "float": one([2.0, 0.0, -1.5, float("nan")]),
    "str": one([*ACT_QUANTS, *ACCUMS, *PRECISIONS, *ACTIVATIONS, *GATES, *NORMS, ""]),
}


def _near(sketch):
    """Sketches that differ in one respect, and so get past the checks on all others."""
    shape = sketch.shape
    others = [(1, *shape), (*shape, 1), shape[1:], shape[:-1], shape[::-1]]
    others += [(*shape[:d], size + 1, *shape[d + 1 :]) for d, size in enumerate(shape)]
    return one(
        [sketch._replace(shape=other) for other in others]
        + [sketch._replace(dtype=dtype) for dtype in _ANY_DTYPE]
    )


@st.composite
def doubtful_calls(draw, name):
    """A good call with one or two arguments changed to anything that the schema allows."""
    call = dict(draw(GOOD_CALLS[name]))
    types = {entry.name: str(entry.real_type) for entry in OPERATORS[name]._schema.arguments}
    for argument in draw(st.lists(one(list(types)), min_size=1, max_size=2)):
        kind, old = types[argument], call.get(argument)
        optional = kind.startswith("Optional[")
        values = _ANY_VALUE[kind[len("Optional[") : -1] if optional else kind]
        if isinstance(old, Sketch):
            values = _near(old) | values
        elif isinstance(old, list) and old and isinstance(old[-1], Sketch):
            values = _near(old[-1]).map(lambda last, old=old: [*old[:-1], last]) | values
        call[argument] = draw(values | st.none() if optional and old is not None else values)
    return call
