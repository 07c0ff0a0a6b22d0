"""Training in FP8 on two gloo processes on the CPU. Both make the same random tensors."""

import copy
from functools import partial

import pytest
import torch

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import mirgemm
from mirgemm.parallel import Fp8ColwiseParallel, Fp8RowwiseParallel
from support import experts, ranks
from support.checks import GRADIENT_BOUNDS, assert_near, assert_same_bits
from support.data import BF16, F32
from support.training import RECIPES, Products, assert_all_near, enabled, exact_step, step

WIDTH = 128


def mlp(hidden=256):
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


def whole(tensors):
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]


def assert_averages_gradients(model, twin, batches, mesh):
    """Each rank takes one of the batches, and the twin takes them all."""
    model(*batches[mesh.get_rank()]).square().mean().backward()
    terms = []
    for inputs in batches:
        twin(*inputs).square().mean().backward()
        terms.append([p.grad.float() for p in twin.parameters() if p.requires_grad])
        twin.zero_grad()
    grads = whole(p.grad for p in model.parameters() if p.requires_grad)
    means = [(a + b) / 2 for a, b in zip(*terms, strict=True)]
    assert_all_near(grads, means, GRADIENT_BOUNDS[batches[0][0].dtype])


def ddp(mesh):
    twin = enabled(mlp())
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(twin))
    assert_averages_gradients(model, twin, torch.randn(2, 1, 33, WIDTH), mesh)


def fsdp(recipe, dtype, mesh):
    """The first layer is gathered again for the backward pass, and so is the frozen one."""
    twin = nn.Sequential(*mlp(255), mirgemm.Fp8Linear(WIDTH, 64, False, recipe=recipe))
    model = copy.deepcopy(twin := enabled(twin, recipe))
    for part in model[0], model[3], model:
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, F32))
    batches = torch.randn(2, 1, 33, WIDTH, dtype=dtype, requires_grad=True)
    assert_averages_gradients(model, twin.to(dtype), batches, mesh)


def fsdp_experts(mesh):
    twin = enabled(experts.float_experts(), "block")
    model = fully_shard(copy.deepcopy(twin), mesh=mesh, reshard_after_forward=True)
    assert_averages_gradients(model, twin, [experts.inputs(40) for _ in range(2)], mesh)


def split(model, mesh, layout=None):
    plan = {
        "0": ColwiseParallel(input_layouts=layout, use_local_output=False),
        "2": RowwiseParallel(output_layouts=layout),
    }
    return ranks.sharded(model, mesh, plan)


def tensor_parallel(recipe, hidden, mesh):
    plain, data = mlp(hidden), torch.randn(2, 3, 50, WIDTH)
    with Products() as products:
        results = step(split(enabled(plain, recipe), mesh), *data)
    assert products.count == 6
    assert_all_near(whole(results), exact_step(plain, *data))


def whole_blocks_give_one_ranks_results(mesh):
    model, data = enabled(mlp(), "block"), torch.randn(2, 150, WIDTH)
    assert_all_near(whole(step(split(model, mesh), *data)), step(model, *data), 1e-3)


def sequence_parallel(mesh):
    model, data = enabled(mlp(), "block"), torch.randn(2, 3, 8, WIDTH)
    with torch.autocast("cpu", BF16):
        parts = (ranks.own_part(each, mesh, 1) for each in data)
        results, expected = step(split(model, mesh, Shard(1)), *parts), step(model, *data)
    expected[:2] = (ranks.own_part(each, mesh, 1) for each in expected[:2])
    assert_all_near(whole(results), expected, 2e-2)


def replicated_weights(mesh):
    plain, data = mlp(), torch.randn(2, 50, WIDTH)
    model = distribute_module(enabled(plain), mesh)
    for placement in Shard(0), Replicate():
        parts = (DTensor.from_local(x, mesh).redistribute(mesh, [placement]) for x in data)
        assert_all_near(whole(step(model, *parts)), exact_step(plain, *data))
    with pytest.raises(RuntimeError, match="input must be a DTensor"):
        model(data[0])


def the_loss_follows_one_ranks(mesh):
    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for x in batches:
            (loss := (model(x) - x.roll(1, -1)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    model, batches = enabled(mlp(), "row"), torch.randn(30, 101, WIDTH)
    actual, expected = list(losses(split(model, mesh))), list(losses(model))
    assert expected[-1] < expected[0] / 2
    assert actual == pytest.approx(expected, rel=0.01)


def compiled_tensor_parallel(mesh):
    model, data = split(enabled(mlp()), mesh), torch.randn(2, 50, WIDTH)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_all_near(whole(step(compiled, *data)), whole(step(model, *data)), 1e-3)


def frozen_tensor_parallel(mesh):
    mirgemm.quantize_model(model := mlp(384), "block")
    plan = {"0": Fp8ColwiseParallel(), "2": Fp8RowwiseParallel()}
    default, fp8 = (ranks.sharded(each, mesh, plan) for each in (model, enabled(model)))
    data = torch.randn(2, 50, WIDTH)
    with Products() as products:
        y, grad_x, *_ = step(fp8, *data)
    assert products.count == 4
    expected = step(default, *data)
    assert_same_bits(y, expected[0])
    assert_near(grad_x, expected[1], 0.07)


CHECKS = {
    **{f"fsdp-{recipe}": partial(fsdp, recipe, F32) for recipe in RECIPES},
    "fsdp-mixed_precision": partial(fsdp, "row", BF16),
    **{f"tensor_parallel-{recipe}": partial(tensor_parallel, recipe, 301) for recipe in RECIPES},
    **{
        check.__name__: check
        for check in (
            ddp,
            fsdp_experts,
            whole_blocks_give_one_ranks_results,
            sequence_parallel,
            replicated_weights,
            the_loss_follows_one_ranks,
            compiled_tensor_parallel,
            frozen_tensor_parallel,
        )
    },
}


# One test, as starting the processes takes longer than all of their checks.
def test_two_ranks_train_as_one_does(tmp_path, monkeypatch):
    ranks.assert_all_pass(CHECKS, tmp_path, monkeypatch)
