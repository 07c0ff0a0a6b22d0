"""FSDP2, in two gloo processes on the CPU. Both make the same random tensors."""

import copy
from functools import partial

import pytest
import torch

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from mirgemm import Fp8Experts
from mirgemm.parallel import Fp8ColwiseParallel
from support import ranks
from support.checks import assert_same_bits
from support.data import BF16, E4M3, F32, bits
from support.layers import FORMS, assert_same_state, float_weight, make_layer


def network(form="block", n=255, device="cpu"):
    layers = nn.Linear(16, 160), make_layer(form, 160, n), make_layer(form, n, 8)
    return nn.Sequential(*layers).to(device)


def sharded(whole, mesh, **options):
    """The second layer is gathered again for the backward pass, and the third stays gathered."""
    model = copy.deepcopy(whole)
    fully_shard(model[1], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def assert_holds(model, whole):
    state = model.state_dict().items()
    state = {name: ranks.gathered(t) if isinstance(t, DTensor) else t for name, t in state}
    assert_same_state(state, whole.state_dict())


def assert_computes_like(model, whole, dtype=F32, device="cpu"):
    for _ in range(2):
        x = torch.randn(4, 16, dtype=dtype, device=device)
        y, expected = model(x), whole(x)
        assert_same_bits(y, expected)
        (y.sum() + expected.sum()).backward()
        grad = model[0].weight.grad.to(device).full_tensor()
        assert_same_bits(grad.to(dtype), whole[0].weight.grad)
        model.zero_grad()
        whole.zero_grad()


def trains(form, n, mesh, **options):
    model = sharded(whole := network(form, n), mesh, **options)
    assert_computes_like(model, whole)
    assert_holds(model, whole)
    codes = model.state_dict()["1.weight"].to_local()
    assert codes.untyped_storage().nbytes() <= -(-n // mesh.shape[-1]) * 160


def trains_with_another_dimension_sharded(mesh):
    trains("block", 256, mesh, shard_placement_fn=lambda parameter: Shard(parameter.dim() - 1))


def trains_with_replicas(mesh):
    for shape in (1, 2), (2, 1):
        trains("row", 255, init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")))


def trains_in_mixed_precision(mesh):
    model = sharded(whole := network(), mesh, mp_policy=MixedPrecisionPolicy(BF16, F32))
    shown = set()
    model[1].register_forward_pre_hook(lambda layer, _: shown.add(layer.weight.dtype))
    assert_computes_like(model, copy.deepcopy(whole).to(BF16), BF16)
    assert (shown, model[1].weight.dtype) == ({BF16}, F32)
    assert_holds(model, whole)


def trains_after_a_move(mesh):
    """This is how fully_shard moves a model to the GPU."""
    model = copy.deepcopy(whole := network())
    for tensor in model[1].weight, model[1].weight_scale:
        torch.utils.swap_tensors(tensor, nn.Parameter(copy.deepcopy(tensor)))
    assert_computes_like(fully_shard(model, mesh=mesh), whole)


def trains_while_the_floats_cannot_be_freed(mesh):
    """As in pinned memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.UntypedStorage, "resizable", lambda _: False)
        trains("row", 255, mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))


def trains_compiled(mesh):
    model = sharded(whole := network(), mesh)
    model[1].compile(backend="aot_eager")
    assert_computes_like(model, whole)


def experts_run(mesh):
    whole = Fp8Experts(3, 128, 192, recipe="block")
    experts = fully_shard(copy.deepcopy(whole), mesh=mesh)
    assert_same_bits(experts.gate_up_proj.full_tensor(), whole.gate_up_proj.clone())
    inputs = torch.randn(5, 128), torch.randint(3, (5, 2)), torch.rand(5, 2)
    assert_same_bits(experts(*inputs), whole(*inputs))
    assert_holds(experts, whole)


def reads_give_values_and_writes_quantize(form, n, mesh):
    model = sharded(whole := network(form, n), mesh)
    assert_same_bits(model[1].weight.full_tensor(), float_weight(whole[1]))
    for delta in torch.randn(n, 160), torch.randn(n, 160) / 100:
        model[1].weight.data += distribute_tensor(delta, mesh, [Shard(0)])
        whole[1].weight.data += delta
        assert_holds(model, whole)
    assert_computes_like(model, whole)


def casts_keep_the_codes(mesh):
    model = sharded(whole := network(), mesh)
    assert model.to(BF16).cpu()[1].weight.dtype == BF16
    assert_holds(model, whole.to(BF16))
    assert_computes_like(model, whole, BF16)


def state_dicts_load(mesh):
    model = sharded(whole := network(), mesh)
    assert model.state_dict()["1.weight"].dtype == E4M3
    for assign in False, True:
        other = sharded(network(), mesh)
        other(torch.randn(1, 16))
        other.load_state_dict(model.state_dict(), assign=assign)
        assert_computes_like(other, whole)


def a_distributed_checkpoint_loads_into_a_model_from_the_meta_device(mesh):
    dcp.save(sharded(whole := network(), mesh).state_dict(), checkpoint_id="checkpoint")
    for model in sharded(network(device="meta"), mesh).to_empty(device="cpu"), network():
        dcp.load(model.state_dict(), checkpoint_id="checkpoint")
        assert_holds(model, whole)


def a_whole_state_dict_loads(mesh):
    whole, model = network(), sharded(network(), mesh)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with pytest.MonkeyPatch.context() as patch:  # NCCL can move FP8, but gloo cannot
        patch.setattr(dist, "broadcast", partial(broadcast_bytes, dist.broadcast))
        set_model_state_dict(model, {} if mesh.get_rank() else whole.state_dict(), options=options)
    assert_computes_like(model, whole)


def broadcast_bytes(broadcast, tensor, *args, **options):
    return broadcast(bits(tensor), *args, **options)


def misuse_changes_nothing(mesh):
    model = sharded(whole := network(), mesh)
    with pytest.raises(RuntimeError, match="is sharded, and must be a DTensor"):
        model[1].load_state_dict(network()[1].state_dict())
    model[1].unshard()
    with pytest.raises(RuntimeError, match="while FSDP2 has it gathered"):
        model[1].weight.mul_(2)
    with pytest.raises(RuntimeError, match="sharded layer cannot be requantized"):
        model[1].requantize_(torch.ones(255, 160))
    with pytest.raises(RuntimeError, match="sharded FP8 weight cannot be read"):
        fully_shard(ranks.sharded(whole[1], mesh, Fp8ColwiseParallel()), mesh=mesh)
    with pytest.raises(RuntimeError, match="cannot be sharded as floats"):
        whole[1].weight = nn.Parameter(distribute_tensor(torch.ones(255, 160), mesh, [Shard(0)]))
    assert_holds(model, whole)


CHECKS = {
    **{
        f"{check.__name__}-{form}-{n}": partial(check, form, n)
        for check in (trains, reads_give_values_and_writes_quantize)
        for form, n in [*((form, 255) for form in FORMS), ("row", 256), ("row", 1)]
    },
    **{
        check.__name__: check
        for check in (
            trains_with_another_dimension_sharded,
            trains_with_replicas,
            trains_in_mixed_precision,
            trains_after_a_move,
            trains_while_the_floats_cannot_be_freed,
            trains_compiled,
            experts_run,
            casts_keep_the_codes,
            state_dicts_load,
            a_distributed_checkpoint_loads_into_a_model_from_the_meta_device,
            a_whole_state_dict_loads,
            misuse_changes_nothing,
        )
    },
}


# One test, as starting the processes takes longer than all of their checks.
def test_fully_sharded_layers_agree_with_whole_ones(tmp_path, monkeypatch):
    ranks.assert_all_pass(CHECKS, tmp_path, monkeypatch)


def test_a_layer_follows_the_swap_by_which_fsdp_moves_it():
    layer, moved = make_layer("block", 160, 8), make_layer("block", 160, 8)
    for name in "weight", "weight_scale":
        tensor = getattr(layer, name)
        torch.utils.swap_tensors(tensor, nn.Parameter(copy.deepcopy(getattr(moved, name))))
        assert getattr(layer, name) is tensor
        assert not tensor.requires_grad
    layer.bias, x = moved.bias, torch.randn(3, 160)
    assert_same_bits(layer(x), moved(x))
    for other in torch.ones(8, 160), make_layer("row", 160, 8).weight:
        with pytest.raises(RuntimeError, match="swapped"):
            torch.utils.swap_tensors(layer.weight, other)
    assert_same_state(layer.state_dict(), moved.state_dict())


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"offload_policy": CPUOffloadPolicy()}])
def test_a_model_on_the_cpu_is_sharded_onto_a_gpu(options, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = sharded(whole := network(), init_device_mesh("cuda", (1,)), **options)
        assert not model[1].weight.requires_grad
        assert_computes_like(model, whole.cuda(), device="cuda")
        assert model.state_dict()["1.weight"].is_cpu == bool(options)
    finally:
        dist.destroy_process_group()
