"""scaled_mm against the function that it stands in for, wherever that one accepts the call."""

import math
from collections import Counter
from functools import cache
from itertools import product
from typing import NamedTuple

import pytest
import torch

import mirgemm
from support import reference
from support.data import BF16, E4M3, E5M2, F16, F32, FLOATS, FP8S, block_of, scale_shape, short_name

pytestmark = pytest.mark.cuda

DEVICE = "cuda"
FORMS = {"tensor": "tensor", "row": "row", "1x128": (1, 128), "128x128": (128, 128)}
RECIPES = [
    ("tensor", "tensor"),
    ("row", "row"),
    ("1x128", "128x128"),
    ("128x128", "1x128"),
    ("1x128", "1x128"),
]
FORMATS = list(product(FP8S, FP8S))
OUT_DTYPES = (None, *FLOATS, *FP8S)
LARGEST_BIAS = 2


class Case(NamedTuple):
    shape: tuple[int, int, int]  # M, N, K
    recipe: tuple[str, str]
    formats: tuple[torch.dtype, torch.dtype] = (E4M3, E4M3)
    out_dtype: torch.dtype | None = BF16
    bias: torch.dtype | None = None
    fast: bool = False
    scale_result: bool = False
    out: bool = False
    extreme: bool = False  # results beyond FP8's range, infinities and NaN


@pytest.fixture(autouse=True)
def _needs_the_original():
    if torch.cuda.get_device_capability() != (9, 0) or not torch.__version__.startswith("2.11."):
        pytest.skip("scaled_mm follows PyTorch 2.11 on Hopper")


def integers(low, high, shape):
    return torch.randint(low, high + 1, shape, device=DEVICE).float()


@cache
def operand(side, rows, k, form, dtype, extreme):
    """Values `[rows, k]` and their scale, in the layout that PyTorch demands.

    They have so few bits that sums are exact in any order, and only the last rounding is left.
    """
    values = integers(-2, 2, (rows, k))
    scale = integers(4, 15, scale_shape((rows, k), FORMS[form])) / 32
    if form == "1x128":
        scale = scale.t().contiguous().t()
    if extreme:
        scale *= 256
        if side == "a":
            values[0, 0] = math.nan
            values[1, 0] = math.inf if dtype == E5M2 else 448
    return values.to(dtype), scale


@cache
def bias_of(n, dtype):
    return None if dtype is None else (integers(-8, 8, (n,)) * LARGEST_BIAS / 8).to(dtype)


def operands(case):
    m, n, k = case.shape
    a, scale_a = operand("a", m, k, case.recipe[0], case.formats[0], case.extreme)
    b, scale_b = operand("b", n, k, case.recipe[1], case.formats[1], case.extreme)
    return a, b, scale_a, scale_b, bias_of(n, case.bias)


def outcome(function, case):
    """The result, or the error with which the function refused."""
    a, b, scale_a, scale_b, bias = operands(case)
    options = {"bias": bias, "use_fast_accum": case.fast}
    if case.scale_result:
        # PyTorch 2.11 fails to apply it to an FP8 result, which 2.9 and its later fix do.
        is_applied = case.out_dtype not in FLOATS
        options["scale_result"] = a.new_full((), 1 if is_applied else 0.25, dtype=F32)
    if case.out:
        options["out"] = a.new_empty(0, dtype=case.out_dtype)
    else:
        options["out_dtype"] = case.out_dtype
    try:
        result = function(a, b.t(), scale_a, scale_b.t(), **options)
    except (RuntimeError, ValueError) as error:
        return error
    return options.get("out", result)


def describe(result):
    if isinstance(result, Exception):
        return repr(result)[:160]
    return f"{short_name(result.dtype)} {list(result.shape)}, strides {result.stride()}"


def disagreement(case, ours, theirs):
    if describe(ours) != describe(theirs):
        return f"ours {describe(ours)}; theirs {describe(theirs)}"
    # One step of the result's dtype, also where the bias cancels most of a rounded product.
    step = max(torch.finfo(theirs.dtype).eps, 1e-4)
    ours, theirs = ours.float(), theirs.float()
    wrong = ~torch.isclose(ours, theirs, rtol=step, atol=step * LARGEST_BIAS, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    x_block, w_block = (block_of(FORMS[form]) for form in case.recipe)
    exact = reference.fp8_mm(*operands(case), x_block=x_block, w_block=w_block).exact
    return (
        f"{wrong.sum().item()} differ; at {at} ours {ours[at].item():g}, "
        f"theirs {theirs[at].item():g}, float64 {exact[at].item():g}"
    )


def label(case):
    flags = [name for name, value in case._asdict().items() if value is True]
    return short_name(" ".join(map(str, [*case[:4], f"bias={case.bias}", *flags])))


def compare(cases, *, at_least):
    """Fails with every case that disagrees, or if PyTorch took too few of a recipe to tell."""
    accepted, refusals, failures = Counter(), Counter(), []
    for case in cases:
        theirs = outcome(torch._scaled_mm, case)
        if isinstance(theirs, Exception):
            refusals[str(theirs)[:60]] += 1
            continue
        accepted[case.recipe] += 1
        if found := disagreement(case, outcome(mirgemm.scaled_mm, case), theirs):
            failures.append(f"{label(case)}: {found}")

    print(f"PyTorch accepted {dict(accepted)} and refused {dict(refusals)}")
    for recipe in sorted({case.recipe for case in cases} & set(RECIPES)):
        if accepted[recipe] < at_least:
            failures.append(f"PyTorch accepted {accepted[recipe]} of {recipe}, not {at_least}")
    if failures:
        pytest.fail("\n".join([f"{len(failures)} failures", *failures]), pytrace=False)


@pytest.mark.parametrize("recipe", RECIPES, ids="-".join)
def test_every_dtype_and_option(recipe):
    # Both shapes have four blocks along K: see the last test. The second has partial blocks.
    shapes = [(256, 384, 512), (132, 272, 400)]
    flags = (False, True)
    grid = product(shapes, [recipe], FORMATS, OUT_DTYPES, (None, *FLOATS), flags, flags)
    compare([Case(*values) for values in grid], at_least=12)


def test_shapes_that_fit_several_recipes():
    shapes = [(1, 16, 128), (16, 16, 16), (128, 128, 128), (1, 256, 512), (4, 16, 512)]
    grid = product(shapes, product(FORMS, FORMS), (None, BF16))
    compare([Case(shape, recipe, bias=bias) for shape, recipe, bias in grid], at_least=2)


def test_empty_sizes():
    shapes = [(0, 32, 512), (16, 0, 512), (16, 32, 0)]
    grid = product(shapes, product(FORMS, FORMS), [(E4M3, E4M3)], (None, BF16), (None, BF16))
    cases = [Case(*values) for values in grid]
    # For an empty sum, PyTorch drops the bias on a GPU, though not on a CPU.
    compare([case for case in cases if case.shape[2] or case.bias is None], at_least=4)


def test_out():
    grid = product([(256, 384, 512)], RECIPES, FORMATS, OUT_DTYPES)
    compare([Case(*values, out=True) for values in grid], at_least=2)


def test_overflow_and_nan():
    grid = product([(256, 384, 512)], RECIPES, FORMATS, (BF16, F16, *FP8S))
    compare([Case(*values, extreme=True) for values in grid], at_least=1)


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="cuBLAS reads 128×128 scales as if padded to four blocks along K; PyTorch does not pad",
)
def test_a_count_of_blocks_along_k_that_is_no_multiple_of_four():
    case = Case((256, 384, 640), ("1x128", "128x128"))
    ours, theirs = (outcome(function, case) for function in (mirgemm.scaled_mm, torch._scaled_mm))
    if describe(ours) != describe(theirs):
        pytest.fail(disagreement(case, ours, theirs))
    assert disagreement(case, ours, theirs) is None
