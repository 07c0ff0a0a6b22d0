"""Adapters over FP8 layers under DDP and FSDP2, in two gloo processes on the CPU."""

import copy
from functools import partial

import pytest
import torch

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from mirgemm import quantize_model
from support import language_models, ranks
from support.adapters import adapted, gradients, lora, peft
from support.checks import assert_same_bits
from support.data import BF16, F32
from support.language_models import distance, logits


def base_and_adapted(build=language_models.llama, **options):
    base = build(num_hidden_layers=1).to(BF16)
    quantize_model(base, "block")
    model = adapted(copy.deepcopy(base), lora(**options)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return base, model


def fully_sharded(model, mesh):
    model, policy = copy.deepcopy(model), MixedPrecisionPolicy(BF16, F32)
    for module in *model.get_base_model().model.layers, model:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def ddp_averages_the_gradients(mesh):
    _, whole = base_and_adapted()
    model = copy.deepcopy(whole)
    wrapper = DistributedDataParallel(model)
    batches = torch.randint(language_models.VOCABULARY, (ranks.RANKS, 1, 9))
    with torch.autocast("cpu", BF16):
        own = batches[mesh.get_rank()]
        losses = [wrapper(own, labels=own).loss]
        losses += [whole(batch, labels=batch).loss / ranks.RANKS for batch in batches]
    for loss in losses:
        loss.backward()
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        assert ours.grad is expected.grad is None or distance(ours.grad, expected.grad) < 0.01


def fsdp_trains_in_mixed_precision(mesh, **options):
    _, whole = base_and_adapted(**options)
    model = fully_sharded(whole, mesh)
    for parameter in whole.parameters():
        parameter.data = parameter.data.to(BF16) if parameter.requires_grad else parameter.data
    expected = gradients(whole)
    for _ in range(2):
        for name, grad in gradients(model).items():
            assert_same_bits(grad.full_tensor(), expected[name].float())


def fsdp_saves_an_adapter(mesh):
    base, whole = base_and_adapted()
    model, folder = fully_sharded(whole, mesh), f"adapter{mesh.get_rank()}"
    options = StateDictOptions(full_state_dict=True, ignore_frozen_params=True)
    model.save_pretrained(folder, state_dict=get_model_state_dict(model, options=options))
    assert_same_bits(logits(peft.PeftModel.from_pretrained(base, folder)), logits(whole))


def fsdp_merges_and_unmerges(mesh):
    _, whole = base_and_adapted()
    model = fully_sharded(whole, mesh)
    for step in "merge_adapter", "unmerge_adapter":
        before = whole.get_base_model().model.layers[0].mlp.up_proj.weight.float()
        for each in model, whole:
            getattr(each, step)()
        ours, expected = (m.get_base_model().model.layers[0].mlp.up_proj for m in (model, whole))
        assert distance(before, expected.weight.float()) > 0.1
        assert distance(ours.weight.full_tensor().float(), expected.weight.float()) < 0.005


CHECKS = {
    "ddp": ddp_averages_the_gradients,
    "fsdp-lora": fsdp_trains_in_mixed_precision,
    "fsdp-dora": partial(fsdp_trains_in_mixed_precision, use_dora=True),
    "fsdp-experts": partial(
        fsdp_trains_in_mixed_precision,
        build=language_models.qwen3_moe,
        target_modules=["q_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    ),
    "fsdp-save": fsdp_saves_an_adapter,
    "fsdp-merge": fsdp_merges_and_unmerges,
}


# One test, as starting the processes takes longer than all of their checks.
def test_adapters_train_on_two_ranks_as_on_one(tmp_path, monkeypatch):
    ranks.assert_all_pass(CHECKS, tmp_path, monkeypatch)
