"""Comparisons whose failures say where the wrong elements lie."""

import torch

from support.data import BF16, F16, F32, bits

# The documented limits on ‖y - ref‖ / ‖ref‖, for normal and for all-positive data.
NORM_BOUNDS = {F32: (3e-4, 1e-3), F16: (6e-4, 1.2e-3), BF16: (3.5e-3, 3.5e-3)}
NORM_BOUND_OUTPUTS = 1024
GRADIENT_BOUNDS = {BF16: 6e-3, F16: 6e-4, F32: 1e-5}


def _runs(indices, limit=8):
    """Spells sorted indices as ranges, which shows the tile or the edge that went wrong."""
    breaks = (indices.diff() > 1).nonzero().flatten()[:limit]
    firsts = [indices[0].item(), *indices[breaks + 1].tolist()]
    lasts = [*indices[breaks].tolist(), indices[-1].item()]
    runs = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    return ", ".join(runs[:limit]) + (f" ... {lasts[-1]}" if len(runs) > limit else "")


def _describe(wrong, actual, expected):
    wrong, actual, expected = (
        torch.atleast_2d(tensor).flatten(0, -2) for tensor in (wrong, actual, expected)
    )
    rows, cols = (wrong.any(dim).nonzero().flatten() for dim in (1, 0))
    first = rows[0].item(), wrong[rows[0]].nonzero()[0].item()
    return (
        f"{wrong.sum().item()} of {tuple(wrong.shape)} elements are wrong "
        f"({(wrong & actual.isnan()).sum().item()} NaN), in rows {_runs(rows)} and columns "
        f"{_runs(cols)}; {first} is {actual[first].item():.8g}, not {expected[first].item():.8g}"
    )


def assert_within(y, exact, each, norm=None):
    """Holds each element's error to `each`, and the norm of them all to `norm`.

    The norm alone would let one wrong element in a million pass.
    """
    error = (y.double() - exact).abs()
    wrong = ~(error <= each)
    failed = wrong.any() if norm is None else wrong.any() | ~(error.norm() <= norm)
    if not failed:  # the one wait for a GPU, which is slow while several processes share it
        return
    if wrong.any():
        raise AssertionError(_describe(wrong, y, exact))
    found, bound = ((value / exact.norm()).item() for value in (error.norm(), norm))
    raise AssertionError(f"the error's norm is {found:.3g}, above {bound:.3g}")


def element_bounds(product, dtype, *, positive=False, bounds_of=None):
    """How far each element of fp8_mm's y may be from the exact one."""
    # FP8 tensor cores truncate to 14 bits, and those errors add up where all terms have one sign.
    summation = 2**-9 if positive else 2**-10
    operands = 2 * 2**-8 if (bounds_of or dtype) == BF16 else 0  # both may be rounded to bfloat16
    limits = torch.finfo(dtype)
    rounding = product.exact.abs().clamp(min=limits.smallest_normal) * (limits.eps / 2)
    return (summation + operands) * product.magnitude + rounding


def assert_accurate(y, product, *, positive=False, bounds_of=None):
    """Holds fp8_mm's y to the documented norm bound, and each element to a bound of its own."""
    exact = product.exact
    assert y.shape == exact.shape
    assert y.is_contiguous()
    grade = bounds_of or y.dtype
    norm = NORM_BOUNDS[grade][positive] * exact.norm() if y.numel() >= NORM_BOUND_OUTPUTS else None
    each = element_bounds(product, y.dtype, positive=positive, bounds_of=bounds_of)
    assert_within(y, exact, each, norm)


def assert_near(actual, exact, bound=None):
    """Holds the norm of a gradient's error to its bound."""
    assert actual.shape == exact.shape
    error = (actual.double() - exact.double()).norm()
    assert error <= (bound or GRADIENT_BOUNDS[actual.dtype]) * exact.double().norm()


def assert_same_bits(actual, expected):
    """A float NaN may have any payload. An FP8 one may not."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    wrong = bits(actual) != bits(expected)
    if actual.itemsize > 1:
        wrong &= ~(actual.isnan() & expected.isnan())
    if wrong.any():
        raise AssertionError(_describe(wrong, actual.float(), expected.float()))


def check_each(cases, check, title=""):
    """Runs `check` on every case and reports all that fail, since their pattern is the best clue.

    One pytest item for each pair of kernel and case would cost more than the checks themselves.
    """
    assert cases
    failures = []
    for case in cases:
        try:
            check(case)
        except AssertionError as failure:
            failures.append(f"{case}\n    {failure}")
        except RuntimeError as error:
            raise RuntimeError("\n".join([title, *failures, f"{case}\n    {error}"])) from error
    if failures:
        heading = f"{title} {len(failures)} of {len(cases)} cases failed".lstrip()
        raise AssertionError("\n".join([heading, *failures[:12]]))
