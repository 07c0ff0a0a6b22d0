"""Gradients: their values, their memory, and training with them."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import mirgemm
from mirgemm import _kernels
from mirgemm._autograd import grad_x
from support import reference
from support.cases import BLOCKS, Case
from support.checks import assert_near, assert_same_bits, check_each
from support.data import BF16, E4M3, E5M2, F16, F32, FLOATS, LAYOUTS, SCALE_DTYPES, normal
from support.graphs import called
from support.models import Lora, frozen
from support.poison import poisoned

SMALL = Case(9, 200, 300, x=BF16, out=BF16, bias=BF16)
FORMS = [None, "tensor", "row", (128, 128), (1, 32), (32, 32), (7, 5), (1000, 1000)]


def weight_of(arguments):
    """W in float64."""
    weight = {name: arguments[name] for name in ("w", "w_scale", "w_block", "w_scale_divides")}
    identity = torch.eye(weight["w"].shape[1], device=weight["w"].device)
    return reference.fp8_mm(identity, **weight).exact.T


def check_gradients(case, device, **options):
    arguments = case.arguments(device) | options
    x, bias = (arguments[name].requires_grad_() for name in ("x", "bias"))
    y = mirgemm.fp8_mm(**arguments)
    with torch.no_grad():
        assert_same_bits(y, mirgemm.fp8_mm(**arguments))
    grad = normal(y.shape, y.dtype, device)
    grad = grad.abs() if case.positive else grad
    for_x, for_bias = torch.autograd.grad(y, (x, bias), grad)
    assert (for_x.dtype, for_bias.dtype) == (x.dtype, bias.dtype)
    assert_near(for_x, grad.double() @ weight_of(arguments))
    assert_near(for_bias, grad.double().flatten(0, -2).sum(0))


def product(device="cpu"):
    """A function of x and the bias, the same in plain PyTorch, and its arguments."""
    arguments = Case(6, 24, 40, x=F32, bias=F32, divides=True).arguments(device)
    w = weight_of(arguments).float()

    def ours(x, bias):
        return mirgemm.fp8_mm(**arguments | {"x": x, "bias": bias})

    return ours, lambda x, bias: x @ w.T + bias, arguments["x"].clone(), arguments["bias"].clone()


class TestValues:
    def test_every_scale_form(self, device):
        cases = [
            replace(SMALL, w=w, w_scale=form, divides=divides)
            for form in FORMS
            for w, divides in ((E4M3, False), (E4M3, True), (E5M2, True))
        ]
        cases += [replace(SMALL, **BLOCKS, scale_dtype=t, divides=True) for t in SCALE_DTYPES]
        check_each(cases, lambda case: check_gradients(case, device))

    def test_every_dtype_and_layout(self, device):
        cases = [replace(SMALL, x=x, out=out, bias=F32) for x in FLOATS for out in FLOATS]
        cases += [
            replace(SMALL, **BLOCKS, batch=(2,), x_layout=how, w_layout=how, scale_layout=how)
            for how in LAYOUTS
        ]
        check_each(cases, lambda case: check_gradients(case, device))

    @pytest.mark.parametrize("mode", ["token", "group", "tensor", "static"])
    def test_act_quant_passes_straight_through(self, device, mode):
        # Both of these clip x, which must not mask its gradient.
        clipping = {"x_scale": torch.full((), 1e-3, device=device)}
        options = clipping if mode == "static" else {"act_amax_limit": 0.5}
        check_gradients(replace(SMALL, **BLOCKS), device, act_quant=mode, **options)

    def test_sizes_of_zero_and_one(self, device):
        sizes = [(0, 8, 16), (3, 0, 16), (3, 8, 0), (1, 8, 16), (3, 1, 16), (3, 8, 1)]
        cases = [
            replace(SMALL, m=m, n=n, k=k, w_scale=form, positive=True)  # so that nothing cancels
            for m, n, k in sizes
            for form in ("row", (4, 4))
        ]
        check_each(cases, lambda case: check_gradients(case, device))

    @pytest.mark.parametrize("positive", [False, True])
    def test_a_long_sum(self, device, positive):
        check_gradients(replace(SMALL, m=16, n=65536, k=144, positive=positive), device)

    def test_a_weight_beyond_the_range_of_float16(self, device):
        arguments = replace(SMALL, x=F16, out=F16, w_gain=1e-6).arguments(device)
        x, grad = arguments["x"].requires_grad_(), normal((9, 200), F16, device, 5000)
        mirgemm.fp8_mm(**arguments).backward(grad)
        assert_near(x.grad, grad.double() @ weight_of(arguments))

    def test_float16_is_multiplied_in_float16(self, device, monkeypatch):
        if device == "cpu":  # which would take float32
            monkeypatch.setattr(grad_x, "_working_dtype", lambda grad, dtype: dtype)
        monkeypatch.setattr(grad_x, "_slab_bytes", lambda *_: SMALL.n * 176 * F16.itemsize)
        half = replace(SMALL, x=F16, out=F16)
        cases = [replace(half, w_scale=form, divides=True) for form in FORMS]
        cases += [replace(half, **BLOCKS, scale_dtype=t) for t in SCALE_DTYPES]
        cases += [replace(half, w=E5M2), replace(half, n=0), replace(half, m=0)]
        check_each(cases, lambda case: check_gradients(case, device))
        for w_gain, grad_gain in (1e-6, 5000), (1e7, 1e-5):
            arguments = replace(half, w_gain=w_gain).arguments(device)
            x, grad = arguments["x"].requires_grad_(), normal((9, 200), F16, device, grad_gain)
            mirgemm.fp8_mm(**arguments).backward(grad)
            assert_near(x.grad, grad.double() @ weight_of(arguments))

    def test_a_single_row_and_a_broadcast_gradient(self, device):
        ours, plain, x, bias = product(device)
        inputs = x[0].requires_grad_(), bias.requires_grad_()
        grads = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (ours, plain))
        for actual, expected in zip(*grads, strict=True):
            assert_near(actual, expected)

    @pytest.mark.parametrize("columns", [1, 7, 48, 256])
    def test_slabs_may_end_anywhere(self, device, columns, monkeypatch):
        monkeypatch.setattr(grad_x, "_slab_bytes", lambda *_: SMALL.n * columns * F32.itemsize)
        cases = [replace(SMALL, w_scale=form, divides=True) for form in FORMS]
        check_each(cases, lambda case: check_gradients(case, device))

    def test_an_empty_sum_is_written_as_zeros(self):
        x = normal((3, 16), BF16, "cpu").requires_grad_()
        with poisoned():
            mirgemm.fp8_mm(x, torch.empty(0, 16, dtype=E4M3)).sum().backward()
        assert not x.grad.any()


class TestTransposedWeight:
    """On Hopper, the gradient is a product with `w.mT`. A CPU can take that path too."""

    @pytest.fixture(autouse=True)
    def _on_any_device(self, monkeypatch):
        monkeypatch.setattr(grad_x, "_is_hopper", lambda device: True)

    def test_every_scale_form(self, device):
        forms = (None, "tensor", "row", (128, 128), (1, 128), (7, 256), (1000, 1000))
        cases = [
            replace(SMALL, m=m, batch=batch, w_scale=form, divides=divides, scale_layout=layout)
            for m, batch, divides, layout in ((9, (), False, "strided"), (150, (2,), True, None))
            for form in forms
        ]
        cases += [replace(SMALL, scale_dtype=dtype, divides=True) for dtype in SCALE_DTYPES]
        check_each(cases, lambda case: check_gradients(case, device))

    @pytest.mark.parametrize("form", ["row", (128, 128)], ids=str)
    def test_it_is_one_product_that_decodes_nothing(self, device, form):
        arguments = replace(SMALL, w_scale=form).arguments(device)
        weight = [arguments[name] for name in ("w", "w_scale", "w_block")]
        with called() as names:
            grad_x._grad_x(normal((9, SMALL.n), BF16, device), *weight, False, BF16)
        assert set(names) == {"mm"}

    def test_double_backward(self, device):
        arguments = SMALL.arguments(device)
        x, w = arguments["x"].requires_grad_(), weight_of(arguments)
        grad = normal((9, SMALL.n), BF16, device).requires_grad_()
        (for_x,) = torch.autograd.grad(mirgemm.fp8_mm(**arguments), x, grad, create_graph=True)
        assert_near(torch.autograd.grad(for_x, grad, x.detach())[0], x.double() @ w.T)

    @pytest.mark.parametrize("w", [E4M3, E5M2], ids=str)
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_it_takes_just_the_weights_that_hopper_has_kernels_for(self, w, layout):
        for k, form in itertools.product((300, 320), FORMS):
            arguments = replace(SMALL, k=k, w=w, w_scale=form, w_layout=layout).arguments("cpu")
            values, scale, block = (arguments[name] for name in ("w", "w_scale", "w_block"))
            transposed = grad_x._transposed(values, scale, block)
            plan = _kernels.plan(normal((9, SMALL.n), BF16, "cpu"), **transposed, target="h100")
            assert grad_x._can_be_transposed(values, block) == ("transposed" in plan.kernel)


class TestMemory:
    def test_only_the_weight_and_its_scale_are_saved(self):
        arguments, saved = SMALL.arguments("cpu"), []
        arguments["x"].requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            mirgemm.fp8_mm(**arguments, act_quant="token")
        assert [t.data_ptr() for t in saved] == [arguments[n].data_ptr() for n in ("w", "w_scale")]

    @pytest.mark.usefixtures("fresh_compiler")
    def test_a_compiled_graph_saves_no_float_weight(self):
        model, saved = Lora("cpu"), []
        compiled = torch.compile(model, backend="aot_eager_decomp_partition", fullgraph=True)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            compiled(normal((3, Lora.WIDTH), F32, "cpu"))
        assert [t.dtype for t in saved if t.numel() >= Lora.WIDTH * Lora.HIDDEN] == [E4M3]

    def test_a_change_to_the_saved_weight_is_noticed(self):
        arguments = SMALL.arguments("cpu")
        arguments["x"].requires_grad_()
        y = mirgemm.fp8_mm(**arguments)
        arguments["w_scale"].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    @pytest.mark.parametrize("block", [None, (128, 128), (1, 8192)], ids=str)
    def test_the_weight_is_decoded_a_slab_at_a_time(self, block):
        decoded = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                result = operator(*args, **kwargs or {})
                if operator is torch.ops.mirgemm.dequantize.default:
                    decoded.append(result.nbytes)
                return result

        w, scale = mirgemm.quantize(torch.ones(1, 1).expand(2048, 8192), block)
        with Watch():
            grad_x._grad_x(torch.ones(1, 2048), w, scale, block, False, F32)
        assert decoded == [16 * 2**20] * 4

    @pytest.mark.parametrize(("rows", "products"), [(1, 8), (16, 3), (48, 1)])
    def test_more_rows_take_larger_slabs(self, rows, products, monkeypatch):
        monkeypatch.setattr(grad_x, "_SLAB_BYTES", 64 * 16 * F32.itemsize)
        w, scale = mirgemm.quantize(normal((64, 128), F32, "cpu"))
        with called() as names:
            grad_x._grad_x(torch.ones(rows, 64), w, scale, None, False, F32)
        assert names.count("dequantize") == products

    @pytest.mark.cuda
    @pytest.mark.parametrize("block", [(128, 128), (32, 32)], ids=str)
    def test_the_peak_is_at_most_one_slab(self, block):
        w, scale = mirgemm.quantize(normal((8192, 8192), BF16, "cuda"), block)
        x = normal((16, 8192), BF16, "cuda").requires_grad_()
        for _ in range(2):  # the first allocates cuBLAS's workspace
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            mirgemm.fp8_mm(x, w, w_scale=scale, w_block=block).sum().backward()
        assert torch.cuda.max_memory_allocated() - before < 24 * 2**20


class TestOtherModes:
    def test_double_backward(self, device):
        ours, plain, x, bias = product(device)
        inputs = x.requires_grad_(), bias.requires_grad_()

        def second_order(f):
            grads = torch.autograd.grad(f(*inputs).sin().sum(), inputs, create_graph=True)
            return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

        for actual, expected in zip(second_order(ours), second_order(plain), strict=True):
            assert_near(actual, expected, 1e-3)

    @pytest.mark.parametrize(
        "transform",
        [
            lambda f: func.grad(f, (0, 1)),
            lambda f: func.jacfwd(f, (0, 1)),
            lambda f: func.vmap(func.grad(f, (0, 1)), (0, None)),
            lambda f: func.grad(lambda x, bias: func.vmap(f, (0, None))(x, bias).sum()),
            lambda f: func.jacrev(func.grad(f)),
            lambda f: func.jacrev(func.jacfwd(f)),
            func.hessian,
            lambda f: func.functionalize(func.grad(f)),
        ],
        ids=["grad", "jacfwd", "vmap-grad", "grad-vmap", "rev-rev", "rev-fwd", "fwd-rev", "pure"],
    )
    def test_torch_func(self, transform):
        ours, plain, x, bias = product()
        actual, expected = (
            transform(lambda x, bias, f=f: f(x, bias).sin().sum())(x, bias) for f in (ours, plain)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)

    def test_forward_mode_twice(self):
        ours, plain, x, bias = product()
        actual, expected = (
            func.jacfwd(func.jacfwd(lambda x, f=f: f(x.sin(), bias).sum()))(x)
            for f in (ours, plain)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)

    def test_a_tangent_shares_no_memory_with_that_of_the_bias(self):
        x, w, bias = torch.ones(1, 16), normal((8, 16), E4M3, "cpu"), torch.zeros(8)

        def model(bias):
            return mirgemm.fp8_mm(x, w, bias=bias).mul_(2) + bias

        assert func.jvp(model, (bias,), (torch.ones(8),))[1].eq(3).all()

    def test_backward_through_vmap(self):
        ours, plain, x, bias = product()
        x.requires_grad_()
        actual, expected = (
            torch.autograd.grad(torch.vmap(f, (0, None))(x, bias).sin().sum(), x)[0]
            for f in (ours, plain)
        )
        assert_near(actual, expected)

    def test_a_vectorized_jacobian(self):
        ours, plain, *inputs = product()
        actual, expected = (
            torch.autograd.functional.jacobian(f, tuple(inputs), vectorize=True)
            for f in (ours, plain)
        )
        torch.testing.assert_close(actual, expected)

    @pytest.mark.parametrize("backend", [None, "aot_eager", "eager"])
    @pytest.mark.usefixtures("fresh_compiler")
    def test_dual_tensors(self, backend):
        ours, plain, x, bias = product()

        def tangent(f):
            with forward_ad.dual_level():
                y = f(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(bias, bias.cos()))
                return forward_ad.unpack_dual(y).tangent

        run = torch.compile(tangent, backend=backend, fullgraph=True) if backend else tangent
        actual = run(ours)
        assert actual is not None
        assert_near(actual, tangent(plain))


@pytest.mark.usefixtures("fresh_compiler")
def test_reduce_overhead_replays_the_backward_pass(device):
    w, scale = frozen(*mirgemm.quantize(normal((256, 384), BF16, device), (128, 128)))

    def layer(x):
        return mirgemm.fp8_mm(x, w, w_scale=scale, w_block=(128, 128), act_quant="group")

    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    exact = reference.dequantize(w, scale, (128, 128), dtype=F32).double()
    for _ in range(4):  # warm-up, capture and replays
        torch.compiler.cudagraph_mark_step_begin()
        x, grad = normal((16, 384), BF16, device).requires_grad_(), normal((16, 256), BF16, device)
        assert_near(torch.autograd.grad(compiled(x), x, grad)[0], grad.double() @ exact)


class TestRefusal:
    @pytest.mark.usefixtures("fresh_compiler")
    def test_a_compiled_model_runs_forward_and_raises_in_backward(self):
        def through_quantize(x, w):
            q, scale = mirgemm.quantize(x)
            return mirgemm.fp8_mm(q, w, scale)

        x, w = normal((3, 32), BF16, "cpu").requires_grad_(), normal((8, 32), E4M3, "cpu")
        y = torch.compile(through_quantize, fullgraph=True, dynamic=True)(x, w)
        assert_same_bits(y, through_quantize(x, w))
        with pytest.raises(RuntimeError, match=r"^mirgemm: fp8_mm has no gradient for x"):
            y.backward(torch.ones_like(y))

    @pytest.mark.parametrize("is_leaf", [True, False])
    def test_only_a_pass_that_asks_for_the_gradient_raises(self, is_leaf):
        x, w = torch.ones(2, 16, requires_grad=True), normal((8, 16), E4M3, "cpu")
        leaf = torch.ones(8, requires_grad=True)
        scale = leaf if is_leaf else leaf + 0

        def loss():
            return mirgemm.fp8_mm(x, w, None, scale).sum()

        expected = w.float().sum(0).expand(2, 16)
        assert_near(torch.autograd.grad(loss(), x)[0], expected)
        loss().backward(inputs=[x])
        assert_near(x.grad, expected)
        for ask in (
            lambda: loss().backward(),
            lambda: loss().backward(inputs=[x, scale]),
            lambda: torch.autograd.grad(loss(), scale),
            lambda: torch.autograd.grad(loss(), [x, leaf]),
        ):
            with pytest.raises(RuntimeError, match="no gradient for w_scale"):
                ask()

    def test_the_message_says_what_to_do(self):
        w, scale = mirgemm.quantize(torch.nn.Linear(32, 8).weight)
        y = mirgemm.fp8_mm(torch.ones(32), w, w_scale=scale)
        with pytest.raises(RuntimeError) as error:
            y.sum().backward()
        assert str(error.value) == (
            "mirgemm: fp8_mm has no gradient for w, of dtype torch.float8_e4m3fn; "
            "detach w, or make it under torch.no_grad()"
        )

    def test_opcheck_where_it_does_not_raise(self):
        arguments = torch.ones(3, device="meta"), [2, 5], E4M3, "message"
        results = torch.library.opcheck(torch.ops.mirgemm._refuse.default, arguments)
        assert set(results.values()) == {"SUCCESS"}


def adapter_gradients(model, forward, x):
    model.zero_grad()
    forward(x).square().mean().backward()
    return torch.cat([model.down.grad.flatten(), model.up.grad.flatten()])


def assert_trains(model, forward, device):
    x = normal((32, Lora.WIDTH), F32, device)
    with torch.no_grad():
        target = model(x)
        model.up.zero_()
    optimizer, losses = torch.optim.SGD([model.down, model.up], lr=3), []
    for _ in range(40):
        optimizer.zero_grad()
        loss = (forward(x) - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


class TestLora:
    @pytest.mark.parametrize("use_reentrant", [None, False, True])
    @pytest.mark.parametrize(("act_quant", "bound"), [("none", 2e-3), ("group", 0.1)])
    def test_it_trains(self, device, act_quant, bound, use_reentrant):
        model, x = Lora(device, act_quant, use_reentrant), normal((9, Lora.WIDTH), F32, device)
        expected = adapter_gradients(model, model.in_floats, x)
        assert_near(adapter_gradients(model, model, x), expected, bound)
        assert_trains(model, model, device)

    @pytest.mark.usefixtures("fresh_compiler")
    def test_it_trains_compiled_and_checkpointed_with_one_graph(self, device):
        # On a GPU, Inductor would spend long on Triton kernels that are none of ours.
        counter = CompileCounterWithBackend("inductor" if device == "cpu" else "aot_eager")
        model = Lora(device, use_reentrant=False)
        compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
        for m in (9, 2, 300):
            x = normal((m, Lora.WIDTH), F32, device)
            expected = adapter_gradients(model, model, x)
            assert_near(adapter_gradients(model, compiled, x), expected, 2e-3)
        assert_trains(model, compiled, device)
        assert counter.frame_count == 1

    def test_an_exported_model_has_gradients(self):
        model, x = Lora("cpu"), normal((9, Lora.WIDTH), F32, "cpu")
        exported = torch.export.export(model, (x,)).module()
        assert_near(adapter_gradients(exported, exported, x), adapter_gradients(model, model, x))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_are_counted_as_for_a_linear_layer(device):
    x = torch.ones(2, 5, 64, device=device, requires_grad=True)
    w, scale = mirgemm.quantize(torch.ones(24, 64, device=device))
    with FlopCounterMode(display=False) as counter:
        with torch.no_grad():
            mirgemm.fp8_mm(x, w, w_scale=scale, act_quant="token")
        torch.ops.mirgemm.fp8_mm(x, w, w_scale=scale).sum().backward()
    flops, ops = 2 * 10 * 24 * 64, torch.ops.mirgemm
    assert counter.get_flop_counts()["Global"] == {ops.fp8_mm: 2 * flops, ops._fp8_mm_grad_x: flops}
