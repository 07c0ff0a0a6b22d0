"""Runs vLLM's engine, and compares what it predicts with a model of transformers'."""

import json
import statistics
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

import mirgemm
from support.language_models import VOCABULARY, distance, tokens

PROMPT = tokens()[0].tolist()
OPTIONS = {
    "quantization": "mirgemm",
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_logprobs": VOCABULARY,
    "kv_cache_memory_bytes": 2**26,
    "attention_config": {"backend": "CPU_MLA"},  # for DeepSeek, even on a CPU that has AMX
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
_MERGED_INTO = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj"),
    **dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj"),
}


@contextmanager
def engine(folder, recipe=None, ranks=1, **options):
    """`recipe` may also be all of the plug-in's options."""
    if recipe:
        own = recipe if isinstance(recipe, dict) else {"recipe": recipe}
        options["additional_config"] = {"mirgemm": own}
    # Otherwise vLLM starts a process just to look at the class.
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
    try:
        llm = vllm.LLM(str(folder), tensor_parallel_size=ranks, **OPTIONS | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def predictions(llm, prompt=PROMPT, steps=3, **options):
    """The tokens of a prompt and its completion, and the top log-probabilities after each."""
    sampling = vllm.SamplingParams(
        temperature=0,
        max_tokens=steps,
        ignore_eos=True,
        detokenize=False,
        logprobs=VOCABULARY,
        prompt_logprobs=VOCABULARY,
    )
    (result,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False, **options)
    (completion,) = result.outputs
    return [*prompt, *completion.token_ids], [*result.prompt_logprobs[1:], *completion.logprobs]


def reference(folder, **options):
    """mirgemm's own model, but for the one weight that vLLM's attention takes as floats."""
    model = mirgemm.from_pretrained(folder, dtype=torch.float32, **options)
    for name, layer in list(model.named_modules()):
        if name.endswith("kv_b_proj"):
            floats = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            floats.weight.data.copy_(layer.weight)
            model.set_submodule(name, floats)
    return model


@torch.no_grad()
def errors_of(llm, model, **options):
    """Each position's, as a share of the spread of the model's log-probabilities there."""
    ids, positions = predictions(llm, **options)
    rows = model(torch.tensor([ids[:-1]])).logits[0].float().log_softmax(-1)
    errors = []
    for position, row in zip(positions, rows, strict=True):
        actual = torch.tensor([entry.logprob for entry in position.values()])
        expected = row[list(position)]
        errors.append(distance(actual - expected.mean(), expected - expected.mean()))
    return torch.tensor(errors)


def assert_matches(llm, model, *, exactly=False, **options):
    """Where inputs are rounded to FP8, a last bit can tip a value, or a token to another expert."""
    errors = errors_of(llm, model, **options)
    assert errors.max() < 1e-4 if exactly else errors.median() < 0.15, errors


@contextmanager
def same_inputs(llm, model):
    """For one prompt, the model's projections check their inputs, and then take the engine's.

    Both then round alike and match exactly. Otherwise one tipped value tips more in each layer,
    until a deep model differs from itself. It must be a dense model, and an engine of one rank.
    """
    (served,) = llm.apply_model(lambda served: served)
    inputs = defaultdict(list)

    def record(name, layer, args):
        inputs[name].append(args[0].flatten(0, -2).clone())

    def replace(name, layer, args):
        theirs = torch.cat(inputs[name])
        error = max(map(distance, theirs, args[0][0]))
        assert error < 1e-4, f"the input of {name} is off by {error}"
        return theirs[None]

    with ExitStack() as hooks:
        for root, hook in (served, record), (model, replace):
            for name, layer in root.named_modules():
                parent, _, own = name.rpartition(".")
                if own.endswith("_proj"):
                    bound = partial(hook, f"{parent}.{_MERGED_INTO.get(own, own)}")
                    hooks.enter_context(layer.register_forward_pre_hook(bound))
        yield


@torch.no_grad()
def assert_same_layers(llm, model):
    """Given one input, they round it alike. It must be an engine of one rank."""
    (served,) = llm.apply_model(lambda served: served)
    for ours, theirs in zip(model.model.layers, served.model.layers, strict=True):
        x = torch.randn(5, model.config.hidden_size)
        pairs = []
        if hasattr(theirs.self_attn, "qkv_proj"):
            parts = (getattr(ours.self_attn, f"{part}_proj")(x) for part in "qkv")
            merged = theirs.self_attn.qkv_proj
            pairs.append(
                (merged.quant_method.apply(merged, x, merged.bias), torch.cat([*parts], 1))
            )
        if hasattr(ours.mlp, "experts"):
            ids, weights = torch.rand(5, 4).argsort()[:, :2], torch.rand(5, 2)
            routed = theirs.mlp.experts.routed_experts.forward_modular(x, weights, ids)
            pairs.append((routed, ours.mlp.experts(x, ids, weights)))
        else:
            pairs.append((theirs.mlp(x), ours.mlp(x)))
        for actual, expected in pairs:
            assert statistics.median(map(distance, actual, expected)) < 1e-5
