"""Stores small files of every kind with the mirgemm that is imported, and its results for them.

Run it once for each release, with the oldest PyTorch and transformers, so that all later ones open
the files:

    PYTHONPATH=torch_ext:tests python tests/data/write.py

A release's folder is never written again. tests/project/test_stored.py opens every one.
"""

import pickle
import tempfile
from collections import OrderedDict

import torch
import transformers
from torch import nn

import mirgemm
from mirgemm._cli import main as command
from support.layers import STORED, make_layer
from support.stored import DATA, EXPECTED, EXPERTS, HIDDEN, WIDE, Routed, digests, mlp, output_of

RECIPES = ("row", "block", "tensor", "weight_only")
SAMPLES = 5
VOCABULARY = 24

folder = DATA / mirgemm.__version__
expected = {}


def record(name, model, inputs, **more):
    """Returns the path at which the model is to be stored."""
    state = digests(model.state_dict())
    expected[name] = {"inputs": inputs, "output": output_of(model, inputs), "state": state, **more}
    (folder / name).parent.mkdir(exist_ok=True)
    return folder / name


def converted(model, recipe, **options):
    mirgemm.quantize_model(model, recipe, **options)
    return model.eval()


def rows():
    return (torch.randn(SAMPLES, HIDDEN),)


def routed_rows():
    weights, index = torch.randn(SAMPLES, EXPERTS).softmax(-1).topk(EXPERTS)
    return *rows(), index, weights


def token_pairs():
    return (torch.randint(VOCABULARY, (SAMPLES, 2)),)


def language_model(model_type, **options):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 8, "initializer_range": 0.2}
    if model_type != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 24, "tie_word_embeddings": False}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | ids | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def mixture(model_type, **options):
    count = "num_experts" if model_type in ("qwen2_moe", "afmoe") else "num_local_experts"
    return language_model(model_type, **{count: EXPERTS}, num_experts_per_tok=EXPERTS, **options)


def write_pretrained():
    mixed = language_model("llama")
    mirgemm.quantize_model(mixed.model.layers[0].mlp, "block")
    mirgemm.quantize_model(mixed.model.layers[0].self_attn, "weight_only")
    tied = converted(language_model("llama", tie_word_embeddings=True), "row")
    shared_expert = {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 24}
    linear_router = {"moe_intermediate_size": 24, "num_dense_layers": 0, "head_dim": 8}
    models = {
        "llama_block": converted(language_model("llama", intermediate_size=WIDE), "block"),
        "llama_row": converted(language_model("llama"), "row"),
        "llama_tensor": converted(language_model("llama"), "tensor"),
        "llama_weight_only": converted(language_model("llama"), "weight_only"),
        "llama_mixed": converted(mixed, "row"),
        "llama_tied": tied,
        "gpt2_dequantize": converted(language_model("gpt2"), "row"),
        "mixtral_block": converted(mixture("mixtral", intermediate_size=WIDE), "block"),
        "qwen2_moe_row": converted(mixture("qwen2_moe", **shared_expert), "row"),
        "granitemoe_stacks": converted(mixture("granitemoe", intermediate_size=128), "block"),
        "afmoe_router": converted(mixture("afmoe", **linear_router), "tensor"),
        "gpt_oss_biases": converted(mixture("gpt_oss", head_dim=8), "row"),
        "llama_head": converted(language_model("llama"), "row", include="*"),
    }
    for name, model in models.items():
        mirgemm.save_checkpoint(model, record(f"pretrained/{name}", model, token_pairs()))

    with tempfile.TemporaryDirectory() as source:
        mixture("mixtral").save_pretrained(source, max_shard_size="12KB")
        target = folder / "pretrained/mixtral_convert"
        command(["convert", source, str(target), "--recipe", "row"])
        record("pretrained/mixtral_convert", mirgemm.from_pretrained(target), token_pairs())

    for name, recipe in ("llama_row", "row"), ("afmoe_router", "tensor"):
        path = record(f"pretrained_states/{name}.pt", models[name], token_pairs(), recipe=recipe)
        torch.save(models[name].state_dict(), path)


def layers_of_other_schemes():
    """Those that only a checkpoint from elsewhere gives, one after the other."""
    return nn.Sequential(OrderedDict((form, make_layer(form, HIDDEN, HIDDEN)) for form in STORED))


def write_checkpoints():
    models = {
        "mlp_block": converted(mlp(), "block"),
        "mlp_row.safetensors": converted(mlp(), "row"),
        "routed_row": converted(Routed(), "row"),
        "schemes.safetensors": layers_of_other_schemes(),
    }
    for name, model in models.items():
        mirgemm.save_checkpoint(model, record(f"checkpoints/{name}", model, rows()))


def write_states():
    models = {f"mlp_{recipe}": (converted(mlp(), recipe), recipe) for recipe in RECIPES}
    models["routed_row"] = converted(Routed(), "row"), "row"
    for name, (model, recipe) in models.items():
        torch.save(model.state_dict(), record(f"states/{name}.pt", model, rows(), recipe=recipe))
    experts = mirgemm.Fp8Experts(EXPERTS, HIDDEN, 24, recipe="tensor")
    path = record("states/experts_tensor.pt", experts, routed_rows(), recipe="tensor")
    torch.save(experts.state_dict(), path)


def write_modules():
    experts = mirgemm.Fp8Experts(EXPERTS, HIDDEN, 24, activation=nn.GELU())
    biased = converted(mixture("gpt_oss", head_dim=8), "row").model.layers[0].mlp.experts
    modules = {
        "linear": (mirgemm.Fp8Linear(HIDDEN, 24, recipe="tensor"), rows()),
        "experts": (experts, routed_rows()),
        "experts_biases": (biased, routed_rows()),
        "mlp": (converted(mlp(), "block"), rows()),
        "schemes": (layers_of_other_schemes(), rows()),
    }
    for name, (module, inputs) in modules.items():
        torch.save(module, record(f"modules/{name}.pt", module, inputs))
        record(f"modules/{name}.pickle", module, inputs).write_bytes(pickle.dumps(module))
    mirgemm.enable_fp8_training(trained := mlp(), "block")
    record("modules/trained.pickle", trained, rows()).write_bytes(pickle.dumps(trained))


class Operators(nn.Module):
    def forward(self, a, b):
        q, scale = mirgemm.quantize(a, (1, 8), pow2=True)
        w, w_scale = mirgemm.quantize(b)
        floats = mirgemm.tiled_mm(mirgemm.dequantize(q, scale, (1, 8), dtype=b.dtype), b)
        return floats + mirgemm.fp8_mm(q, w, scale, w_scale, x_block=(1, 8), out_dtype=b.dtype)


class FusedOperators(nn.Module):
    def forward(self, a, b):
        w, w_scale = mirgemm.quantize(b)
        q, scale, _ = mirgemm.norm_quantize(a, residual=b)
        gate, up = mirgemm.fp8_multi_mm(q, [w, w], scale, [w_scale, 2 * w_scale])
        gated = mirgemm.gated_quantize(gate.float(), up.float(), activation="gelu")
        options = {"up": w, "up_scale": w_scale, "activation": "silu"}
        fused = mirgemm.fp8_fused_mm_quantize(q, w, scale, w_scale, **options)
        floats = mirgemm.fp8_fused_mm(a, w, None, w_scale, **options)
        return sum((codes.float() * scales for codes, scales in (gated, fused)), floats)


class TrainingOperators(nn.Module):
    def forward(self, a, b):
        a, b = a.bfloat16(), b.bfloat16()
        results = [
            mirgemm.quantize_dual(a),
            mirgemm.swiglu_quantize_dual(a, b),
            mirgemm.swiglu_grad_quantize_dual(a, a, b),
            mirgemm.merged_swiglu_grad_quantize_dual(a, a, b),
        ]
        _, _, x_t, x_scale = results[0]
        gradients = [mirgemm.fp8_wgrad(each[2], x_t, each[3], x_scale) for each in results]
        return torch.cat(gradients).float().T


def write_programs():
    batch = {0: torch.export.Dim("batch")}
    programs = {
        "mlp": (converted(mlp(), "block"), rows(), (batch,)),
        "experts": (mirgemm.Fp8Experts(EXPERTS, HIDDEN, 24), routed_rows(), None),
        "operators": (Operators(), (*rows(), *rows()), None),
        "fused_operators": (FusedOperators(), (*rows(), *rows()), None),
        "training_operators": (TrainingOperators(), (*rows(), *rows()), None),
    }
    for name, (module, inputs, shapes) in programs.items():
        program = torch.export.export(module, inputs, dynamic_shapes=shapes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds the writer's paths
        torch.export.save(program, record(f"programs/{name}.pt2", module, inputs))


if __name__ == "__main__":
    folder.mkdir()
    torch.manual_seed(0)
    write_pretrained()
    write_checkpoints()
    write_states()
    write_modules()
    write_programs()
    torch.save(expected, folder / EXPECTED)
