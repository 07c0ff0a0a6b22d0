"""What an engine gets from `read_weight_formats` and `WeightFormat`, and does with it."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

import mirgemm
from mirgemm import WeightFormat, read_weight_formats
from support.checkpoints import FAMILIES, LAYERS, quantized
from support.data import F32, bits
from support.language_models import granite_moe, qwen3_moe

RECIPES = ("row", "block", "tensor", "weight_only")


def stored(folder, family):
    """The format, the weight, the scale as it is stored, and the right call, of a `Net`'s `up`."""
    call = FAMILIES[family].write(folder)["up"]
    format = read_weight_formats(folder)["up.weight"]
    tensors = load_file(folder / "model.safetensors")
    return format, tensors[f"up.{format.weight_name}"], tensors.get(f"up.{format.scale_name}"), call


def values(q, scale, keywords):
    return mirgemm.dequantize(q, scale, keywords["w_block"], dtype=F32)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stored_weight_is_run_as_the_loader_runs_it(family, tmp_path):
    format, w, scale, call = stored(tmp_path, family)
    w_scale, keywords = format.compact_scale(format.expand_scale(scale, w.shape))
    x, x_scale = torch.randn(3, w.shape[1]), call.get("x_scale")
    actual = mirgemm.fp8_mm(x, w, x_scale, w_scale, call["bias"], **keywords)
    torch.testing.assert_close(actual, mirgemm.fp8_mm(x, **call))
    assert (format.input_scale_name is None) == (x_scale is None)
    assert (format.dtype, format.block) == (w.dtype, call["w_block"])
    if format.block:  # whose scales would otherwise take more room than they do on the disk
        assert w_scale.dtype == call["w_scale"].dtype
        assert torch.equal(bits(w_scale), bits(call["w_scale"]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shard_k", [None, 100, 40])
def test_merging_and_sharding_change_no_value(family, shard_k, tmp_path):
    format, w, scale, call = stored(tmp_path, family)
    rows, shards = format.expand_scale(scale, w.shape, shard_k), 200 // (shard_k or 200)

    def last_shard(matrix):
        return torch.cat([matrix[68:], matrix]).chunk(shards, 1)[-1]

    actual = values(last_shard(w), *format.compact_scale(last_shard(rows), shard_k))
    assert torch.equal(actual, last_shard(values(w, call["w_scale"], call)))


@pytest.mark.parametrize(
    ("heights", "expected"), [((256, 200), 128), ((576, 192), 64), ((3, 9), 1)]
)
def test_blocks_stay_as_high_as_the_parts_allow(heights, expected):
    format = WeightFormat.from_recipe("block")
    scales = [format.quantize(torch.randn(n, 256))[1] for n in heights]
    rows = torch.cat(
        [format.expand_scale(s, (n, 256)) for s, n in zip(scales, heights, strict=True)]
    )
    for merged in rows, torch.stack([torch.ones_like(rows), rows]):
        assert format.compact_scale(merged)[1]["w_block"] == (expected, 128)


def test_inputs_keep_their_groups_where_a_shard_cuts_blocks():
    _, keywords = WeightFormat.from_recipe("block").compact_scale(torch.ones(8, 3), shard_k=192)
    assert (keywords["w_block"], keywords["x_block"]) == ((128, 64), (1, 128))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_what_a_layer_holds(recipe):
    linear, x = torch.nn.Linear(200, 136, bias=False), torch.randn(3, 200)
    format = pickle.loads(pickle.dumps(WeightFormat.from_recipe(recipe)))
    w, scale = format.quantize(linear.weight)
    w_scale, keywords = format.compact_scale(format.expand_scale(scale, w.shape))
    expected = mirgemm.Fp8Linear.from_linear(linear, recipe)(x)
    torch.testing.assert_close(mirgemm.fp8_mm(x, w, None, w_scale, **keywords), expected)


def test_float_weights_have_no_format_and_like_ones_are_equal(tmp_path):
    FAMILIES["deepseek"].write(tmp_path / "a", shards=3)
    FAMILIES["ue8m0"].write(tmp_path / "b")
    a, b = (read_weight_formats(tmp_path / name) for name in "ab")
    assert a.keys() == {f"{layer}.weight" for layer in (*LAYERS, "head")}
    assert a["head.weight"] is None
    assert a["up.weight"] == a["down.weight"] != b["up.weight"]


def test_weights_saved_with_repeated_scales_can_be_merged(tmp_path):
    model = quantized("block", qwen3_moe(hidden_size=160, moe_intermediate_size=200))
    mirgemm.save_checkpoint(model, tmp_path)
    formats, tensors = read_weight_formats(tmp_path), load_file(tmp_path / "model.safetensors")
    experts = "model.layers.0.mlp.experts"
    (format,) = {format for name, format in formats.items() if name.startswith(experts)}
    w, scale = (tensors[f"{experts}.0.down_proj.{name}"] for name in ("weight", format.scale_name))
    w_scale, keywords = format.compact_scale(format.expand_scale(scale, w.shape))
    assert (scale.shape, keywords["w_block"]) == ((5, 25), (128, 128))
    assert torch.equal(w_scale, model.state_dict()[f"{experts}.down_proj_scale"][0])


def test_fp8_weights_that_were_saved_as_floats_have_none(tmp_path):
    mirgemm.save_checkpoint(quantized(model=granite_moe()), tmp_path)
    formats, tensors = read_weight_formats(tmp_path), load_file(tmp_path / "model.safetensors")
    fp8 = {name for name, tensor in tensors.items() if tensor.itemsize == 1}
    assert {name for name, format in formats.items() if format} == fp8 != set()


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda f: f.quantize(torch.ones(2, 2, 2)), r"weight must be \[N, K\]"),
        (lambda f: f.quantize(torch.full((2, 2), torch.nan)), "NaN or infinite"),
        (lambda f: f.expand_scale(None, (4, 4)), "scale must be a tensor"),
        (lambda f: f.expand_scale(torch.ones(1, 2), (200, 4)), r"must have shape \[2, 1\]"),
        (lambda f: f.expand_scale(torch.ones(1), (4, 0)), r"shape must be \[N, K\]"),
        (lambda f: f.expand_scale(torch.ones(1), (4, 4), 3), "shard_k must divide"),
        (lambda f: f.expand_scale(torch.tensor(torch.inf), (4, 4)), "finite floats"),
        (lambda f: f.expand_scale(torch.tensor(1), (4, 4)), "finite floats"),
        (lambda f: f.compact_scale(torch.ones(4)), "2 or 3 dimensions"),
    ],
)
def test_bad_calls(call, match):
    with pytest.raises(RuntimeError, match=match):
        call(WeightFormat.from_recipe("block"))


def test_a_stored_weight_is_never_quantized_again(tmp_path):
    with pytest.raises(RuntimeError, match="never quantized again"):
        stored(tmp_path, "deepseek")[0].quantize(torch.ones(4, 4))
