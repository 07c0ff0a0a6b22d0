"""Layers that train in FP8, and the results of one step through them."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mirgemm
from mirgemm._library import named_arguments
from support.checks import assert_near, assert_same_bits

RECIPES = ["row", "block", "tensor"]
BOUND = 0.07  # the documented one, for each product


def enabled(model, recipe="row", **options):
    """A copy that trains in FP8."""
    model = copy.deepcopy(model)
    assert mirgemm.enable_fp8_training(model, recipe, **options).converted
    return model


def step(model, grad, *inputs):
    """The output, and the gradients of the float inputs and of the parameters that train."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = model(*inputs)
    leaves = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.dtype))]


def exact_step(model, grad, *inputs):
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    return step(copy.deepcopy(model).double(), grad, *inputs)


def assert_all_near(actual, expected, bound=BOUND):
    for ours, exact in zip(actual, expected, strict=True):
        assert_near(ours, exact, bound)


def assert_all_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)


def saved_by(function, *inputs):
    """The tensors that a call keeps for its backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function(*inputs)
    return saved


class Products(TorchDispatchMode):
    """Records the operator and the arguments of each FP8 product, and of fp8_wgrad apart."""

    def __init__(self):
        super().__init__()
        self.calls, self.wgrads = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        ops = torch.ops.mirgemm
        if operator.overloadpacket in (ops.fp8_mm, ops.fp8_grouped_mm):
            self.calls.append((operator, named_arguments(operator, args, kwargs or {})))
        elif operator.overloadpacket is ops.fp8_wgrad:
            self.wgrads.append(named_arguments(operator, args, kwargs or {}))
        return operator(*args, **kwargs or {})

    @property
    def count(self):
        return len(self.calls) + len(self.wgrads)

    def are_all_fp8(self):
        return all(call["x"].itemsize == 1 for _, call in self.calls)

    def have_aligned_wgrads(self):
        operands = [call[name] for call in self.wgrads for name in ("grad_t", "x_t")]
        return all(each.is_contiguous() and each.shape[1] % 16 == 0 for each in operands)

    def hopper_plans(self):
        return [mirgemm.explain(operator, **call, target="h100") for operator, call in self.calls]


def assert_replays(run, *inputs):
    """A captured step must follow new values of its inputs, which are permuted ones here."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        results = run(*inputs)
    for x in inputs:
        x.copy_(x.flatten().roll(7).view_as(x))
    graph.replay()
    assert_all_same(results, run(*inputs))
