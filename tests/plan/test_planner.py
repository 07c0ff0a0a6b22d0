"""The catalogue and the planner, on meta tensors, so that no GPU is needed."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import mirgemm
from mirgemm import _kernels
from support.cases import BLOCKS, ROWS, Case
from support.data import BF16, E5M2, E8M0, F16, F32, FLOATS, FP8S, LAYOUTS
from support.grouped import GroupedCase
from support.kernels import CATALOGUE, compiled_kernels, device_of, is_hopper, runnable, typed_for
from support.suites import SUITES, many_tiles

BY_NAME = {kernel.name: kernel for kernel in CATALOGUE}
MX = {"x_scale": (1, 32), "w_scale": (1, 32), "scale_dtype": E8M0}
H100_SMS, H100_SHARED_BYTES = 132, 227 * 1024


def plan(case, target="h100", **options):
    return _kernels.plan(**case.arguments("meta") | options, op=case.op, target=target)


def chosen(case, target="h100", **options):
    return BY_NAME[plan(case, target, **options).kernel]


def test_names_are_unique_and_start_with_the_family():
    assert len(BY_NAME) == len(CATALOGUE)
    for kernel in CATALOGUE:
        family = kernel.family.replace("cpu_", f"cpu_{kernel.isa}_")
        assert kernel.name.startswith(family)


@pytest.mark.parametrize(("m", "n", "blocks"), [(290, 1280, 30), (290, 1152, 28), (400, 1280, 40)])
def test_pairs_share_out_an_odd_last_row_of_tiles(m, n, blocks):
    with _kernels.forced("sm90_128x128_e4m3_e4m3_epilogue_c2"):
        assert plan(Case(m, n, 512, **ROWS)).blocks == blocks


def test_every_kernel_fits_an_h100():
    assert [kernel for kernel in CATALOGUE if kernel.shared_bytes > H100_SHARED_BYTES] == []


@pytest.mark.parametrize("suite", [*SUITES, "many_tiles"])
def test_every_suite_exercises_every_gpu_kernel(suite):
    cases = SUITES.get(suite) or many_tiles("cuda")
    for kernel in compiled_kernels():
        if device_of(kernel) == "cuda" and not (kernel.is_fast and suite == "long_sums"):
            assert runnable(kernel, typed_for(kernel, cases), at_least=3, device="meta")


@pytest.mark.parametrize(
    ("case", "options", "family"),
    [
        (Case(4096, 4096, 4096, **ROWS), {}, "sm90"),
        (Case(4096, 4096, 4096, **BLOCKS), {}, "sm90"),
        (Case(1000, 2113, 7168, **BLOCKS), {}, "sm90"),
        (Case(4096, 4096, 4096, x=BF16), {"act_quant": "token"}, "sm90"),
        (Case(4096, 4096, 4096, x_layout="transposed"), {}, "sm90"),
        (Case(4096, 4096, 3420, w_layout="padded"), {}, "sm90"),
        (Case(4096, 4096, 4096, w_scale=(32, 32)), {}, "sm90"),
        (Case(4096, 4096, 4096, w_layout="transposed"), {}, "portable_mma"),
        (Case(1, 4096, 4096, x=BF16, w_scale=(1, 32)), {}, "sm90_swap_ab"),
        (Case(1, 1280, 3420, x=F16, w_layout="contiguous"), {}, "sm90_swap_ab"),
        (Case(1, 4096, 4096, **BLOCKS), {}, "sm90_swap_ab"),
        (Case(3, 4096, 4096, x=E5M2, w=E5M2), {}, "sm90_swap_ab"),
        (Case(4096, 4096, 4096, x=BF16), {}, "sm90_swap_ab"),
        (Case(4096, 4096, 4096, x=F16, w=E5M2, **BLOCKS), {}, "sm90_swap_ab"),
        (Case(1, 4096, 4096, x=BF16), {}, "sm90_swap_ab"),
        (Case(1, 4096, 4096, x=F32), {}, "portable_stream"),
        (Case(4096, 4096, 4096, w_scale=(3, 5)), {}, "portable_fma"),
    ],
    ids=str,
)
def test_a_call_gets_the_best_family_that_can_run_it(case, options, family):
    assert chosen(case, **options).family == family


@pytest.mark.parametrize(("scaling", "expected"), [(ROWS, "epilogue"), (BLOCKS, "k_loop")])
def test_only_block_scales_pay_for_scaling_in_the_loop(scaling, expected):
    assert chosen(Case(4096, 4096, 4096, **scaling)).scaling == expected


@pytest.mark.parametrize("out", FLOATS, ids=str)
def test_rounds_a_scaled_weight_only_for_a_bfloat16_result(out):
    kernel = chosen(Case(4096, 4096, 4096, x=BF16, out=out, **BLOCKS))
    assert kernel.scaling == ("operand" if out == BF16 else "k_loop")


@pytest.mark.parametrize("accum", ["precise", "fast", "invariant"])
def test_sums_stay_in_the_tensor_cores_only_on_request(accum):
    assert chosen(Case(4096, 4096, 4096, accum=accum)).is_fast == (accum == "fast")


def test_long_sums_never_stay_in_the_tensor_cores():
    assert chosen(Case(4096, 4096, 8192, accum="fast")).is_fast
    assert not chosen(Case(4096, 4096, 8193, accum="fast")).is_fast


def test_warpgroups_alternate_only_where_a_block_has_several_tiles():
    assert "pingpong" in chosen(Case(8192, 8192, 2048, accum="fast")).name
    assert "pingpong" not in chosen(Case(1024, 3072, 2048, accum="fast")).name


@pytest.mark.parametrize(("scale_dtype", "x"), [(E8M0, "bf16"), (F32, "e4m3")], ids=str)
def test_widens_an_fp8_x_only_where_that_is_exact(scale_dtype, x):
    assert chosen(Case(4096, 4096, 4096, out=BF16, **MX | {"scale_dtype": scale_dtype})).x == x


@pytest.mark.parametrize("m", [1, 64, 4096])
@pytest.mark.parametrize("fields", [ROWS, BLOCKS, {"x": BF16}, {"x": BF16, **BLOCKS}], ids=str)
def test_usual_calls_pay_for_no_generality(m, fields):
    kernel = chosen(Case(m, 4096, 4096, out=BF16, **fields))
    assert not kernel.is_fine
    assert not kernel.aligns


@pytest.mark.parametrize("m", [1, 100, 4096])
@pytest.mark.parametrize("fields", [ROWS, BLOCKS, {"x": BF16}, {"x": F16, **BLOCKS}], ids=str)
@pytest.mark.parametrize(("k", "w_layout"), [(3420, "contiguous"), (4096, "offset")])
def test_an_unaligned_weight_stays_on_hopper(m, fields, k, w_layout):
    assert chosen(Case(m, 1280, k, w_layout=w_layout, **fields)).aligns


@pytest.mark.parametrize("m", [1, 100, 4096])
@pytest.mark.parametrize("form", [None, "row", (128, 128), (2**40, 1)], ids=str)
def test_a_transposed_weight_stays_on_hopper_with_a_bfloat16_x(m, form):
    case = Case(m, 4096, 1000, x=BF16, out=BF16, w_scale=form, w_layout="transposed")
    assert chosen(case).w_is_transposed


def test_takes_a_stage_from_the_epilogue_only_for_a_few_rows_of_tiles():
    with _kernels.forced("sm90_128x256_*"):
        assert "deep" in chosen(Case(290, 11000, 8192, out=BF16, **BLOCKS)).name
        assert "deep" not in chosen(Case(4096, 4096, 4096, out=BF16, **BLOCKS)).name


def test_splits_k_only_where_the_tiles_leave_sms_idle():
    assert chosen(Case(8, 1024, 16384)).split_k > 1
    assert chosen(Case(8, 32768, 16384)).split_k == 1


@pytest.mark.parametrize("act_quant", ["token", "group"])
def test_quantizes_inside_the_kernel_only_for_a_few_rows_or_a_small_weight(act_quant):
    assert chosen(Case(4749, 128, 896, x=BF16), act_quant="token").quantizes
    assert chosen(Case(16, 4096, 4096, x=BF16), act_quant="group").quantizes
    assert not chosen(Case(4749, 6144, 4096, x=BF16), act_quant=act_quant).quantizes
    assert chosen(Case(1, 6144, 4096, x=BF16), act_quant=act_quant).quantizes
    assert not chosen(Case(17, 6144, 4096, x=BF16), act_quant=act_quant).quantizes
    assert not chosen(Case(1, 6144, 4096, x=BF16, x_layout="offset"), act_quant=act_quant).quantizes


def test_an_a100_gets_no_hopper_kernel():
    assert chosen(Case(4096, 4096, 4096), "a100").family == "portable_mma"


@pytest.mark.parametrize("target", ["h100", "a100", "rtx4090", "b200"])
def test_every_call_gets_the_cheapest_kernel_that_can_run(target):
    forms = ("row", (128, 128), (32, 32), (3, 5))
    layouts = itertools.cycle(LAYOUTS)
    for m, x, w, form in itertools.product((1, 300), FP8S + FLOATS, FP8S, forms):
        case = Case(m, 500, 1000, x=x, w=w, w_scale=form, w_layout=next(layouts))
        found = plan(case, target)
        costs = {c.name: c.cycles for c in found.candidates if c.suits and c.obstacle is None}
        assert found.cycles == costs[found.kernel] == min(costs.values()), case


@pytest.mark.parametrize(
    ("case", "obstacle"),
    [
        (Case(256, 256, 512, w_layout="transposed"), "aligned to 16 bytes"),
        (Case(256, 256, 512, w_layout="strided"), "rows of w dense"),
        (Case(256, 256, 512, w_scale=(128, 16)), "within a K step"),
        (Case(256, 256, 512, w_scale=(128, 48)), "within a chunk"),
        (Case(256, 256, 512, w_scale=(1, 128), w_layout="offset"), "scale of w"),
        (Case(256, 256, 512, x=F32), "operand types"),
    ],
    ids=str,
)
def test_says_what_rules_a_kernel_out(case, obstacle):
    candidates = [c for c in plan(case).candidates if c.name.startswith("sm90")]
    assert all(candidate.obstacle for candidate in candidates)
    assert any(obstacle in candidate.obstacle for candidate in candidates)


@pytest.mark.parametrize("size", [(1, 1), (129, 257), (4096, 4096), (2**31 - 1, 2**20)], ids=str)
def test_persistent_grids_are_whole_clusters_within_the_sms(size):
    dense, grouped = Case(*size, 256, accum="fast"), GroupedCase(*size, 256, ends=(0,) * 8)
    for kernel in CATALOGUE:
        case = grouped if kernel.grouped else dense
        is_persistent = (
            is_hopper(kernel) and kernel.split_k == 1 and not kernel.quantizes and not kernel.fuses
        )
        if is_persistent and (kernel.x, kernel.w) == ("e4m3", "e4m3"):
            with _kernels.forced(kernel.name):
                blocks = plan(case).blocks
            assert 0 < blocks <= H100_SMS, kernel.name
            assert blocks % kernel.cluster == 0, kernel.name


@pytest.mark.parametrize("fields", [ROWS, BLOCKS, MX, {"x": BF16}, {"w_layout": "offset"}], ids=str)
def test_invariant_calls_sum_alike_at_every_m(fields):
    kernels = [chosen(Case(m, 4096, 4096, accum="invariant", **fields)) for m in (1, 16, 100, 5000)]
    assert len({(kernel.family, kernel.scaling, kernel.is_fine) for kernel in kernels}) == 1
    assert {kernel.split_k for kernel in kernels} == {1}


def test_a_narrow_weight_is_split_along_k_unless_sums_are_invariant():
    assert plan(Case(1, 4096, 4096, x=BF16, accum="invariant")).blocks == 4096 // 64
    assert chosen(Case(1, 4096, 4096, x=BF16)).split_k > 1


@pytest.mark.parametrize("size", [(0, 8, 16), (8, 0, 16)], ids=str)
def test_an_empty_output_needs_no_kernel(size):
    assert plan(Case(*size)).kernel is None


@pytest.mark.parametrize(
    ("target", "message"), [("tpu", "target must be"), (None, "need a target")]
)
def test_meta_tensors_need_a_known_target(target, message):
    with pytest.raises(RuntimeError, match=message):
        plan(Case(8, 8, 16), target)


class TestForcing:
    CASE = Case(4096, 4096, 4096)

    def test_nests_and_ends(self):
        with _kernels.forced("portable_*"):
            with _kernels.forced("portable_fma*"):
                assert chosen(self.CASE).family == "portable_fma"
            assert chosen(self.CASE).family == "portable_mma"
        assert chosen(self.CASE).family == "sm90"

    def test_spares_other_threads(self):
        with _kernels.forced("portable_*"), ThreadPoolExecutor(1) as pool:
            assert pool.submit(chosen, self.CASE).result().family == "sm90"

    @pytest.mark.parametrize("pattern", ["no such kernel", "sm90*"])
    def test_never_falls_back(self, pattern):
        arguments = Case(4, 8, 16).arguments("cpu")
        with _kernels.forced(pattern), pytest.raises(RuntimeError, match="no kernel that matches"):
            mirgemm.fp8_mm(**arguments)
