"""scaled_mm against float64, and the conventions that it takes from PyTorch."""

import inspect
import math
from itertools import product

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import mirgemm
from support import reference
from support.checks import assert_accurate, assert_same_bits, check_each
from support.data import (
    BF16,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    FLOATS,
    FP8S,
    LAYOUTS,
    arrange,
    block_of,
    normal,
    scales,
)

GROUP, BLOCK = (1, 128), (128, 128)
FORMS = ("tensor", "row", GROUP, BLOCK)
RECIPES = [("tensor", "tensor"), ("row", "row"), (GROUP, BLOCK), (BLOCK, GROUP), (GROUP, GROUP)]


def operands(m, n, k, forms=("row", "row"), device="cpu", dtypes=(E4M3, E4M3)):
    return (
        normal((m, k), dtypes[0], device),
        normal((n, k), dtypes[1], device).t(),
        scales((m, k), forms[0], device),
        scales((n, k), forms[1], device).t(),
    )


def exact(forms, a, b, scale_a, scale_b, bias=None):
    x_block, w_block = map(block_of, forms)
    return reference.fp8_mm(a, b.t(), scale_a, scale_b.t(), bias, x_block=x_block, w_block=w_block)


def test_signature_is_that_of_pytorch():
    *arguments, out = torch.ops.aten._scaled_mm.out._schema.arguments
    expected = [
        (
            # PyTorch's Python functions rename this argument.
            "input" if a.name == "self" else a.name,
            a.kwarg_only,
            a.default_value if a.has_default_value() else inspect.Parameter.empty,
        )
        for a in arguments
    ]
    parameters = inspect.signature(mirgemm.scaled_mm).parameters.values()
    actual = [(p.name, p.kind == p.KEYWORD_ONLY, p.default) for p in parameters]
    assert actual == [*expected, (out.name, out.kwarg_only, None)]


def test_infers_every_pair_of_forms(device):
    # In all but the first two, a scale's shape fits more than one form, or is square.
    shapes = [(131, 261, 300), (5, 3, 129), (1, 1, 1), (1, 130, 256), (130, 1, 100), (2, 2, 256)]

    def check(case):
        shape, forms = case
        arguments = *operands(*shape, forms, device), normal(shape[1], F32, device)
        assert_accurate(mirgemm.scaled_mm(*arguments, out_dtype=F32), exact(forms, *arguments))

    check_each(list(product(shapes, product(FORMS, FORMS))), check)


def test_any_format_goes_with_any_bias_and_float_result(device):
    def check(case):
        dtypes, bias_dtype, out_dtype = case
        forms = GROUP, BLOCK
        arguments = *operands(24, 136, 256, forms, device, dtypes), normal(136, bias_dtype, device)
        y = mirgemm.scaled_mm(*arguments, out_dtype=out_dtype)
        assert y.dtype == out_dtype
        assert_accurate(y, exact(forms, *arguments))

    check_each(list(product(product(FP8S, FP8S), FLOATS, FLOATS)), check)


def test_takes_any_layout(device):
    def check(case):
        forms, layout = case
        arguments = *operands(130, 140, 272, forms, device), normal(140, BF16, device)
        arguments = [arrange(tensor, layout) for tensor in arguments]
        assert_accurate(mirgemm.scaled_mm(*arguments, out_dtype=F32), exact(forms, *arguments))

    check_each(list(product(RECIPES, LAYOUTS)), check)


def test_only_the_element_count_of_a_bias_or_a_single_scale_matters():
    a, b, scale_a, scale_b = operands(4, 6, 32, ("tensor", "tensor"))
    bias = normal(6, BF16, "cpu")
    expected = mirgemm.scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=F32)
    for rank, bias_shape in (1, (1, 6)), (2, (6, 1)), (3, (2, 3)):
        single = [scale.view([1] * rank) for scale in (scale_a, scale_b)]
        y = mirgemm.scaled_mm(a, b, *single, bias.view(bias_shape), out_dtype=F32)
        assert_same_bits(y, expected)


@pytest.mark.parametrize("shape", [(0, 5, 200), (5, 0, 200), (5, 3, 0), (0, 0, 0)], ids=str)
def test_an_empty_sum_gives_the_bias(shape):
    m, n, _ = shape
    for forms, dtype in product(RECIPES, (BF16, E4M3)):
        y = mirgemm.scaled_mm(*operands(*shape, forms), torch.ones(n), out_dtype=dtype)
        assert_same_bits(y, torch.ones(m, n, dtype=dtype))


@pytest.mark.parametrize(("fast", "accum"), [(False, "precise"), (True, "fast")])
def test_use_fast_accum_selects_the_mode(monkeypatch, fast, accum):
    monkeypatch.setattr(mirgemm._scaled_mm, "fp8_mm", lambda *_, **options: options["accum"])
    assert mirgemm.scaled_mm(*operands(2, 2, 2), out_dtype=F32, use_fast_accum=fast) == accum


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_scale_result_leaves_a_float_result_alone_as_in_pytorch(dtype):
    arguments = operands(4, 6, 32)
    y = mirgemm.scaled_mm(*arguments, scale_result=torch.tensor(0.5), out_dtype=dtype)
    assert_same_bits(y, mirgemm.scaled_mm(*arguments, out_dtype=dtype))


@pytest.mark.parametrize("dtype", FP8S, ids=str)
class TestFp8Result:
    def test_is_the_default_and_is_rounded_once(self, device, dtype):
        arguments = operands(64, 64, 48, device=device, dtypes=(dtype, E4M3))
        expected = mirgemm.scaled_mm(*arguments, out_dtype=F32).to(dtype)
        assert_same_bits(mirgemm.scaled_mm(*arguments), expected)

    @pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)], ids=str)
    def test_is_multiplied_by_scale_result_after_the_bias(self, device, dtype, shape):
        factor = torch.full(shape, 0.3, device=device)
        for forms in RECIPES:
            arguments = *operands(8, 24, 256, forms, device), normal(24, F32, device)
            expected = (mirgemm.scaled_mm(*arguments, out_dtype=F32) * 0.3).to(dtype)
            assert_same_bits(mirgemm.scaled_mm(*arguments, factor, dtype), expected)
            out = torch.empty(0, dtype=dtype, device=device)
            assert_same_bits(mirgemm.scaled_mm(*arguments, factor, out=out), expected)

    @pytest.mark.parametrize("compiled", [False, True])
    @pytest.mark.usefixtures("fresh_compiler")
    def test_saturates_only_after_scale_result(self, device, dtype, compiled):
        a = torch.tensor([[1], [-448]], device=device).to(E4M3)
        scale, factor = (torch.tensor(value, device=device) for value in (2.0**16, 2.0**-24))
        run = mirgemm.scaled_mm
        run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
        y = run(a, a[:1], scale, scale, scale_result=factor, out_dtype=dtype)
        assert y.float().flatten().tolist() == [256, -torch.finfo(dtype).max]

    def test_saturates_and_keeps_nan(self, device, dtype):
        a = torch.tensor([[1], [-1], [0], [math.inf], [-math.inf], [math.nan]]).to(E5M2).to(device)
        scale = torch.tensor(1e3, device=device)
        y = mirgemm.scaled_mm(a, a[:1], scale, scale, out_dtype=dtype).float().flatten().tolist()
        limit = torch.finfo(dtype).max
        assert y[:-1] == [limit, -limit, 0, limit, -limit]
        assert math.isnan(y[-1])


class TestOut:
    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("dtype", [F16, E5M2], ids=str)
    def test_is_filled_and_sets_the_dtype(self, dtype):
        arguments = operands(4, 6, 32)
        expected = mirgemm.scaled_mm(*arguments, out_dtype=dtype)
        for out in torch.empty(4, 6), torch.empty(6, 4).t(), torch.empty(0):
            out = out.to(dtype)
            assert mirgemm.scaled_mm(*arguments, out=out) is out
            assert_same_bits(out, expected)

    def test_a_view_is_written_in_place(self):
        arguments, whole = operands(4, 6, 32), torch.zeros(4, 8)
        mirgemm.scaled_mm(*arguments, out_dtype=F32, out=whole[:, :6])
        expected = mirgemm.scaled_mm(*arguments, out_dtype=F32)
        assert_same_bits(whole, torch.nn.functional.pad(expected, (0, 2)))

    def test_resizing_one_with_elements_warns(self):
        with pytest.warns(UserWarning, match=r"out was resized from \[3\] to \[4, 6\]") as caught:
            out = mirgemm.scaled_mm(*operands(4, 6, 32), out=torch.empty(3))
        assert out.shape == (4, 6)
        assert caught[0].filename == __file__


@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
def test_runs_on_meta_tensors(dtype):
    for forms in RECIPES:
        arguments = [tensor.to("meta") for tensor in operands(130, 140, 272, forms)]
        y = mirgemm.scaled_mm(*arguments, out_dtype=dtype)
        assert y.is_meta
        assert (y.shape, y.stride(), y.dtype) == ((130, 140), (140, 1), dtype or E4M3)


# What to change in a valid call with M = 200, N = 130 and K = 300, and the message that follows.
# A tuple stands for a tensor: its shape and dtype.
MISTAKES = [
    ({"input": ([200, 300], BF16)}, "input must be float8_e4m3fn or float8_e5m2, got torch.bfl"),
    ({"mat2": ([300, 130], F32)}, "mat2 must be float8_e4m3fn or float8_e5m2, got torch.float32"),
    ({"input": ([1, 200, 300], E4M3)}, "input must be 2-D, got shape [1, 200, 300]"),
    ({"mat2": ([300], E4M3)}, "mat2 must be 2-D, got shape [300]"),
    ({"input": ([2**31, 300], E4M3)}, "input must have fewer than 2^31 rows and columns, got"),
    ({"mat2": ([300, 2**31], E4M3)}, "mat2 must have fewer than 2^31 rows and columns, got"),
    (
        {"mat2": ([130, 300], E4M3)},
        "mat2 must have shape [300, N] for input of shape [200, 300], got [130, 300]",
    ),
    ({"scale_a": 1.0}, "scale_a must be a tensor, got float"),
    ({"scale_b": None}, "scale_b must be a tensor, got NoneType"),
    ({"scale_a": ([], BF16)}, "scale_a must be float32, got torch.bfloat16"),
    ({"scale_b": ([3, 2], E8M0)}, "scale_b must be float32, got torch.float8_e8m0fnu"),
    (
        {"scale_a": ([200], F32)},
        "scale_a must have one element, or shape [200, 1] (by row), [200, 3] (1x128 blocks) or "
        "[2, 3] (128x128 blocks) for input of shape [200, 300], got [200]",
    ),
    (
        {"scale_b": ([2, 3], F32)},
        "scale_b must have one element, or shape [1, 130] (by column), [3, 130] (128x1 blocks) or "
        "[3, 2] (128x128 blocks) for mat2 of shape [300, 130], got [2, 3]",
    ),
    ({"scale_a": ([200, 5], F32)}, "scale_a must have one element, or shape"),
    ({"scale_b": ([130, 1], F32)}, "scale_b must have one element, or shape"),
    ({"scale_b": ([4, 2], F32)}, "scale_b must have one element, or shape"),
    ({"bias": ([130], E4M3)}, "bias must be bfloat16, float16 or float32, got torch.float8_e4m3fn"),
    (
        {"bias": ([200], BF16)},
        "bias must have 130 elements, one for each column of mat2, got shape [200]",
    ),
    ({"scale_result": ([], F16)}, "scale_result must be float32, got torch.float16"),
    ({"scale_result": ([2], F32)}, "scale_result must have one element, got shape [2]"),
    ({"out_dtype": torch.float64}, "out_dtype must be float8_e4m3fn, float8_e5m2, bfloat16, "),
    ({"out": ([200, 130], torch.int32)}, "out must be float8_e4m3fn, float8_e5m2, bfloat16, "),
    (
        {"out": ([200, 130], F16), "out_dtype": BF16},
        "out_dtype must be None or the dtype of out, torch.float16, got torch.bfloat16",
    ),
]
VALID = {
    "input": ([200, 300], E4M3),
    "mat2": ([300, 130], E4M3),
    "scale_a": ([], F32),
    "scale_b": ([], F32),
}


def build(call, device):
    return {
        name: torch.empty((), dtype=value[1], device=device).expand(value[0])
        if isinstance(value, tuple)
        else value
        for name, value in call.items()
    }


@pytest.mark.parametrize(("change", "message"), MISTAKES, ids=[str(c) for c, _ in MISTAKES])
def test_a_bad_call_is_refused_in_its_own_terms(change, message):
    def refusal(device):
        with pytest.raises(RuntimeError) as raised:
            mirgemm.scaled_mm(**build(VALID | change, device))
        return str(raised.value)

    real = refusal("cpu")
    assert real.startswith(f"mirgemm: {message}")
    assert refusal("meta") == real
    with FakeTensorMode():
        assert refusal("cpu") == real


@pytest.mark.parametrize("name", ["mat2", "scale_a", "scale_b", "bias", "scale_result", "out"])
def test_tensors_share_a_device(name):
    call = VALID | {"bias": ([130], F32), "scale_result": ([], F32), "out": ([0], F32)}
    with pytest.raises(RuntimeError, match=f"{name} must be on the device of input, cpu, got meta"):
        mirgemm.scaled_mm(**build(call, "cpu") | {name: build(call, "meta")[name]})


class TestCompiled:
    @pytest.fixture(autouse=True)
    def _fresh_compiler(self):
        torch.compiler.reset()

    @pytest.mark.parametrize("forms", RECIPES, ids=str)
    def test_one_graph_serves_every_m(self, forms):
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(mirgemm.scaled_mm, backend=counter, fullgraph=True, dynamic=True)
        # PyTorch itself guards on whether a grid of 128×128 blocks has one row.
        for m in (500, 129, 1024) if forms[0] == BLOCK else (500, 2, 128, 129):
            arguments = *operands(m, 136, 272, forms), normal(136, BF16, "cpu")
            assert_same_bits(compiled(*arguments), mirgemm.scaled_mm(*arguments))
        assert counter.frame_count == 1

    def test_inductor_takes_scales_of_different_ranks(self):
        a, b, scale_a, scale_b = operands(5, 7, 40, ("tensor", "tensor"))
        arguments = a, b, scale_a, scale_b.view(1), None, None, BF16
        compiled = torch.compile(mirgemm.scaled_mm, fullgraph=True)
        assert_same_bits(compiled(*arguments), mirgemm.scaled_mm(*arguments))

    def test_fills_out(self):
        arguments, out = operands(5, 7, 40), torch.empty(5, 7)
        torch.compile(mirgemm.scaled_mm, backend="aot_eager", fullgraph=True)(*arguments, out=out)
        assert_same_bits(out, mirgemm.scaled_mm(*arguments, out_dtype=F32))

    @pytest.mark.parametrize("form", ["tensor", "row", GROUP], ids=str)
    def test_m_may_depend_on_data(self, form):
        _, b, _, scale_b = operands(1, 136, 272, (form, form))

        def selected_rows(x):
            a, scale_a = mirgemm.quantize(
                x[x[:, 0] > 0], block_of(form), per_tensor=form == "tensor"
            )
            scale_a = scale_a.view(1, 1) if form == "tensor" else scale_a
            return mirgemm.scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16)

        x = normal((20, 272), BF16, "cpu")
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            y = torch.compile(selected_rows, backend="aot_eager", fullgraph=True)(x)
        assert_same_bits(y, selected_rows(x))

    @pytest.mark.parametrize("strict", [False, True])
    def test_exports_with_a_plain_dim(self, strict):
        class Product(torch.nn.Module):
            def forward(self, a, b, scale_a, scale_b):
                return mirgemm.scaled_mm(a, b, scale_a, scale_b)

        rows = {0: torch.export.Dim("m")}
        program = torch.export.export(
            Product(), operands(5, 7, 40), dynamic_shapes=(rows, None, rows, None), strict=strict
        )
        arguments = operands(9, 7, 40)
        assert_same_bits(program.module()(*arguments), mirgemm.scaled_mm(*arguments))
