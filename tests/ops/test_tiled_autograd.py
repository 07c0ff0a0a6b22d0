"""tiled_mm's derivatives, and the rest of what PyTorch's transforms need of it."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import mirgemm
from support.checks import assert_same_bits, check_each
from support.data import BF16, F16, F32, FLOATS, normal
from support.tiled import SPACINGS, TiledCase
from support.tiled_suites import ORDERS

# Of a gradient's dtype: little more than its one rounding.
BOUNDS = {BF16: 2.5e-3, F16: 3e-4, F32: 1e-6}
SMALL = TiledCase(37, 50, 70)


def plain(a, b):
    return a @ b.mT


def assert_near(actual, exact, bound=None):
    assert actual.shape == exact.shape
    error = (actual.double() - exact.double()).norm()
    assert error <= (bound or BOUNDS[actual.dtype]) * exact.double().norm()


def check_gradients(case, device, bound=None):
    arguments = case.arguments(device)
    inputs = [arguments[name].requires_grad_() for name in "ab"]
    doubles = [tensor.detach().double().requires_grad_() for tensor in inputs]
    c = mirgemm.tiled_mm(**arguments)
    grad = normal(c.shape, c.dtype, device)
    expected = torch.autograd.grad(plain(*doubles), doubles, grad.double())
    for actual, exact in zip(torch.autograd.grad(c, inputs, grad), expected, strict=True):
        assert actual.dtype == case.dtype
        assert_near(actual, exact, bound)


def products_in(function, *args):
    nodes = make_fx(function)(*args).graph.nodes
    return [node for node in nodes if node.target is torch.ops.mirgemm.tiled_mm.default]


class TestGradients:
    def test_every_dtype_and_order(self, device):
        cases = [
            replace(SMALL, dtype=dtype, out=out, **order)
            for dtype, out, order in product(FLOATS, FLOATS, ORDERS)
        ]
        check_each(cases, lambda case: check_gradients(case, device))

    def test_batches(self, device):
        cases = [
            replace(SMALL, batch=(2, 3), dtype=dtype, out=dtype, a_spacing=a, b_spacing=b)
            for dtype, a, b in product((F32, BF16), SPACINGS, (*SPACINGS, "shared"))
        ]
        check_each(cases, lambda case: check_gradients(case, device))

    def test_empty_sizes(self, device):
        cases = [TiledCase(*size) for size in ((0, 8, 16), (3, 0, 16), (3, 8, 0))]
        cases += [TiledCase(3, 8, 16, (0,), b_spacing=how) for how in ("dense", "shared")]
        check_each(cases, lambda case: check_gradients(case, device))

    def test_tf32(self, device):
        check_gradients(replace(SMALL, precision="tf32"), device, bound=2**-10)

    @pytest.mark.parametrize(("dtype", "expected"), [(F32, "tf32"), (BF16, "fp32")], ids=str)
    def test_only_float32_operands_pass_their_precision_on(self, dtype, expected):
        def loss(a, b):
            return mirgemm.tiled_mm(a, b, precision="tf32", out_dtype=F32).sum()

        a = normal((4, 8), dtype, "cpu")
        _, *backward = products_in(func.grad(loss, (0, 1)), a, a.clone())
        assert [node.kwargs.get("precision", "fp32") for node in backward] == [expected] * 2

    def test_a_float32_gradient_keeps_its_range_beside_float16(self, device):
        a = normal((9, 40), F16, device).requires_grad_()
        b, grad = normal((30, 40), F16, device, 1e-3), normal((9, 30), F32, device, 1e5)
        mirgemm.tiled_mm(a, b, out_dtype=F32).backward(grad)
        assert_near(a.grad, grad.double() @ b.double())

    def test_one_tensor_may_be_both_operands(self, device):
        a = normal((2, 9, 40), F32, device).requires_grad_()
        ours, exact = (torch.autograd.grad(f(a, a).sum(), a)[0] for f in (mirgemm.tiled_mm, plain))
        assert_near(ours, exact)

    @pytest.mark.parametrize("trained", [0, 1])
    def test_an_operand_is_saved_only_for_the_others_gradient(self, trained):
        operands, saved = [normal((4, 8), F32, "cpu") for _ in range(2)], []
        operands[trained].requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            mirgemm.tiled_mm(*operands)
        assert [tensor.data_ptr() for tensor in saved] == [operands[1 - trained].data_ptr()]


@pytest.mark.parametrize("b_shape", [(4, 5), (2, 4, 5)], ids=str)
class TestOtherModes:
    @pytest.fixture
    def operands(self, b_shape):
        return normal((2, 3, 5), F32, "cpu"), normal(b_shape, F32, "cpu")

    @pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
    @pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
    def test_second_derivatives(self, operands, outer, inner):
        def hessian(product):
            return outer(inner(lambda a, b: product(a, b).sin().sum(), (0, 1)), (0, 1))(*operands)

        ours, exact = (tree_leaves(hessian(f)) for f in (mirgemm.tiled_mm, plain))
        for actual, expected in zip(ours, exact, strict=True):
            assert_near(actual, expected, 1e-5)

    def test_double_backward(self, operands):
        def penalty_gradients(product):
            inputs = [tensor.clone().requires_grad_() for tensor in operands]
            grads = torch.autograd.grad(product(*inputs).square().sum(), inputs, create_graph=True)
            return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

        for actual, expected in zip(
            *map(penalty_gradients, (mirgemm.tiled_mm, plain)), strict=True
        ):
            assert_near(actual, expected)

    @pytest.mark.parametrize("out", [F32, BF16], ids=str)
    def test_both_operands_may_have_tangents(self, operands, out):
        with forward_ad.dual_level():
            a, b = (forward_ad.make_dual(t, torch.randn_like(t)) for t in operands)
            ours = forward_ad.unpack_dual(mirgemm.tiled_mm(a, b, out_dtype=out)).tangent
            exact = forward_ad.unpack_dual(plain(a, b)).tangent
        assert ours.dtype == out
        assert_near(ours, exact, 2 * BOUNDS[out])  # each term is rounded, and then their sum

    def test_flops_are_counted_as_matmuls_are(self, operands):
        def count(product):
            with FlopCounterMode(display=False) as counter:
                product(*(t.clone().requires_grad_() for t in operands)).sum().backward()
            return counter.get_total_flops()

        assert count(mirgemm.tiled_mm) == count(plain) == 3 * 2 * 6 * 4 * 5


class TestVmap:
    @pytest.mark.parametrize(
        ("a", "b", "dims", "calls"),
        [
            ((3, 4, 8), (5, 8), (0, None), 1),
            ((2, 3, 4, 8), (5, 8), (1, None), 1),
            ((4, 8), (5, 3, 8), (None, 1), 1),
            ((3, 2, 4, 8), (2, 5, 8), (0, None), 1),
            ((3, 2, 4, 8), (3, 2, 5, 8), (0, 0), 1),
            ((3, 2, 4, 8), (3, 5, 8), (0, 0), 3),
            ((2, 4, 8), (3, 5, 8), (None, 0), 3),
            ((0, 4, 8), (0, 5, 8), (0, 0), 1),
        ],
        ids=str,
    )
    def test_makes_one_call_where_it_can(self, a, b, dims, calls):
        operands = normal(a, F32, "cpu"), normal(b, F32, "cpu")
        mapped = torch.vmap(mirgemm.tiled_mm, dims)
        assert_near(mapped(*operands), torch.vmap(plain, dims)(*operands))
        assert len(products_in(lambda a, b: mapped(a, b), *operands)) == calls

    @pytest.mark.parametrize(
        ("a", "b", "dims", "message"),
        [
            ((3, 8), (5, 8), (0, None), "a must have at least 2 dimensions"),
            ((4, 8), (3, 8), (None, 0), "b must have at least 2 dimensions"),
            ((3, 8), (3, 8), (0, 0), "a must have at least 2 dimensions"),
            ((3, 4, 8), (3, 5, 8), (0, None), "b must be 2-D or have the leading sizes"),
        ],
        ids=str,
    )
    def test_a_call_that_is_bad_for_one_sample_is_refused(self, a, b, dims, message):
        with pytest.raises(RuntimeError, match=message):
            torch.vmap(mirgemm.tiled_mm, dims)(torch.ones(a), torch.ones(b))


class TestDynamicShapes:
    @pytest.mark.usefixtures("fresh_compiler")
    @pytest.mark.parametrize("shares_b", [False, True])
    def test_one_graph_trains_at_every_size(self, device, shares_b):
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(mirgemm.tiled_mm, backend=counter, fullgraph=True, dynamic=True)
        for batch, m, n, k in (2, 3, 5, 7), (4, 130, 9, 64), (3, 3, 3, 3):
            a = normal((batch, m, k), F32, device).requires_grad_()
            b = normal((n, k) if shares_b else (batch, n, k), F32, device).requires_grad_()
            grad = normal((batch, m, n), F32, device)
            results = [f(a, b) for f in (compiled, mirgemm.tiled_mm)]
            ours, eager = ([c, *torch.autograd.grad(c, (a, b), grad)] for c in results)
            for actual, expected in zip(ours, eager, strict=True):
                assert_same_bits(actual, expected)
        assert counter.frame_count == 1

    def test_every_size_may_depend_on_data(self):
        shapes = ShapeEnv()
        with FakeTensorMode(shape_env=shapes):
            batch, m, n, k = (torch.zeros(9).nonzero().shape[0] for _ in range(4))
            c = mirgemm.tiled_mm(torch.empty(batch, m, k), torch.empty(batch, n, k))
        assert str(c.shape) == str(torch.Size([batch, m, n]))
        assert shapes.guards == []
