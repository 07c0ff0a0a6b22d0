"""Runs drawn calls. Products are held to float64 element by element, and conversions to the bit."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._pytree import tree_leaves

import mirgemm
from mirgemm import _kernels
from support import fused, mixture, reference, wgrad
from support.checks import assert_same_bits, assert_within, check_each, element_bounds
from support.data import BF16, FLOATS
from support.poison import poisoned
from support.tiled import Expected

GUARD_BYTES = 1024
PLANNERS_CHOICE = ""  # as a pattern to force

_THREADS = 4
_BUSY_CYCLES = 50_000_000  # long enough for each thread to queue many calls behind it


def run(call, arguments, kernel):
    """The results, in a tuple."""
    with _kernels.forced(kernel):
        results = getattr(mirgemm, call.op)(**arguments)
    return tuple(tree_leaves(results))


def check_call(call, kernels, device):
    """On the planner's choice of kernel, and on each of these."""
    arguments = call.arguments(device, GUARD_BYTES)
    before = _every_byte(arguments)
    try:
        with poisoned():
            results = {name: run(call, arguments, name) for name in (PLANNERS_CHOICE, *kernels)}
        check_results(call, arguments, results, device)
        assert torch.equal(_every_byte(arguments), before), f"one of {kernels} wrote to an input"
    except (AssertionError, RuntimeError) as error:
        raise type(error)(f"{call} on {kernels}\n{error}") from error


def check_results(call, arguments, results, device):
    """`results` has those of `run` on `device`, by kernel."""
    if check := (fused.CHECKS | wgrad.CHECKS).get(call.op):
        check_each(results, lambda name: check(results[name], arguments))
        return
    if call.op == "fp8_experts":
        check_each(results, lambda name: mixture.assert_plausible(*results[name], arguments))
        return
    if not call.is_product:
        expected = getattr(reference, call.op)(**arguments)
        expected = expected if isinstance(expected, tuple) else (expected,)
        check_each(results, lambda name: _assert_all_same(results[name], expected))
        return
    exact, bounds, dtype = _expected_product(call, arguments, device)
    products = {name: y for name, (y,) in results.items()}
    for y in products.values():
        assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, dtype, True)
    # All at once spares waiting for a GPU after each.
    if not ((torch.stack([*products.values()]) - exact).abs_() <= bounds).all():
        check_each(products, lambda name: assert_within(products[name], exact, bounds))


def check_repeats(calls, device):
    """Takes pairs of a call and a kernel. Threads, each with a stream, make them all at once."""
    jobs = [(call, call.arguments(device, GUARD_BYTES), kernel) for call, kernel in calls]
    expected = [run(*job) for job in jobs]
    main = torch.cuda.current_stream() if device == "cuda" else None

    def repeat(thread):
        order = random.Random(thread).sample(range(len(jobs)), len(jobs))
        if main is None:
            return {index: run(*jobs[index]) for index in order}
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(main)
            results = {index: run(*jobs[index]) for index in order}
        stream.synchronize()
        return results

    if main is not None:
        torch.cuda._sleep(_BUSY_CYCLES)
    with ThreadPoolExecutor(_THREADS) as pool:
        repeats = list(pool.map(repeat, range(_THREADS)))

    def check(label):
        index = labels[label]
        for part, wanted in enumerate(expected[index]):
            found = torch.stack([results[index][part] for results in repeats])
            assert_same_bits(found, wanted.expand_as(found))

    labels = {f"{call} on {kernel!r}": index for index, (call, _, kernel) in enumerate(jobs)}
    check_each(labels, check)


def _expected_product(call, arguments, device):
    """The float64 result, how far each element may be from it, and the dtype that it is to have."""
    if call.op == "tiled_mm":
        expected = Expected(**arguments, device=device)
        return expected.exact, expected.each, expected.dtype
    x = arguments["x"]
    dtype = arguments["out_dtype"] or (x.dtype if x.dtype in FLOATS else BF16)
    product = getattr(reference, call.op)(**reference.quantized_beforehand(arguments))
    bounds_of = BF16 if arguments["accum"] == "fast" else None  # which promises none of its own
    return product.exact, element_bounds(product, dtype, bounds_of=bounds_of), dtype


def _assert_all_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.is_contiguous()
        assert_same_bits(actual, wanted)


def _every_byte(arguments):
    """Of the tensors' storages, and so of the guards too."""
    tensors = [value for value in tree_leaves(arguments) if isinstance(value, torch.Tensor)]
    return torch.cat([t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in tensors])
