"""quantize and dequantize, bit for bit against the reference, on every back end."""

import itertools

import pytest
import torch

import mirgemm
from mirgemm import _kernels
from support import reference
from support.checks import assert_same_bits, check_each
from support.data import (
    BF16,
    E4M3,
    E8M0,
    F16,
    F32,
    FLOATS,
    FP8S,
    LAYOUTS,
    SCALE_DTYPES,
    arrange,
    block_of,
    every_byte,
    normal,
    scales,
    short_name,
)
from support.kernels import BACK_ENDS
from support.poison import poisoned

# Shapes and scale forms, by the size of group that they give a kernel.
GROUPS = {
    "tiny": [((9, 70), (1, 1)), ((9, 70), (1, 3)), ((37, 64), (1, 8)), ((37, 70), (3, 5))],
    "short": [((37, 256), (1, 16)), ((37, 200), (1, 32)), ((37, 200), (1, 100)), ((300, 1), "row")],
    "1x128": [
        ((67, 1024), (1, 128)),
        ((5, 400), (1, 128)),
        ((5, 403), (1, 128)),
        ((300,), (1, 128)),
    ],
    "rows": [((7, k), "row") for k in (7, 64, 256, 520, 1001, 2048, 4096, 7168)],
    "long rows": [((3, k), "row") for k in (16384, 28680, 65536, 65544, 70001, 150000)],
    "wide groups": [((5, 3000), (1, 512)), ((3, 70000), (1, 66000)), ((5, 300), (1, 2**40))],
    "128x128": [((256, 384), (128, 128)), ((300, 400), (128, 128)), ((129, 131), (128, 128))],
    "other blocks": [
        ((70, 200), (32, 32)),
        ((300, 24), (128, 1)),
        ((600, 704), (512, 512)),
        ((70, 200), (2**40, 64)),
        ((70, 200), (16, 2**40)),
    ],
    "batches": [
        ((3, 130, 144), (128, 128)),
        ((2, 3, 5, 70), (2, 32)),
        ((4, 5, 64), (8, 64)),
        ((2, 3, 272), (1, 128)),
        ((2, 3, 5, 72), "row"),
        ((72,), "row"),
    ],
    "tensor": [(shape, "tensor") for shape in ((1,), (3, 5), (2, 7, 96), (513, 1024), (301, 999))],
}
EMPTY = [
    (shape, form)
    for shape in ((0, 128), (4, 0), (0, 0), (0,), (2, 0, 8), (0, 3, 8))
    for form in ("tensor", "row", (1, 128))
] + [((0, 128), (128, 128)), ((2, 0, 8), (4, 4))]


@pytest.fixture(params=BACK_ENDS)
def device(request):
    device, pattern = request.param
    with _kernels.forced(pattern):
        yield device


def uneven(shape, dtype, device):
    """Values over many binades, so that neighbouring groups have different maxima."""
    return normal(shape, dtype, device, spread=torch.randn(shape, device=device).exp())


def options_for(form):
    return {"block": block_of(form), "per_tensor": form == "tensor"}


def check_quantize(x, **options):
    with poisoned():
        q, scale = mirgemm.quantize(x, **options)
    expected_q, expected_scale = reference.quantize(x, **options)
    assert q.is_contiguous()
    assert scale.is_contiguous()
    assert_same_bits(scale, expected_scale)
    assert_same_bits(q, expected_q)


def check_dequantize(q, scale=None, block=None, **options):
    with poisoned():
        y = mirgemm.dequantize(q, scale, block, **options)
    assert y.is_contiguous()
    assert_same_bits(y, reference.dequantize(q, scale, block, **options))


def stored_in_all_ways(groups):
    """Crosses shapes with float dtypes and layouts. FP8 formats and scales' storage take turns."""
    crossed = itertools.product(groups, FLOATS, LAYOUTS)
    return [
        (*group, dtype, layout, FP8S[i % 5 % 2], SCALE_DTYPES[i % 7 % 4], LAYOUTS[i % 11 % 6])
        for i, (group, dtype, layout) in enumerate(crossed)
    ]


@pytest.mark.parametrize("groups", GROUPS)
class TestGroupSizes:
    def test_computed_scales(self, device, groups):
        def check(case):
            shape, form, dtype, layout, fp8, _, _ = case
            x = arrange(uneven(shape, dtype, device), layout)
            check_quantize(x, dtype=fp8, **options_for(form))

        check_each(stored_in_all_ways(GROUPS[groups]), check)

    def test_given_scales(self, device, groups):
        def check(case):
            shape, form, dtype, layout, fp8, scale_dtype, scale_layout = case
            x = arrange(uneven(shape, dtype, device), layout)
            scale = arrange(scales(shape, form, device, scale_dtype, 1 / 64), scale_layout)
            check_quantize(x, block=block_of(form), scale=scale, dtype=fp8)

        check_each(stored_in_all_ways(GROUPS[groups]), check)

    def test_dequantize(self, device, groups):
        def check(case):
            shape, form, dtype, layout, fp8, scale_dtype, scale_layout = case
            q = arrange(normal(shape, fp8, device, 32), layout)
            scale = arrange(scales(shape, form, device, scale_dtype), scale_layout)
            check_dequantize(q, scale, block_of(form), dtype=dtype)

        check_each(stored_in_all_ways(GROUPS[groups]), check)

    def test_scale_options(self, device, groups):
        def check(case):
            (shape, form), options = case
            check_quantize(uneven(shape, BF16, device), **options_for(form), **options)

        options = [{"pow2": True}, {"amax_limit": 2.3}, {"pow2": True, "amax_limit": 3.5}]
        check_each(list(itertools.product(GROUPS[groups], options)), check)

    def test_nan_and_infinity_become_nan_and_spare_the_scale(self, device, groups):
        def check(case):
            (shape, form), dtype, fp8 = case
            x = uneven(shape, dtype, device)
            for first, special in enumerate((torch.nan, -torch.nan, torch.inf, -torch.inf)):
                x.view(-1)[first * 5 :: 23] = special
            check_quantize(x, dtype=fp8, **options_for(form))

        types = [(BF16, FP8S[0]), (F16, FP8S[1]), (F32, FP8S[0])]
        check_each([(group, *pair) for group in GROUPS[groups] for pair in types], check)

    def test_the_maximum_is_found_at_either_end(self, device, groups):
        def check(case):
            (shape, form), index = case
            x = normal(shape, BF16, device)
            x.view(-1)[index] = -1000
            check_quantize(x, **options_for(form))

        check_each(list(itertools.product(GROUPS[groups], (0, -1))), check)


def every_float(dtype, device):
    """All 16-bit patterns. For float32, each bfloat16 and its neighbours: ties and near ties."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=device)
    if dtype != F32:
        return patterns.to(torch.int16).view(dtype).view(-1, 128)
    return (
        torch.cat([patterns * 2**16 + step for step in (0, 1, 2**16 - 1)]).view(F32).view(-1, 128)
    )


@pytest.mark.parametrize("fp8", FP8S, ids=short_name)
@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
class TestEveryValue:
    def test_rounds_to_nearest_even(self, device, dtype, fp8):
        check_quantize(every_float(dtype, device), scale=torch.ones((), device=device), dtype=fp8)

    @pytest.mark.parametrize("pow2", [False, True])
    def test_gives_the_scale_of_every_maximum(self, device, dtype, fp8, pow2):
        x = every_float(dtype, device)
        for block in ((1, 1), (1, 128)):
            check_quantize(x, block=block, dtype=fp8, pow2=pow2)

    def test_dequantizes_every_byte(self, device, dtype, fp8):
        q = every_byte(fp8, device).expand(256, 256)
        check_dequantize(q, dtype=dtype)
        check_dequantize(q.contiguous(), every_byte(E8M0, device), dtype=dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("form", ["row", (1, 128)], ids=str)
def test_a_gpu_takes_other_kernels_as_x_grows(form):
    def check(case):
        shape, dtype, fp8 = case
        check_quantize(uneven(shape, dtype, "cuda"), dtype=fp8, **options_for(form))

    shapes = [
        (701, 584),
        (501, 1544),
        (1301, 904),
        (9001, 208),
        (301, 7168),
        (3501, 4112),
        (4501, 3080),
    ]
    check_each(list(itertools.product(shapes, FLOATS, FP8S)), check)


def test_empty_tensors(device):
    def check(case):
        shape, form = case
        x, scale = normal(shape, BF16, device), scales(shape, form, device)
        check_quantize(x, **options_for(form))
        check_quantize(x, block=block_of(form), scale=scale)
        check_dequantize(x.to(E4M3), scale, block_of(form))

    check_each(EMPTY, check)


def test_defaults_are_e4m3_by_rows_and_bfloat16(device):
    q, scale = mirgemm.quantize(normal((2, 3, 8), F32, device))
    assert (q.dtype, scale.dtype, scale.shape) == (E4M3, F32, (2, 3, 1))
    assert mirgemm.dequantize(q, scale).dtype == BF16


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1), (2, 3), (2, 3, 1)], ids=str)
def test_a_given_scale_comes_back_as_a_copy_of_the_same_shape(device, shape):
    x, scale = normal((2, 3, 8), F32, device), torch.rand(shape, device=device)
    check_quantize(x, scale=scale)
    q, returned = mirgemm.quantize(x, scale=scale)
    assert returned.data_ptr() != scale.data_ptr()
    check_dequantize(q, scale)


@pytest.mark.parametrize("scale", [1.0, 1e-37])
def test_saturates_beyond_a_given_scale(device, scale):
    x = torch.tensor([1000.0, -1000.0], device=device)
    q, _ = mirgemm.quantize(x, scale=torch.tensor(scale, device=device))
    assert q.float().tolist() == [448, -448]


def test_zero_tiny_and_nan_rows_get_the_smallest_scale(device):
    x = torch.tensor([[0.0], [1e-38], [torch.nan]], device=device).repeat(1, 64)
    q, scale = mirgemm.quantize(x)
    assert scale.flatten().tolist() == [2.0**-126] * 3
    assert q.view(torch.uint8)[:, 0].tolist() == [0x00, 0x36, 0x7F]  # 0x36 is 0.875


@pytest.mark.parametrize("amax_limit", [1e-60, 1e60, float("inf")])
def test_amax_limit_may_lie_outside_float32(device, amax_limit):
    x = normal((3, 64), F32, device)
    _, scale = mirgemm.quantize(x, amax_limit=amax_limit)
    smallest = torch.full_like(scale, 2.0**-126)
    assert_same_bits(scale, smallest if amax_limit < 1 else reference.quantize(x)[1])
