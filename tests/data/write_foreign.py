"""Has ModelOpt and torchao write the checkpoints in `foreign/`, without mirgemm.

They are too heavy for the test extra. Run this where both are installed, with `foreign/` removed.
It was run with nvidia-modelopt 0.49.0, torchao 0.18.0, transformers 5.17 and PyTorch 2.11.
Beside each checkpoint, `logits.pt` has what its own library computes for `TOKENS`.
"""

import copy
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).with_name("foreign")
TOKENS = torch.arange(16)[None]


def llama():
    """Its attention's weights are one block of 64 each. Its rows and columns differ in size."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=16)
    config.architectures = ["LlamaForCausalLM"]
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for weight in model.model.layers.parameters():
        if weight.dim() == 2:
            rows, cols = (torch.linspace(1, 3, size) for size in weight.shape)
            weight *= rows[:, None] * cols
    # ModelOpt's exporter gives these one scale, which must be the one that gave the logits.
    for name in "qkv":
        getattr(model.model.layers[0].self_attn, f"{name}_proj").weight.clamp_(-0.4, 0.4)
    return model


def write_modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    def changed(config, *entries):
        return {**config, "quant_cfg": [*config["quant_cfg"], *entries]}

    def blocks(glob):
        weights = {"num_bits": (4, 3), "block_sizes": {-1: 64, -2: 64}}
        return {"quantizer_name": f"{glob}weight_quantizer", "cfg": weights}

    def float_inputs(glob):
        return {"quantizer_name": f"{glob}input_quantizer", "enable": False}

    fp8 = mtq.FP8_DEFAULT_CFG
    for name, config in {
        "blocks_of_64": changed(fp8, blocks("*_proj."), float_inputs("*")),
        "float_inputs": changed(fp8, float_inputs("*")),
        "kv_bias": changed(fp8, *mtq.FP8_AFFINE_KV_CFG["quant_cfg"]),
        "mixed": changed(fp8, blocks("*mlp*"), float_inputs("*mlp*")),
        "per_token": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    }.items():
        model = mtq.quantize(llama(), copy.deepcopy(config), lambda model: model(TOKENS))
        # mirgemm leaves the KV cache float.
        with mtq.set_quantizer_by_cfg_context(
            model, [{"quantizer_name": "*bmm*", "enable": False}]
        ):
            logits = model(TOKENS).logits
        export_hf_checkpoint(model, export_dir=FOLDER / f"modelopt_{name}")
        torch.save(logits, FOLDER / f"modelopt_{name}/logits.pt")


def write_modelopt_mxfp8():
    """Its layers run this format only on a GPU, so its tensor class gives the logits."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP8QTensor

    def rounded(tensor):
        codes, scale = MXFP8QTensor.quantize(tensor)
        return codes.dequantize(dtype=tensor.dtype, scale=scale)

    folder = FOLDER / "modelopt_mxfp8"
    export_hf_checkpoint(mtq.quantize(llama(), mtq.MXFP8_DEFAULT_CFG), export_dir=folder)
    for name, layer in (model := llama()).named_modules():
        if name.endswith("_proj"):
            layer.weight.data = rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0][0])[None])
    torch.save(model(TOKENS).logits, folder / "logits.pt")


def write_torchao():
    """On a CPU, its configs take only the first of these. Its tensor class takes them all."""
    import torchao.quantization as ao
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    llama().save_pretrained(folder := FOLDER / "torchao_weight_only")
    config = transformers.TorchAoConfig(ao.Float8WeightOnlyConfig())
    model = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=config)
    model.save_pretrained(folder)
    torch.save(model(TOKENS).logits.detach(), folder / "logits.pt")

    for name, of_weights, of_inputs in [
        ("row", ao.PerRow(), ao.PerRow()),
        ("tensor", ao.PerTensor(), ao.PerTensor()),
        ("blocks", ao.PerBlock([32, 64]), ao.PerBlock([1, 64])),
    ]:

        def rounded(_, inputs, granularity=of_inputs):
            return ao.Float8Tensor.from_hp(inputs[0][0], granularity=granularity).dequantize()[None]

        state = (model := llama()).state_dict()
        inputs = QuantizeTensorToFloat8Kwargs(granularity=of_inputs)
        for key, layer in model.named_modules():
            if key.endswith("_proj"):
                weight = state[f"{key}.weight"] = ao.Float8Tensor.from_hp(
                    layer.weight.data, granularity=of_weights, act_quant_kwargs=inputs
                )
                layer.weight.data = weight.dequantize()
                layer.register_forward_pre_hook(rounded)
        model.config.save_pretrained(folder := FOLDER / f"torchao_{name}")
        tensors, metadata = flatten_tensor_state_dict(state)
        save_file(tensors, folder / "model.safetensors", metadata)
        torch.save(model(TOKENS).logits, folder / "logits.pt")


if __name__ == "__main__":
    write_modelopt()
    write_modelopt_mxfp8()
    write_torchao()
