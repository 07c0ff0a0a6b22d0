"""`enable_fp8_training`, on stacked experts."""

import pickle
import re
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mirgemm
from mirgemm._training import Routes
from mirgemm.nn._functional import trained_product
from support.checks import assert_same_bits, check_each
from support.data import BF16, E4M3, F32, normal
from support.experts import TOP_K, E, H, float_experts, inputs, make_experts
from support.layers import FORMS, assert_same_state
from support.training import (
    RECIPES,
    Products,
    assert_all_near,
    assert_all_same,
    assert_replays,
    enabled,
    exact_step,
    saved_by,
    step,
)

every_recipe = pytest.mark.parametrize("recipe", RECIPES)
BLOCK_BOUND = 0.1  # errors of several products add up


def batch(tokens=150, device="cpu", dtype=F32):
    return normal((tokens, H), dtype, device), *inputs(tokens, device, dtype, choices=E)


def swiglu_experts(device="cpu"):
    """Its sizes and dtype let the gate be fused."""
    return float_experts(device, BF16, moe_intermediate_size=256)


def three_products(x, weight, grad, ends, recipe):
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    y = trained_product(*leaves, None, Routes(torch.tensor(ends, device=x.device).int()), recipe)
    return [y.detach(), *torch.autograd.grad(y, leaves, grad)]


@every_recipe
class TestProducts:
    def test_any_routing_is_accurate(self, device, recipe):
        def check(counts):
            *ends, t = accumulate(counts)  # the last rows are for no expert
            shapes = (t, 72), (len(ends), 136, 72), (t, 136)
            x, weight, grad = (normal(shape, F32, device) for shape in shapes)
            y, grad_x, grad_weight = three_products(x, weight, grad, ends, recipe)
            for expert, (start, end) in enumerate(pairwise([0, *ends])):
                rows, w = slice(start, end), weight[expert].double()
                own_x, own_grad = x[rows].double(), grad[rows].double()
                exact = own_x @ w.T, own_grad @ w, own_grad.T @ own_x
                assert_all_near([y[rows], grad_x[rows], grad_weight[expert]], exact)
            assert not y[ends[-1] :].any()
            assert not grad_x[ends[-1] :].any()

        routings = [
            (0, 0, 0),
            (0, 0, 9),
            (1, 0),
            (128, 128, 0),
            (0, 1001, 0, 0),
            (900, 1, 0, 3, 50),
        ]
        check_each([*routings, (127, 258, 383, 256, 0), (127, *[384] * 5, 0)], check)

    def test_a_nan_reaches_no_other_expert(self, device, recipe):
        x, grad = normal((2, 40, 32), F32, device)
        x[9], grad[20], x[30:], grad[30:] = torch.nan, torch.inf, torch.nan, torch.nan
        weight = normal((3, 32, 32), F32, device)
        grad_weight = three_products(x, weight, grad, [10, 20, 30], recipe)[2]
        assert [each.isnan().any().item() for each in grad_weight] == [True, False, True]

    def test_hopper_has_kernels_for_them(self, recipe):
        with Products() as products:
            step(enabled(float_experts(dtype=BF16), recipe), *batch(dtype=BF16))
        assert (len(products.calls), len(products.wgrads)) == (4, 2)
        assert products.are_all_fp8()
        assert products.have_aligned_wgrads()
        assert all(plan.kernel.startswith("sm90_") for plan in products.hopper_plans())


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_an_expert_with_small_gradients_has_scales_of_its_own(device, recipe):
    x, grad = normal((2, 80, 32), F32, device)
    grad[40:] *= 1e-9
    grad_weight = three_products(x, normal((2, 32, 32), F32, device), grad, [40, 80], recipe)[2]
    assert_all_near([grad_weight[1]], [grad[40:].double().T @ x[40:].double()])


@every_recipe
class TestBlock:
    def test_a_step_is_near_transformers_own(self, device, recipe):
        experts, data = float_experts(device), batch(401, device)
        expected = exact_step(experts, *data)
        assert_all_near(step(enabled(experts, recipe), *data), expected, BLOCK_BOUND)
        with torch.autocast(device, BF16):
            results = step(enabled(experts, recipe), *data)
        assert {each.dtype for each in results} == {F32}
        assert_all_near(results, expected, BLOCK_BOUND)

    @pytest.mark.parametrize(("make", "dtype"), [(float_experts, F32), (swiglu_experts, BF16)])
    def test_choices_of_no_expert_count_for_nothing(self, device, recipe, make, dtype):
        experts, (grad, x, index, weights) = enabled(make(device), recipe), batch(90, device, dtype)
        index[::3, 0], index[1::3, 1] = -1, E
        is_chosen = (index >= 0) & (index < E)
        y, grad_x, grad_weights, *others = step(experts, grad, x, index, weights)
        expected = step(experts, grad, x, index.where(is_chosen, 0), weights * is_chosen)
        assert not grad_weights[~is_chosen].any()
        assert_all_near([y, grad_x, *others], [*expected[:2], *expected[3:]])

    def test_without_gradients_it_gives_the_same_bits(self, device, recipe):
        experts, (grad, *data) = enabled(float_experts(device), recipe), batch(90, device)
        with torch.no_grad():
            y = experts(*data)
        assert_same_bits(y, step(experts, grad, *data)[0])

    def test_inputs_are_saved_as_fp8(self, recipe):
        experts, (_, *data) = enabled(float_experts(), recipe), batch(128)
        saved = [t.shape for t in saved_by(experts, *data) if t.dtype == E4M3]
        columns = 128 * (TOP_K + E - 1)  # each expert may need all but one of 128 as padding
        assert saved == [(stack.shape[2], columns) for stack in experts.parameters()]

    def test_a_frozen_block_keeps_its_output(self, device, recipe):
        def check(form):
            before, data = make_experts(form, device), batch(40, device)
            with Products() as products:
                y, *grads = step(enabled(before, recipe), *data)
            assert [call["x"].dtype for _, call in products.calls[2:]] == [E4M3, E4M3]
            expected = step(before, *data)
            assert_same_bits(y, expected[0])
            assert_all_near(grads, expected[1:])

        check_each(FORMS, check)

    @pytest.mark.cuda
    def test_a_step_replays_in_a_cuda_graph(self, recipe):
        for experts in float_experts("cuda"), make_experts(recipe, "cuda"):
            assert_replays(partial(step, enabled(experts, recipe)), *batch(150, "cuda"))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_serves_any_number_of_tokens(device, is_frozen):
    experts = enabled(make_experts("row", device) if is_frozen else float_experts(device), "block")
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(experts, backend=counter, fullgraph=True, dynamic=True)
    for tokens in 230, 401:
        data = batch(tokens, device)
        assert_all_near(step(compiled, *data), step(experts, *data), 1e-2)
    assert counter.frame_count == 1


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_step_with_one_choice_has_the_same_gradients(device, dtype):
    experts = enabled(float_experts(device).to(dtype))
    grad, x, index, weights = batch(150, device, dtype)
    data = grad, x, index[:, :1], weights[:, :1]
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    assert_all_near(step(compiled, *data), step(experts, *data), 1e-2)


_GATES = re.compile(r"mirgemm::(.*swiglu_|gated_)")


def fused_calls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events() if _GATES.search(event.name)}


@every_recipe
class TestSwigluBlock:
    def test_a_step_is_near_transformers_own(self, device, recipe):
        experts, data = swiglu_experts(device), batch(401, device, BF16)
        step_in_fp8 = partial(step, enabled(experts, recipe), *data)
        assert len(fused_calls(step_in_fp8)) == 2
        assert_all_near(step_in_fp8(), exact_step(experts, *data), BLOCK_BOUND)

    def test_under_autocast_gradients_have_the_dtype_of_their_leaves(self, device, recipe):
        experts, data = swiglu_experts(device).float(), batch(90, device)
        with torch.autocast(device, BF16):
            results = step(enabled(experts, recipe), *data)
        assert {each.dtype for each in results} == {F32}
        assert_all_near(results, exact_step(experts, *data), BLOCK_BOUND)

    def test_any_gradient_alone_has_the_same_bits(self, device, recipe):
        experts = enabled(swiglu_experts(device), recipe)
        grad, x, index, weights = batch(90, device, BF16)
        y, *expected = step(experts, grad, x, index, weights)
        leaves = [x, weights, *experts.parameters()]
        for wanted, its_gradient in zip(leaves, expected, strict=True):
            for leaf in leaves:
                leaf.requires_grad_(leaf is wanted)
            own_y = experts(x, index, weights)
            assert_all_same([own_y, *torch.autograd.grad(own_y, wanted, grad)], [y, its_gradient])
        with torch.no_grad():
            assert_same_bits(experts(x, index, weights), y)

    @pytest.mark.usefixtures("fresh_compiler")
    def test_one_graph_serves_any_number_of_tokens(self, device, recipe):
        experts = enabled(swiglu_experts(device), recipe)
        counter = CompileCounterWithBackend("inductor" if recipe == "row" else "aot_eager")
        compiled = torch.compile(experts, backend=counter, fullgraph=True, dynamic=True)
        for tokens in 230, 401:
            data = batch(tokens, device, BF16)
            assert_all_near(step(compiled, *data), step(experts, *data), 1e-2)
        assert counter.frame_count == 1

    @pytest.mark.cuda
    def test_a_step_replays_in_a_cuda_graph(self, recipe):
        experts = enabled(swiglu_experts("cuda"), recipe)
        assert_replays(partial(step, experts), *batch(150, "cuda", BF16))


@pytest.mark.cuda
@every_recipe
def test_an_eager_step_takes_no_more_memory_than_bf16(recipe):
    sizes = {"num_experts": 32, "hidden_size": 1024, "moe_intermediate_size": 384}
    experts = float_experts("cuda", BF16, **sizes)
    experts.config._experts_implementation = "grouped_mm"
    grad, x = normal((2, 2048, 1024), BF16, "cuda")
    weights, index = normal((2048, 32), BF16, "cuda").topk(8)

    def peak_of(model):
        step(model, grad, x, index, weights)  # a first step may allocate cuBLAS' workspace
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(model, grad, x, index, weights)
        return torch.cuda.max_memory_allocated() - before

    assert peak_of(enabled(experts, recipe)) <= peak_of(experts)


def test_a_hook_on_the_activation_still_takes_effect():
    experts, (_, *data) = enabled(swiglu_experts()), batch(dtype=BF16)
    experts.act_fn.register_forward_hook(lambda module, inputs, output: output * 0)
    assert not experts(*data).any()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_swiglu_block_refuses_a_second_derivative(is_compiled):
    experts, (_, x, index, weights) = enabled(swiglu_experts()), batch(dtype=BF16)
    run = torch.compile(experts, backend="eager", fullgraph=True) if is_compiled else experts
    leaves = x.requires_grad_(), weights.requires_grad_(), *experts.parameters()
    for leaf in leaves:
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(run(x, index, weights).sum(), leaf, create_graph=True)


def test_a_swiglu_block_takes_no_tokens(device):
    y, *grads = step(enabled(swiglu_experts(device)), *batch(0, device, BF16))
    assert y.shape == (0, H)
    assert not any(grad.any() for grad in grads)


def test_it_pickles_and_can_be_quantized_afterwards():
    plain, data = torch.nn.Sequential(float_experts()), batch()
    model = enabled(plain)
    twin = pickle.loads(pickle.dumps(model))
    assert_all_same(step(twin[0], *data), step(model[0], *data))
    assert mirgemm.quantize_model(model) == mirgemm.quantize_model(plain)
    assert_same_state(model.state_dict(), plain.state_dict())


def test_a_bad_call_is_refused():
    experts, (_, x, index, weights) = enabled(float_experts()), batch()
    with pytest.raises(RuntimeError, match=r"hidden_states must have shape \[T, 200\]"):
        experts(x[:, 1:], index, weights)
    with pytest.raises(RuntimeError, match="top_k_index must hold values from -1 to 5"):
        experts(x, index + 2, weights)


@pytest.mark.parametrize("stack", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("make", [float_experts, swiglu_experts])
def test_a_stack_of_another_dtype_is_refused(make, stack):
    experts, (_, *data) = enabled(make()), batch(dtype=BF16)
    weight = experts.get_parameter(stack)
    weight.data = weight.data.double()
    for is_trained in True, False:
        with torch.set_grad_enabled(is_trained), pytest.raises(RuntimeError, match="weight must"):
            experts(*data)
