"""The operators for training in plain PyTorch. Nothing here may call mirgemm."""

from itertools import accumulate, pairwise

import torch
from torch.nn.functional import pad, silu

from support import reference
from support.checks import assert_same_bits, assert_within, element_bounds
from support.data import BF16, E4M3, F32

STEP = 128
WANTED = [{}, {"as_is": False}, {"transposed": False}]  # results of quantize_dual
GROUP, SQUARE = (1, STEP), (STEP, STEP)
_DUAL_OPTIONS = "block", "offsets", "per_tensor", "transposed"


def _padded(x, multiple):
    return pad(x, (0, -x.shape[-1] % multiple))


def quantize_dual(x, block=None, scale=None, offsets=None, index=None, **options):
    x = x.float()
    if index is not None:
        x = pad(x, (0, 0, 0, 1))[index.where((index >= 0) & (index < len(x)), len(x))]
    q, cells = reference.quantize(
        _padded(x, 16), block, scale, per_tensor=options.get("per_tensor", False)
    )
    scale = cells if cells.dim() == 0 else None
    if offsets is None:
        q_t, cells_t = reference.quantize(_padded(x.mT, 16), block, scale)
    else:
        q_t, cells_t = _transposed_by_expert(x, block, scale, offsets)
    if not options.get("as_is", True):
        q, cells = q.new_empty(0), cells.new_empty(0)
    if not options.get("transposed", True):
        q_t, cells_t = q.new_empty(0), cells.new_empty(0)
    return q, cells, q_t, cells_t


def _transposed_by_expert(x, block, scale, offsets):
    parts = [_padded(x[rows].T, STEP) for rows in reference.expert_rows(offsets, len(x))]
    columns = (len(x) + len(offsets) * (STEP - 1)) // STEP * STEP
    rest = x.new_zeros(x.shape[1], columns - sum(part.shape[1] for part in parts))
    if block is not None or scale is not None:
        return reference.quantize(torch.cat([*parts, rest], 1), block, scale)
    codes, scales = zip(*map(reference.quantize, [*parts, rest]), strict=True)
    codes = torch.cat([each.view(torch.uint8) for each in codes], 1).view(E4M3)
    return codes, torch.stack(scales[:-1])


def fp8_wgrad(grad_t, x_t, grad_scale, x_scale, offsets=None, block=None, **_options):
    def product(columns, expert):
        grad, x = (
            reference.dequantize(
                codes, scale[expert] if scale.dim() == 3 else scale, block, dtype=F32
            )
            for codes, scale in ((grad_t, grad_scale), (x_t, x_scale))
        )
        return reference.fp8_mm(grad[:, columns], x[:, columns])

    if offsets is None:
        return product(slice(None), 0)
    counts = (rows.stop - rows.start for rows in reference.expert_rows(offsets, x_t.shape[1]))
    bounds = pairwise(accumulate((count + -count % STEP for count in counts), initial=0))
    products = [product(slice(*each), expert) for expert, each in enumerate(bounds)]
    return reference.Product(*map(torch.stack, zip(*products, strict=True)))


def check_quantize_dual(results, arguments):
    for actual, expected in zip(results, quantize_dual(**arguments), strict=True):
        assert_same_bits(actual, expected)


def check_fp8_wgrad(results, arguments):
    (y,), product = results, fp8_wgrad(**arguments)
    dtype = arguments.get("out_dtype") or BF16
    assert (y.shape, y.dtype, y.is_contiguous()) == (product.exact.shape, dtype, True)
    assert_within(y, product.exact, element_bounds(product, dtype, bounds_of=F32))


def _assert_near_dual(results, values, arguments):
    """An exponential's last bits may tip a rounding either way."""
    limits, block = torch.finfo(arguments["gate"].dtype), arguments.get("block")
    options = {name: arguments[name] for name in _DUAL_OPTIONS if name in arguments}
    expected = quantize_dual(values, **options)
    # The slope of silu has a root, near which float32's error is not small beside it.
    floor = 1e-4 if "grad" in arguments else limits.smallest_normal
    for scale, wanted in zip(results[1::2], expected[1::2], strict=True):
        assert scale.shape == wanted.shape
        assert_within(scale, wanted.double(), wanted * limits.eps + floor / 448)
    assert [q.shape for q in results[::2]] == [q.shape for q in expected[::2]]

    def check(q, scale, x):
        assert not q.view(torch.uint8)[:, x.shape[1] :].any()
        x, ones = pad(x, (0, q.shape[1] - x.shape[1])), torch.ones(q.shape, device=q.device)
        subnormal_step = reference.dequantize(ones, scale, block, dtype=F32) * 2**-9
        bounds = x.abs() * (2**-4 + limits.eps) + subnormal_step / 2 + floor
        assert_within(reference.dequantize(q, scale, block, dtype=F32), x, bounds)

    (q, scale, q_t, scale_t), offsets = results, arguments.get("offsets")
    check(q, scale, values)
    if not arguments.get("transposed", True):
        return
    if offsets is None:
        check(q_t, scale_t, values.T)
        return
    first = 0
    for expert, rows in enumerate(reference.expert_rows(offsets, len(values))):
        steps = slice(first, first := first + -(-len(values[rows]) // STEP))
        own = scale_t[:, steps] if block else scale_t[expert] if scale_t.dim() else scale_t
        check(q_t[:, steps.start * STEP : steps.stop * STEP], own, values[rows].T)
    assert not q_t.view(torch.uint8)[:, first * STEP :].any()


def _check_recomputed(q_t, scale_t, value, arguments):
    if not arguments.get("recomputes"):
        assert q_t.shape == scale_t.shape == (0,)
        return
    forward = {name: each for name, each in arguments.items() if name != "grad"}
    forward["transposed"] = True
    options = {name: forward[name] for name in _DUAL_OPTIONS if name in forward}
    _assert_near_dual((*quantize_dual(value, **options)[:2], q_t, scale_t), value, forward)


def check_swiglu(results, arguments):
    """Of the value, of the two gradients, or of those merged."""
    gate, up = (arguments[name].double().requires_grad_() for name in ("gate", "up"))
    weights = arguments.get("row_weights")
    weights = (gate.new_ones(len(gate)) if weights is None else weights.double()).requires_grad_()
    exact = [silu(gate) * up * weights[:, None]]
    value = exact[0].detach()
    if "grad" in arguments:
        grad = arguments["grad"].double()
        *exact, of_weights = torch.autograd.grad(exact, (gate, up, weights), grad)
    if len(results) == 7:
        *results, ours, value_t, value_scale = results
        _check_recomputed(value_t, value_scale, value, arguments)
        assert (ours.shape, ours.dtype) == (weights.shape, F32)
        terms = (silu(gate) * up * grad).detach().abs().sum(1)
        assert_within(ours, of_weights, terms * 2**-16 + 1e-30)
        exact = [torch.cat([_padded(each, STEP) for each in exact], 1)]
    assert len(results) == 4 * len(exact)
    for index, values in enumerate(exact):
        _assert_near_dual(results[4 * index : 4 * index + 4], values.detach(), arguments)


CHECKS = {
    "quantize_dual": check_quantize_dual,
    "swiglu_quantize_dual": check_swiglu,
    "swiglu_grad_quantize_dual": check_swiglu,
    "merged_swiglu_grad_quantize_dual": check_swiglu,
    "fp8_wgrad": check_fp8_wgrad,
}
