"""What each of test_parallel.py's two processes runs. They make the same random tensors."""

import copy
import datetime
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import mirgemm
from mirgemm.parallel import Fp8ColwiseParallel, Fp8RowwiseParallel
from support import reference
from support.checks import assert_accurate, assert_same_bits
from support.data import BF16, E4M3, F32, bits
from support.graphs import compiled, summary
from support.layers import (
    FORMS,
    assert_same_state,
    exact_product,
    float_weight,
    make_layer,
    quantized_input,
    stored,
)

RANKS = 2
SIZES = {"whole_blocks": 256, "a_cut_block": 384, "uneven": 255, "odd_shards": 301, "one": 1}


def sharded(module, mesh, plan):
    return parallelize_module(copy.deepcopy(module), mesh, plan)


def own_part(tensor, mesh, dim=-1):
    return distribute_tensor(tensor, mesh, [Shard(dim)]).to_local()


def gathered(tensor):
    """Gloo cannot move FP8."""
    return (bits(tensor) if tensor.itemsize == 1 else tensor).full_tensor().view(tensor.dtype)


def assert_gradients(layer, y, x, whole):
    grad = torch.randn(y.shape)
    y.backward(grad)
    torch.testing.assert_close(layer.bias.grad.full_tensor(), grad.sum((0, 1)))
    torch.testing.assert_close(x.grad, grad @ float_weight(whole), rtol=1e-4, atol=1e-4)


def assert_same_layer(layer, whole):
    state = layer.state_dict()
    assert all(isinstance(tensor, DTensor) for tensor in state.values())
    state = {name: gathered(tensor) for name, tensor in state.items()}
    assert_same_state(state, whole.state_dict())
    assert (
        stored(layer)[0].to_local().untyped_storage().nbytes() <= whole.weight.nbytes * 0.51 + 200
    )


def columns(form, n, mesh):
    whole = make_layer(form, 160, n)
    layer = sharded(whole, mesh, Fp8ColwiseParallel(output_layouts=Replicate()))
    x = torch.randn(2, 9, 160, requires_grad=True)
    y = layer(x)
    assert_accurate(y.detach().contiguous(), exact_product(whole, x))
    assert_gradients(layer, y, x, whole)
    assert_same_layer(layer, whole)


def rows(form, k, mesh):
    whole = make_layer(form, k, 160)
    layer = sharded(whole, mesh, Fp8RowwiseParallel(input_layouts=Replicate()))
    x = torch.randn(2, 9, k, requires_grad=True)
    y = layer(x)
    parts = [quantized_input(whole, part) for part in x.detach().chunk(RANKS, -1)]
    seen = torch.cat([reference.dequantize(*part, dtype=F32) for part in parts], -1)
    expected = reference.fp8_mm(seen, float_weight(whole), bias=whole.bias.detach())
    assert_accurate(y.detach(), expected)
    assert_gradients(layer, y, x, whole)
    assert_same_layer(layer, whole)


def mlp(recipe, hidden, mesh, layout=None):
    """Returns it whole and sharded, with the shards of the hidden values left where they are."""
    whole = nn.Sequential(nn.Linear(128, hidden), nn.ReLU(), nn.Linear(hidden, 128))
    if recipe:
        mirgemm.quantize_model(whole, recipe)
    plan = {
        "0": Fp8ColwiseParallel(input_layouts=layout),
        "2": Fp8RowwiseParallel(output_layouts=layout),
    }
    return whole, sharded(whole, mesh, plan)


def like_the_whole(recipe, hidden, mesh):
    whole, model = mlp(recipe, hidden, mesh)
    x = torch.randn(20, 128)
    torch.testing.assert_close(model(x), whole(x))


def only_a_grid_that_is_cut_is_replicated(mesh):
    for k, placement in (512, Shard(1)), (384, Replicate()):
        layer = sharded(make_layer("block", k, 256), mesh, Fp8RowwiseParallel())
        assert layer.weight_scale.placements == (placement,)


def sequence_parallel(mesh):
    whole, model = mlp("block", 256, mesh, layout=Shard(1))
    x = torch.randn(3, 8, 128)
    torch.testing.assert_close(model(own_part(x, mesh, 1)), own_part(whole(x).detach(), mesh, 1))


def dtensors_in_and_out(mesh):
    whole = make_layer("row", 64, 33)
    layer = sharded(whole, mesh, Fp8ColwiseParallel(use_local_output=False))
    x = torch.randn(5, 64)
    y = layer(input=DTensor.from_local(x, mesh, [Replicate()]))
    assert y.placements == (Shard(1),)
    torch.testing.assert_close(y.full_tensor(), whole(x))


def casts_and_loads(mesh):
    (whole, model), (_, other) = mlp("block", 384, mesh), mlp("block", 384, mesh)
    other.load_state_dict(model.state_dict())
    other.to(BF16)
    assert_same_layer(other[2], whole[2].to(BF16))
    x = torch.randn(4, 128, dtype=BF16)
    assert_same_bits(other(x), copy.deepcopy(model).bfloat16()(x))
    with torch.autocast("cpu", BF16):
        assert model(x.float()).dtype == BF16


def a_distributed_checkpoint_round_trips(mesh):
    (whole, model), (_, other) = mlp("block", 384, mesh), mlp("block", 384, mesh)
    dcp.save(model.state_dict(), checkpoint_id="checkpoint")
    dcp.load(other.state_dict(), checkpoint_id="checkpoint")
    for index in (0, 2):
        assert_same_layer(other[index], whole[index])


def a_distributed_checkpoint_is_resharded(mesh):
    (whole, model), (other_whole, other) = mlp("block", 384, mesh), mlp("block", 384, mesh)
    dcp.save(model.state_dict(), checkpoint_id="sharded")
    dcp.load(other_whole.state_dict(), checkpoint_id="sharded")
    assert_same_state(other_whole.state_dict(), whole.state_dict())

    x = torch.randn(4, 128)
    assert not torch.equal(other(x), model(x))
    dcp.save(whole.state_dict(), checkpoint_id="whole")
    dcp.load(other.state_dict(), checkpoint_id="whole")
    assert_same_bits(other(x), model(x))


def the_first_rank_is_the_source(mesh):
    whole = make_layer("block", 64, 384)
    own = copy.deepcopy(whole)
    if mesh.get_rank():
        bits(own.weight).zero_()
        own.weight_scale.zero_()
    assert_same_layer(sharded(own, mesh, Fp8ColwiseParallel()), whole)


def misuse_is_refused(mesh):
    layer = sharded(make_layer("row", 8, 8), mesh, Fp8ColwiseParallel())
    with pytest.raises(ValueError, match="sharded already"):
        parallelize_module(layer, mesh, Fp8RowwiseParallel())
    with pytest.raises(RuntimeError, match="cannot be sharded as floats"):
        parallelize_module(make_layer("row", 8, 8), mesh, ColwiseParallel(), src_data_rank=None)
    with pytest.raises(RuntimeError, match="sharded layer cannot be requantized"):
        layer.requantize_(torch.ones(8, 8))
    for each in layer, sharded(make_layer("weight_only", 8, 8), mesh, Fp8RowwiseParallel()):
        with pytest.raises(RuntimeError, match="input must be bfloat16"):
            each(torch.ones(2, 8).to(E4M3))
        for read in torch.Tensor.double, lambda weight: weight.to_local():
            with pytest.raises(RuntimeError, match="sharded FP8 weight cannot be read"):
                read(each.weight)
        assert (each.weight.dtype, bits(each.weight).full_tensor().shape) == (F32, (8, 8))


@torch.no_grad()
def compiled_columns_share_a_launch(mesh):
    plan = {"0": Fp8ColwiseParallel(), "1": Fp8ColwiseParallel(), "2": Fp8RowwiseParallel()}
    layers = nn.ModuleList(make_layer("block", 384, 384) for _ in plan)
    gate, up, down = sharded(layers, mesh, plan)

    def gated(x):
        return down(gate(x) * up(x))

    x = torch.randn(20, 384)
    y, graph = compiled(gated, x)
    torch.testing.assert_close(y, gated(x))
    assert summary(graph) == "multi_mm mm"


def a_collective_writes_to_a_weight(mesh):
    whole = make_layer("row", 16, 8)
    own = copy.deepcopy(whole)
    if mesh.get_rank():
        own.requantize_(torch.randn(8, 16))
    dist.broadcast(own.weight, 0)
    torch.testing.assert_close(float_weight(own), float_weight(whole))
    dist.all_reduce(own.weight.data)
    torch.testing.assert_close(float_weight(own), 2 * float_weight(whole))


def ddp_gives_each_rank_the_first_ones_bits(mesh):
    whole = nn.Sequential(make_layer("block", 160, 160, dtype=BF16), nn.BatchNorm1d(160))
    own = copy.deepcopy(whole)
    if mesh.get_rank():
        own[0].requantize_(torch.randn(160, 160))
    nn.parallel.DistributedDataParallel(own.eval())(torch.randn(4, 160)).sum().backward()
    assert_same_state(own.state_dict(), whole.state_dict())


CHECKS = {
    **{
        f"{check.__name__}-{form}-{label}": partial(check, form, size)
        for check in (columns, rows)
        for form in FORMS
        for label, size in SIZES.items()
        if form in ("row", "block") or label == "odd_shards"
    },
    "mlp-block": partial(like_the_whole, "block", 512),
    "mlp-weight_only-uneven": partial(like_the_whole, "weight_only", 301),
    "mlp-float": partial(like_the_whole, None, 64),
    **{
        check.__name__: check
        for check in (
            only_a_grid_that_is_cut_is_replicated,
            sequence_parallel,
            dtensors_in_and_out,
            casts_and_loads,
            a_distributed_checkpoint_round_trips,
            a_distributed_checkpoint_is_resharded,
            the_first_rank_is_the_source,
            misuse_is_refused,
            a_collective_writes_to_a_weight,
            ddp_gives_each_rank_the_first_ones_bits,
            compiled_columns_share_a_launch,
        )
    },
}


def run(rank, folder, checks):
    """Stops at the first failure, after which the ranks' collectives would no longer pair up."""
    torch.set_num_threads(1)
    os.chdir(folder)
    store = dist.FileStore(str(folder / "store"), RANKS)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    mesh = init_device_mesh("cpu", (RANKS,))
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            check(mesh)
        except Exception as error:
            raise AssertionError(f"{name} failed on rank {rank}") from error
    dist.barrier()
    dist.destroy_process_group()
    (folder / f"passed{rank}").write_text("\n".join(checks))
    # PyTorch keeps a mesh's group alive, and so gloo's threads. One that takes the GIL to free a
    # tensor while Python shuts down aborts the process, so the process ends without shutting down.
    os._exit(0)


def assert_all_pass(checks, folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(run, (folder, checks), RANKS)
    for rank in range(RANKS):
        assert (folder / f"passed{rank}").read_text().split() == list(checks)
