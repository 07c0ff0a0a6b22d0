"""Models and libraries that read or move a layer's weight for themselves."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from mirgemm import Fp8Linear, quantize_model
from support import language_models
from support.checks import assert_same_bits
from support.data import BF16
from support.language_models import distance, logits
from support.layers import float_weight


def with_original(model, **options):
    original = copy.deepcopy(model.eval())
    assert quantize_model(model, **options).converted
    return model, original


class Multiplies(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 64)

    def forward(self, x):
        return F.linear(x, self.fc.weight.to(x.dtype))


@torch.no_grad()
def test_a_model_that_multiplies_by_a_weight_itself(device):
    model, original = with_original(Multiplies().to(device))
    x = torch.randn(8, 64, device=device)
    assert 0 < distance(model(x), original(x)) < 0.04
    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x))


@torch.no_grad()
def test_attention_runs_on_a_layer_that_was_put_in_by_hand():
    original, x = (
        nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(),
        torch.randn(2, 5, 32),
    )
    model = copy.deepcopy(original)
    for name in "self_attn.out_proj", "linear1":
        model.set_submodule(name, Fp8Linear.from_linear(model.get_submodule(name)))
    assert 0 < distance(model(x), original(x)) < 0.04


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_models_that_read_or_rescale_their_weights(family):
    sizes = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 3, "rescale_every": 1}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model, original = with_original(transformers.AutoModelForCausalLM.from_config(config))
    assert 0 < distance(logits(model), logits(original)) < 0.15


@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_t5_casts_to_the_dtype_of_a_weight():
    config = transformers.T5Config(
        vocab_size=128, d_model=32, d_ff=64, num_layers=1, use_cache=False
    )
    model, tokens = transformers.T5EncoderModel(config).to(BF16).eval(), language_models.tokens()
    assert not quantize_model(model).left
    expected = model(tokens).last_hidden_state
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(tokens).last_hidden_state, expected)


@pytest.mark.usefixtures("fresh_compiler", "unfused")
@torch.no_grad()
def test_a_language_model_compiles_whole():
    quantize_model(model := language_models.llama(num_hidden_layers=1, use_cache=False))
    assert_same_bits(logits(torch.compile(model, backend="eager", fullgraph=True)), logits(model))


def test_transformers_does_not_initialize_a_converted_layer_again(tmp_path):
    language_models.llama().save_pretrained(tmp_path)
    quantize_model(model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    expected = logits(model)
    model.init_weights()  # as a model does that is built around this one
    assert_same_bits(logits(model), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("move", [lambda t: t.cpu(), lambda t: t.cpu().pin_memory()])
def test_tensors_are_offloaded_through_their_data(move):
    """As by diffusers' groups."""
    layer, x = Fp8Linear(64, 32, device="cuda"), torch.randn(3, 64, device="cuda")
    expected, tensors = layer(x), [*layer.parameters(), *layer.buffers()]
    kept = [move(tensor.data) for tensor in tensors]
    for tensor, data in zip(tensors, kept, strict=True):
        tensor.data = data
    assert {tensor.device.type for tensor in layer.state_dict().values()} == {"cpu"}
    for tensor, data in zip(tensors, kept, strict=True):
        tensor.data = data.to("cuda", non_blocking=True)
        tensor.data.record_stream(torch.cuda.current_stream())
    assert_same_bits(layer(x), expected)


@pytest.mark.cuda
def test_data_parallels_replicas_compute_the_same():
    model = nn.Sequential(Fp8Linear(64, 32), nn.BatchNorm1d(32)).cuda().eval()
    x = torch.randn(3, 64, device="cuda")
    for replica in nn.parallel.replicate(model, [0, 0]):
        assert_same_bits(replica(x), model(x))
        assert torch.equal(replica[0].weight, float_weight(model[0]))


@pytest.mark.cuda
@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_a_compiled_cuda_graph_sees_a_write_to_the_weight():
    layer, x = Fp8Linear(64, 32, device="cuda"), torch.randn(3, 64, device="cuda")
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        layer.weight.add_(0.1)
        assert_same_bits(compiled(x), layer(x))
