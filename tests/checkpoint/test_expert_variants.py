"""Experts with biases, transposed or interleaved stacks, clamped gates, or no gate."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import mirgemm
from mirgemm import Fp8Experts
from mirgemm.nn._scheme import RECIPES
from support import reference
from support.architectures import build, result_of
from support.checkpoints import (
    FAMILIES,
    assert_same_state,
    dequantized,
    loaded_by_transformers,
    refused,
    write_json,
    write_weights,
)
from support.checks import assert_same_bits
from support.data import BF16, F32, normal
from support.experts import E, H, assert_near, inputs, uneven
from support.language_models import distance

WIDTH = 160
_SIZES = {"hidden_size": H, "intermediate_size": WIDTH, "num_attention_heads": 5}
_MOE = {"hidden_size": H, "moe_intermediate_size": WIDTH, "n_routed_experts": E}

# The folder of each model, its config with the arguments, and its class of experts.
VARIANTS = {
    "gpt_oss": ("GptOssConfig", _SIZES | {"num_local_experts": E, "swiglu_limit": 1.5}, "GptOss"),
    "llama4": ("Llama4TextConfig", _SIZES | {"num_local_experts": E}, "Llama4Text"),
    "aria": ("AriaTextConfig", _SIZES | {"moe_num_experts": E}, "Aria"),
    "deepseek_v4": ("DeepseekV4Config", _MOE | {"swiglu_limit": 0.5}, "DeepseekV4"),
    "nemotron_h": ("NemotronHConfig", _MOE, "NemotronH"),
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def holder(variant, device="cpu"):
    config_name, options, name = VARIANTS[variant]
    source = pytest.importorskip(f"transformers.models.{variant}.modeling_{variant}")
    config = getattr(transformers, config_name)(**options)
    config._experts_implementation = "eager"
    experts = getattr(source, f"{name}Experts")(config)
    if variant != "llama4" and not hasattr(experts, "has_gate"):
        pytest.skip("this version of transformers does not describe these experts")
    for each in experts.parameters():
        each.data = uneven(each.shape) if each.dim() == 3 else normal(each.shape, F32, "cpu", 0.5)
    return nn.ModuleDict({"experts": experts}).to(device).eval()


def call_for(variant, device="cpu"):
    if variant != "llama4":
        return inputs(9, device, choices=E)
    weights = torch.rand(E * 4, 1, device=device).sub(0.5).relu()  # 0 unless an expert is chosen
    return (normal((E * 4, H), F32, device) * weights * 4,)


def converted(floats, recipe):
    model = copy.deepcopy(floats)
    assert list(mirgemm.quantize_model(model, recipe).converted) == ["experts"]
    return model


@every_variant
@pytest.mark.parametrize("recipe", RECIPES)
def test_it_computes_what_transformers_does(device, variant, recipe):
    floats, call = holder(variant, device), call_for(variant, device)
    model = converted(floats, recipe)
    assert all(stack.is_contiguous() for stack in model.state_dict().values())
    expected = dequantized(model, floats).experts(*call)
    bound = 2e-3 if recipe == "weight_only" else 0.08
    assert_near(model.experts(*call), expected, bound)
    with torch.no_grad():
        assert_near(model.experts(*call), expected, bound)
        assert_near(model.experts(call[0].to(BF16), *call[1:]), expected, bound + 0.02)


@every_variant
def test_gradients(variant):
    model = converted(floats := holder(variant), "weight_only")
    x, *routing = call_for(variant)

    def gradients(experts):
        biases = [each for each in experts.parameters() if each.dim() == 2]
        leaves = [x.requires_grad_(), *(each.requires_grad_() for each in routing[1:]), *biases]
        return torch.autograd.grad(experts(x, *routing).square().sum(), leaves)

    twin = dequantized(model, floats)
    for actual, expected in zip(gradients(model.experts), gradients(twin.experts), strict=True):
        assert_near(actual, expected, 2e-3)


@every_variant
def test_it_compiles_to_one_operator(variant, fresh_compiler):
    experts, call, targets = converted(holder(variant), "row").experts, call_for(variant), []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    with torch.no_grad():
        y = torch.compile(experts, backend=backend, fullgraph=True)(*call)
        assert_near(y, experts(*call), 1e-5)
    # Its activation is a squared ReLU.
    assert ("mirgemm.fp8_experts.default" in targets) == (variant != "nemotron_h")


@every_variant
@pytest.mark.parametrize("recipe", ["block", "tensor"])
def test_checkpoints_state_dicts_and_pickles_keep_every_bit(variant, recipe, tmp_path):
    model, call = converted(holder(variant), recipe), call_for(variant)
    mirgemm.save_checkpoint(model, tmp_path)
    twins = [holder(variant), converted(holder(variant), "row"), converted(holder(variant), recipe)]
    for twin in twins[:2]:
        mirgemm.load_checkpoint(twin, tmp_path)
    twins[2].load_state_dict(model.state_dict())
    pickled = pickle.dumps(model)
    assert b"mirgemm.nn" not in pickled
    for twin in *twins, pickle.loads(pickled), copy.deepcopy(model):
        assert_same_state(twin, model)
        assert_same_bits(twin.experts(*call), model.experts(*call))


def test_from_experts_shares_no_bias():
    floats = holder("gpt_oss").experts
    experts = Fp8Experts.from_experts(floats)
    assert experts.down_proj_bias.data_ptr() != floats.down_proj_bias.data_ptr()
    assert torch.equal(experts.down_proj_bias, floats.down_proj_bias)


def test_a_parametrization_keeps_the_gate_and_the_biases():
    experts, call = converted(holder("gpt_oss"), "weight_only").experts, call_for("gpt_oss")
    expected = experts(*call)
    nn.utils.parametrize.register_parametrization(experts, "down_proj", nn.Identity(), unsafe=True)
    assert_near(experts(*call), expected, 1e-4)


def test_rows_in_runs_must_divide_among_the_experts():
    experts = converted(holder("llama4"), "row").experts
    with pytest.raises(RuntimeError, match=rf"must have shape \[{E} \* T, H\] without top_k_index"):
        experts(torch.ones(E + 1, H))
    with pytest.raises(RuntimeError, match="must both be tensors, or both be None"):
        experts(torch.ones(E, H), torch.zeros(E, 1, dtype=torch.int64))


@every_variant
def test_only_plain_experts_train_in_fp8(variant):
    assert "unusual gate" in mirgemm.enable_fp8_training(holder(variant)).left["experts"]


@pytest.mark.parametrize("name", ["GptOssForCausalLM", "Llama4ForCausalLM"])
def test_a_state_dict_in_which_they_stayed_float_still_loads(name):
    mirgemm.quantize_model(old := build(name), skip="*.experts")
    mirgemm.quantize_model(model := build(name))
    model.load_state_dict(old.state_dict())
    assert_same_state(model, old)
    assert_same_bits(result_of(model), result_of(old))


def write_fp8(folder, floats, family, stacks):
    """`stacks` has what is stored in place of the float module's."""
    biases = {key: value for key, value in floats.state_dict().items() if value.dim() == 2}
    tensors = {f"experts.{name}": tensor.contiguous() for name, tensor in stacks.items()}
    write_weights(folder, biases | tensors)
    write_json(folder / "config.json", {"quantization_config": family})


def assert_loads_as(floats, variant, folder):
    """Swapped, and also dequantized into a module that has to stay."""
    mirgemm.load_checkpoint(model := holder(variant), folder)
    assert isinstance(model.experts, Fp8Experts)
    assert all(stack.is_contiguous() for stack in model.state_dict().values())
    assert_same_state(dequantized(model, holder(variant)).experts, floats.experts)
    call = call_for(variant)
    assert_near(model.experts(*call), floats.experts(*call), 0.08)
    (hooked := holder(variant)).experts.register_forward_hook(lambda *_: None)
    mirgemm.load_checkpoint(hooked, folder)
    assert_same_state(hooked, floats)


FBGEMM = {"quant_method": "fbgemm_fp8"}


@pytest.mark.parametrize("variant", ["gpt_oss", "llama4"])
@pytest.mark.parametrize("block", [None, (128, 128)], ids=["rows", "blocks"])
def test_fp8_stacks_load_as_the_module_holds_them(variant, block, tmp_path):
    floats, stacks = holder(variant), {}
    for name in "gate_up_proj", "down_proj":
        stack = floats.experts.get_parameter(name).data
        q, scale = reference.quantize(stack.mT, block)
        stack.copy_(reference.dequantize(q, scale, block, dtype=F32).mT)
        is_turned = block or name == "gate_up_proj"  # as fbgemm writes them
        stacks[name] = q.mT
        stacks[f"{name}_scale{'_inv' if block else ''}"] = scale.mT if is_turned else scale
    write_fp8(tmp_path, floats, FAMILIES["deepseek"].config if block else FBGEMM, stacks)
    assert_loads_as(floats, variant, tmp_path)


def test_scales_along_k_are_refused(tmp_path):
    floats, stacks = holder("gpt_oss"), {}
    for name in "gate_up_proj", "down_proj":
        stacks[name], stacks[f"{name}_scale"] = reference.quantize(
            floats.state_dict()[f"experts.{name}"]
        )
    write_fp8(tmp_path, floats, FBGEMM, stacks)
    with refused(floats, "_proj_scale must have shape"):
        mirgemm.load_checkpoint(floats, tmp_path)


def test_llama_4_loads_a_tensor_for_each_matrix(tmp_path):
    """As Meta publishes it."""
    floats, tensors = holder("llama4"), {}
    gate_up, down = (stack.data.mT for stack in floats.parameters())
    for label, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
        for expert, matrix in enumerate(stack):
            name = f"{expert}.{label}_proj.weight"
            pair = tensors[name], tensors[f"{name}_scale"] = reference.quantize(matrix)
            matrix.copy_(reference.dequantize(*pair, dtype=F32))
    write_fp8(tmp_path, floats, FBGEMM, tensors)
    assert_loads_as(floats, "llama4", tmp_path)


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_transformers_reads_experts_without_a_gate(recipe, tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("compressed_tensors")
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "n_routed_experts": 3}
    sizes |= {
        "moe_shared_expert_intermediate_size": 128,
        "num_experts_per_tok": 3,
        "use_cache": False,
    }
    config = transformers.NemotronHConfig(vocab_size=256, layers_block_type=["moe"], **sizes)
    floats = transformers.NemotronHForCausalLM(config).eval()
    report = mirgemm.quantize_model(model := copy.deepcopy(floats), recipe)
    assert any(name.endswith(".experts") for name in report.converted)
    mirgemm.save_checkpoint(model, tmp_path)
    assert_same_state(mirgemm.from_pretrained(tmp_path), model)
    twin = dequantized(model, floats)
    theirs = loaded_by_transformers(twin, tmp_path)
    assert distance(result_of(theirs), result_of(twin)) < 0.15
