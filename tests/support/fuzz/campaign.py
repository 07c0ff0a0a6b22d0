"""Which calls to make, and which kernels to force on each. Only the planner says which fit."""

import random
from collections import Counter

import torch

from mirgemm import _kernels
from support.fuzz.calls import draw_call
from support.kernels import CATALOGUE, device_of, runs_on_this_gpu

# They share the call's tensors and its reference, which cost more than a launch.
_KERNELS_PER_CALL = 8
_DRAWS_PER_AIM = 20_000


def kernels_for(device):
    """All that the device can run. The meta device stands for an H100."""
    if device == "cpu":
        one = torch.ones(1, 1, dtype=torch.float8_e4m3fn)
        able = _able(_kernels.plan(one, one))
        # Not torch_scaled_mm, as PyTorch 2.11 takes no row scales on a CPU.
        return [kernel for kernel in CATALOGUE if kernel.name in able | {"torch_linear"}]
    # Only the planner can pick a fused kernel, for the calls that are drawn with no kernel in mind.
    kernels = [kernel for kernel in CATALOGUE if device_of(kernel) == "cuda" and not kernel.fuses]
    return kernels if device == "meta" else list(filter(runs_on_this_gpu, kernels))


def campaign(seed, kernels, *, reach, calls, largest, suits=lambda call, kernel: True):
    """Yields calls, each with the names of the kernels to force on it.

    It ends once there were `calls` of them, and each kernel has had `reach` that `suits` accepts.
    No tensor has more than `largest` elements.
    """
    rng, counts = random.Random(seed), Counter()
    on_cpu = any(device_of(kernel) == "cpu" for kernel in kernels)

    def draw(aim):
        while (call := draw_call(rng, aim)).largest > largest:
            pass
        return call

    def takers(call):
        if 0 in call.sizes:  # no kernel would do any work
            return set()
        target = None if on_cpu else "h100"
        arguments = call.arguments("cpu" if on_cpu else "meta")
        return _able(_kernels.plan(**arguments, op=call.op, target=target))

    def draw_for(kernel):
        obstacles = Counter()
        with _kernels.forced(kernel.name):
            for call in (draw(kernel) for _ in range(_DRAWS_PER_AIM)):
                try:
                    if suits(call, kernel) and (able := takers(call)):
                        return call, able
                except RuntimeError as error:
                    if "can run this call" not in str(error):
                        raise
                    obstacles[str(error).rpartition(": ")[2]] += 1
        raise AssertionError(f"no call was drawn that {kernel.name} can run: {obstacles}")

    made = 0
    while True:
        neediest = sorted(rng.sample(kernels, len(kernels)), key=lambda kernel: counts[kernel.name])
        if made >= calls and counts[neediest[0].name] >= reach:
            return
        made += 1
        if made <= calls and rng.random() < 0.35:
            call = draw(None)
            able = takers(call) if call.is_product else set()
        else:
            call, able = draw_for(neediest[0])
        chosen = [k.name for k in neediest if k.name in able and suits(call, k)][:_KERNELS_PER_CALL]
        counts.update(chosen)
        # On a CPU, a forced kernel also sets a conversion's instruction set.
        converts = call.op in ("quantize", "quantize_dual", "dequantize")
        yield call, [k.name for k in kernels] if on_cpu and converts else chosen


def _able(plan):
    return {candidate.name for candidate in plan.candidates if candidate.obstacle is None}
