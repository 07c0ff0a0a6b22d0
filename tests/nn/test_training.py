"""`enable_fp8_training`, on linear layers."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import mirgemm
from support import reference
from support.checks import assert_near, assert_same_bits, check_each
from support.data import BF16, E4M3, F16, F32, FLOATS, normal
from support.layers import (
    FORMS,
    assert_same_state,
    float_weight,
    forward_graph,
    make_layer,
    products_in,
)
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

K, N = 200, 136
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def batch(device="cpu", dtype=F32, tokens=(150,), k=K, n=N):
    """An incoming gradient and an input."""
    return normal((*tokens, n), dtype, device), normal((*tokens, k), dtype, device)


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(K, 96), nn.ReLU(inplace=True), nn.Linear(96, N)).to(device)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[2](checkpoint(self[0], x, use_reentrant=False).relu())


def mixed_mlp(recipe, device="cpu"):
    """Its second layer is frozen."""
    mirgemm.quantize_model(model := mlp(device), recipe, skip="0")
    return enabled(model, recipe)


@every_recipe
class TestProducts:
    def test_each_has_the_scales_of_the_recipe(self, device, recipe):
        def rounded(values, block=(1, 128)):
            block = block if recipe == "block" else None
            q = reference.quantize(values.detach(), block, per_tensor=recipe == "tensor")
            return reference.dequantize(*q, block, dtype=F32).double()

        layer = enabled(nn.Linear(K, N, device=device), recipe)
        (grad, x), w, square = batch(device), layer.weight, (128, 128)
        expected = [
            rounded(x) @ rounded(w, square).T + layer.bias.detach(),
            rounded(grad) @ rounded(w.T, square).T,
            rounded(grad.T) @ rounded(x.T).T,
            grad.sum(0),
        ]
        assert_all_near(step(layer, grad, x), expected, 1e-3)

    def test_any_size_and_dtype_is_accurate(self, device, recipe):
        def check(case):
            tokens, k, n, dtype = case
            linear = nn.Linear(k, n, device=device, dtype=dtype)
            data = batch(device, dtype, tokens, k, n)
            results = step(enabled(linear, recipe), *data)
            assert {each.dtype for each in results} == {dtype}
            assert_all_near(results, exact_step(linear, *data))

        cases = [((1001,), K, N, dtype) for dtype in FLOATS]
        cases += [(tokens, 129, 67, BF16) for tokens in [(), (1,), (0,), (2, 0), (3, 5, 7)]]
        check_each([*cases, ((300,), 1, 300, F32), ((300,), 300, 1, F32)], check)

    def test_any_magnitude_is_accurate(self, device, recipe):
        def check(gains):
            linear = nn.Linear(K, N, False, device)
            grad, x = batch(device)
            for tensor, gain in zip((x, linear.weight.data, grad), gains, strict=True):
                tensor.mul_(gain)
            assert_all_near(step(enabled(linear, recipe), grad, x), exact_step(linear, grad, x))

        check_each(
            [(1, 1, 1e-25), (1e-12,) * 3, (1e15,) * 3, (1e20, 1e-20, 1e-6), (0, 1, 0)], check
        )

    def test_a_nan_reaches_the_weight_and_no_other_token(self, device, recipe):
        layer, (grad, x) = enabled(nn.Linear(K, N, device=device), recipe), batch(device)
        x[3, 0], grad[5, 1] = torch.nan, torch.inf
        y, grad_x, grad_weight, _ = step(layer, grad, x)
        assert [t.isnan().any(1).nonzero().tolist() for t in (y, grad_x)] == [[[3]], [[5]]]
        assert grad_weight[:, 0].isnan().all()  # by which a GradScaler skips the step
        assert grad_weight[1].isnan().all()

    def test_hopper_reads_each_operand_where_it_lies(self, recipe):
        layer = enabled(nn.Linear(1001, 999, device="meta", dtype=BF16), recipe)
        with Products() as products:
            step(layer, *(torch.empty(1001, n, device="meta", dtype=BF16) for n in (999, 1001)))
        assert (len(products.calls), len(products.wgrads)) == (2, 1)
        assert products.have_aligned_wgrads()
        assert products.are_all_fp8()
        for plan in products.hopper_plans():
            assert plan.kernel.startswith("sm90_")
            assert not plan.copies_x
            assert not any("TMA cannot read" in reason for reason in plan.reasons)

    def test_only_the_gradients_that_are_needed_are_computed(self, recipe):
        layer, (grad, x) = enabled(nn.Linear(K, N), recipe), batch()
        y, grad_x, grad_weight, _ = step(layer, grad, x)
        with Products() as products:
            layer(x).backward(grad)
            assert_same_bits(layer.weight.grad, grad_weight)
            assert_all_same(step(layer.requires_grad_(False), grad, x), [y, grad_x])
            assert_same_bits(layer(x), y)
        assert (len(products.calls), len(products.wgrads)) == (1 + 2 + 1, 1)

    @pytest.mark.cuda
    def test_a_step_replays_in_a_cuda_graph(self, recipe):
        assert_replays(partial(step, mixed_mlp(recipe, "cuda")), *batch("cuda"))


@every_recipe
class TestTraining:
    def test_autocast_keeps_float32_master_weights(self, device, recipe):
        linear, data = nn.Linear(K, N, device=device), batch(device)
        for dtype in BF16, F16:
            with torch.autocast(device, dtype):
                results = step(enabled(linear, recipe), *data)
            assert [each.dtype for each in results] == [dtype, F32, F32, F32]
            assert not torch.equal(results[2], results[2].to(dtype).float())
            assert_all_near(results, exact_step(linear, *data))

    @pytest.mark.parametrize("use_reentrant", [False, True])
    def test_checkpointing_changes_no_gradient(self, device, recipe, use_reentrant):
        def train(wrap):
            model, results = copy.deepcopy(start), []
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _, x in batches:
                x = x.clone().requires_grad_()
                wrap(model, x).square().mean().backward()
                results += [x.grad, model[0].weight.grad]
                optimizer.step()
                optimizer.zero_grad()
            return results

        start, batches = mixed_mlp(recipe, device), [batch(device) for _ in range(3)]
        checkpointed = partial(checkpoint, use_reentrant=use_reentrant)
        assert_all_same(train(checkpointed), train(lambda model, x: model(x)))

    def test_no_micro_batch_sees_a_stale_weight(self, device, recipe):
        model = enabled(mlp(device), recipe)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
        for _ in range(2):
            fresh, sums = mlp(device), 0
            fresh.load_state_dict(model.state_dict())
            for grad, x in (batch(device) for _ in range(5)):
                y, _, grad_weight, *_ = step(enabled(fresh, recipe), grad, x)
                assert_same_bits(ours := model(x), y)
                ours.backward(grad)
                sums = sums + grad_weight
            assert_same_bits(model[0].weight.grad, sums)
            optimizer.step()
            optimizer.zero_grad()

    @pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
    @pytest.mark.usefixtures("fresh_compiler")
    def test_the_input_is_saved_as_fp8_and_the_weight_is_not_copied(self, recipe, backend):
        layer, x = enabled(nn.Linear(K, N, False), recipe), torch.randn(256, K, requires_grad=True)
        run = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
        with torch.autocast("cpu", BF16):
            saved = [t for t in saved_by(run, x) if t.data_ptr() != layer.weight.data_ptr()]
        assert [t.dtype for t in saved if t.numel() > 2 * K] == [E4M3]
        assert sum(t.nbytes for t in saved) < 1.04 * x.numel()


@every_recipe
@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    def test_one_graph_serves_any_number_of_tokens(self, device, recipe):
        model, counter = mixed_mlp(recipe, device), CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
        for tokens in 150, 256, 1001:
            data = batch(device, tokens=(tokens,))
            assert_all_near(step(compiled, *data), step(model, *data), 1e-2)
        assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["0.weight", "0.bias", "2.bias"])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_model_may_train_any_one_parameter(name):
    model, (grad, x) = mixed_mlp("row").requires_grad_(False), batch()
    parameter = model.get_parameter(name).requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_all_same(*(torch.autograd.grad(run(x), parameter, grad) for run in (compiled, model)))


@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_compiles_a_checkpointed_step_under_autocast(device):
    model, data = mixed_mlp("block", device), batch(device, tokens=(3, 50))
    with torch.autocast(device, BF16):
        expected = step(model, *data)
        compiled = torch.compile(Checkpointed(*model), fullgraph=True)
        assert_all_near(step(compiled, *data), expected, 2e-2)


class TestFrozen:
    @every_recipe
    def test_the_output_stays_and_the_gradient_is_one_fp8_product(self, device, recipe):
        def check(case):
            form, n = case
            before = make_layer(form, K, n, device, BF16)
            layer, (grad, x) = enabled(before, recipe), batch(device, BF16, (3, 50), n=n)
            assert_same_state(layer.state_dict(), before.state_dict())
            y = layer(x.requires_grad_())
            assert_same_bits(y, before(x))
            with Products() as products:
                y.backward(grad)
            assert [plan.kernel[:5] for plan in products.hopper_plans()] == ["sm90_"]
            assert products.are_all_fp8()
            assert_near(x.grad, grad.double() @ float_weight(before).double(), 0.05)
            assert_near(layer.bias.grad, grad.double().sum((0, 1)))

        check_each([(form, n) for form in FORMS for n in (N, 144)], check)  # padded, and not

    def test_only_its_own_tensors_are_saved(self):
        layer = enabled(mirgemm.Fp8Linear(K, N, False))
        saved = saved_by(layer, torch.randn(4, K, requires_grad=True))
        assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in layer.state_dict().values()]

    def test_an_unfrozen_weight_is_still_refused(self):
        layer = enabled(mirgemm.Fp8Linear(K, N)).requires_grad_()
        with pytest.raises(RuntimeError, match="no gradient for w,"):
            layer(torch.randn(4, K, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("kind", [nn.Linear, mirgemm.Fp8Linear])
class TestRefusals:
    @pytest.mark.parametrize("is_compiled", [False, True])
    @pytest.mark.usefixtures("fresh_compiler")
    def test_double_backward(self, kind, is_compiled):
        layer, (grad, x) = enabled(kind(K, N)), batch()
        # PyTorch itself refuses it for the other back ends.
        run = torch.compile(layer, backend="eager", fullgraph=True) if is_compiled else layer
        assert_all_same(step(run, grad, x), step(layer, grad, x))
        for leaf in filter(lambda t: t.requires_grad, [x.requires_grad_(), *layer.parameters()]):
            with pytest.raises(RuntimeError, match="has no second derivative"):
                torch.autograd.grad(run(x).sum(), leaf, create_graph=True)

    @pytest.mark.usefixtures("fresh_compiler")
    def test_the_guard_against_it_costs_a_compiled_graph_nothing(self, kind):
        graph = forward_graph(enabled(kind(K, N)), torch.randn(32, K, requires_grad=True))[1]
        assert len(products_in(graph)) == 1
        assert not graph.find_nodes(op="call_function", target=torch.ops.mirgemm._guard.default)

    @pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
    def test_forward_mode(self, kind, grad_mode):
        layer, x = enabled(kind(K, N)), torch.randn(4, K)
        with grad_mode(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            layer(forward_ad.make_dual(x, x))

    def test_torch_func(self, kind):
        layer = enabled(kind(K, N))
        with pytest.raises(RuntimeError, match="functorch transforms"):
            torch.func.grad(lambda x: layer(x).sum())(torch.randn(4, K))


def test_a_bad_input_is_refused():
    layer = enabled(nn.Linear(K, N))
    with pytest.raises(RuntimeError, match=r"input must have shape \[..., 200\], got \[4, 199\]"):
        layer(torch.ones(4, K - 1))
    with pytest.raises(RuntimeError, match="input must be bfloat16, float16 or float32"):
        layer(torch.ones(4, K, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="weight must be bfloat16, float16 or float32"):
        layer.double()(torch.ones(4, K))


def test_an_exported_model_runs_and_refuses_a_backward_pass():
    model, x = enabled(mlp()), torch.randn(4, K)
    y = torch.export.export(model, (x,)).module()(x)
    assert_same_bits(y, model(x))
    with pytest.raises(RuntimeError, match="has no gradient"):
        y.sum().backward()


class TestModel:
    def test_layers_parameters_and_keys_stay(self):
        model = mlp()
        members, state = [*model.modules(), *model.parameters()], copy.deepcopy(model.state_dict())
        report = mirgemm.enable_fp8_training(model, "block", skip="2")
        assert list(map(id, members)) == list(map(id, [*model.modules(), *model.parameters()]))
        assert_same_state(model.state_dict(), state)
        assert (isinstance(model[0], nn.Linear), type(model[2])) == (True, nn.Linear)
        assert repr(model[0]).endswith("bias=True, recipe=block)")
        assert (list(report.converted), list(report.left)) == (["0"], ["2"])
        assert report.bytes_before == report.bytes_after == model[0].weight.nbytes

    def test_a_frozen_layer_can_be_skipped(self):
        mirgemm.quantize_model(model := mlp())
        data = batch()
        expected = step(model, *data)
        assert list(mirgemm.enable_fp8_training(model, skip="*").left) == ["0", "2"]
        assert_all_same(step(model, *data), expected)

    def test_a_second_call_changes_the_recipe(self):
        model, data = mlp(), batch()
        twice = enabled(enabled(model, "row"), "tensor")
        assert_all_same(step(twice, *data), step(enabled(model, "tensor"), *data))

    def test_copies_and_pickles_train_alike(self):
        model, data, file = mixed_mlp("block"), batch(), io.BytesIO()
        torch.save(model, file)
        assert b"mirgemm.nn._trainable\nblank_layer" in file.getvalue()  # which stored files need
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), saved]
        expected = step(model, *data)
        model[0].weight.data.zero_()
        for twin in twins:
            assert_all_same(step(twin, *data), expected)

    def test_quantize_model_gives_what_it_gives_a_plain_model(self):
        plain, data = mlp(), batch()
        model = enabled(plain, "tensor")
        assert mirgemm.quantize_model(model) == mirgemm.quantize_model(plain)
        assert_all_same(step(model, *data), step(plain, *data))

    def test_bad_arguments_change_nothing(self):
        model = mlp()
        with pytest.raises(ValueError, match="must be 'row', 'block' or 'tensor', got 'weight_"):
            mirgemm.enable_fp8_training(model, "weight_only")
        with pytest.raises(TypeError, match=r"model must be an nn\.Module, got Tensor"):
            mirgemm.enable_fp8_training(torch.ones(1))
        assert type(model[0]) is nn.Linear

    def test_a_glob_that_matches_nothing_warns_the_caller(self):
        with pytest.warns(UserWarning, match="'head' in skip matches no layer") as caught:
            mirgemm.enable_fp8_training(mlp(), skip="head")
        assert caught[0].filename == __file__
