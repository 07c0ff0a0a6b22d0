"""What each of two processes runs to test expert parallelism, by way of `support.ranks`."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

import mirgemm
from mirgemm.parallel import Fp8ExpertParallel
from support import experts, language_models
from support.layers import assert_same_state
from support.ranks import gathered, own_part, sharded


def experts_are_split(form, mesh):
    """Five of them, so unevenly."""
    whole = experts.make_experts(form)
    block = sharded(whole, mesh, Fp8ExpertParallel())
    state = block.state_dict()
    assert {len(tensor.to_local()) for tensor in state.values()} == {3 - mesh.get_rank()}
    assert_same_state({name: gathered(each) for name, each in state.items()}, whole.state_dict())
    call = experts.inputs(20)
    call[1][0, 0] = -1
    torch.testing.assert_close(block(*call), whole(*call))
    leaves = call[0].requires_grad_(), call[2].requires_grad_()
    actual, expected = (
        torch.autograd.grad(m(*call).square().sum(), leaves) for m in (block, whole)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def each_rank_has_its_own_tokens(mesh):
    whole, call = experts.make_experts("row"), experts.inputs(20)
    block = sharded(whole, mesh, Fp8ExpertParallel(input_layouts=Shard(0)))
    x, *routing = (own_part(tensor, mesh, 0) for tensor in call)
    y, expected = block(x.requires_grad_(), *routing), whole(call[0].requires_grad_(), *call[1:])
    torch.testing.assert_close(y, own_part(expected.detach(), mesh, 0))
    for each in y, expected:
        each.square().sum().backward()
    torch.testing.assert_close(x.grad, own_part(call[0].grad, mesh, 0), rtol=1e-4, atol=1e-4)

    block = sharded(whole, mesh, Fp8ExpertParallel(use_local_output=False))
    y = block(*(distribute_tensor(tensor.detach(), mesh, [Shard(0)]) for tensor in call))
    torch.testing.assert_close(y.to_local(), expected.detach())


def a_rank_may_have_no_expert(mesh):
    whole = mirgemm.Fp8Experts(1, 32, 16)
    block, x = sharded(whole, mesh, Fp8ExpertParallel()), torch.randn(3, 32)
    torch.testing.assert_close(block(x), whole(x))
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x.requires_grad_()).sum(), x) for m in (block, whole))
    )


def a_model_with_biased_experts(mesh):
    mirgemm.quantize_model(whole := language_models.gpt_oss(), skip="*attn*")
    for name, bias in whole.named_parameters():
        if name.endswith("proj_bias"):
            bias.data.normal_(std=0.1)
    model = sharded(whole, mesh, {"model.layers.*.mlp.experts": Fp8ExpertParallel()})
    assert isinstance(model.model.layers[0].mlp.experts.down_proj_bias, DTensor)
    assert language_models.distance(*map(language_models.logits, (model, whole))) < 0.01
    with pytest.raises(ValueError, match="sharded already"):
        parallelize_module(model.model.layers[0].mlp.experts, mesh, Fp8ExpertParallel())
    with pytest.raises(TypeError, match="takes an Fp8Experts, got Linear"):
        parallelize_module(nn.Linear(2, 2), mesh, Fp8ExpertParallel())


CHECKS = {
    **{form: partial(experts_are_split, form) for form in ("row", "block", "static", "mx")},
    **{
        check.__name__: check
        for check in (
            each_rank_has_its_own_tokens,
            a_rank_may_have_no_expert,
            a_model_with_biased_experts,
        )
    },
}
