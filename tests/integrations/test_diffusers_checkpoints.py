"""diffusers' models in `from_pretrained` and `mirgemm convert`."""

import pytest
import torch

import mirgemm
from mirgemm._cli import main
from support.checkpoints import assert_same_state, edited, file_bytes, write_json
from support.diffusion import diffusion_model, prediction
from support.hub import serve


@pytest.mark.parametrize(("recipe", "dtype"), [("row", torch.bfloat16), ("block", torch.float32)])
@pytest.mark.parametrize("name", ["Flux", "SD3", "Wan"])
def test_every_way_to_fp8_gives_one_model(name, recipe, dtype, tmp_path):
    (floats := diffusion_model(name)).save_pretrained(source := tmp_path / "float")
    type(floats).from_pretrained(source, torch_dtype=dtype).save_pretrained(
        source, max_shard_size="50KB"
    )
    (source / "diffusion_pytorch_model.safetensors").unlink()
    expected = type(floats).from_pretrained(source, torch_dtype=dtype)
    assert mirgemm.quantize_model(expected, recipe).converted

    model = mirgemm.from_pretrained(source, recipe=recipe)
    model.save_pretrained(tmp_path / "saved")
    main(["convert", str(source), str(tmp_path / "converted"), "--recipe", recipe])
    assert (tmp_path / "converted/diffusion_pytorch_model.safetensors.index.json").exists()
    for each in model, *(mirgemm.from_pretrained(tmp_path / n) for n in ("saved", "converted")):
        assert_same_state(each, expected)
        assert torch.equal(prediction(each, dtype), prediction(expected, dtype))


@pytest.fixture
def pipeline(tmp_path):
    diffusion_model("Flux").save_pretrained(tmp_path / "pipeline/transformer")
    diffusion_model("Flux").save_pretrained(tmp_path / "pipeline/transformer", variant="fp16")
    write_json(tmp_path / "pipeline/model_index.json", {"_class_name": "FluxPipeline"})
    return tmp_path / "pipeline"


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipelines_model_is_named_by_its_subfolder(variant, pipeline, tmp_path, monkeypatch):
    serve(monkeypatch, pipeline, tmp_path / "commit")
    options = {"subfolder": "transformer", "variant": variant}
    expected = type(diffusion_model("Flux")).from_pretrained(pipeline, **options)
    mirgemm.quantize_model(expected)
    for source in pipeline, "some/pipeline":
        assert_same_state(mirgemm.from_pretrained(source, recipe="row", **options), expected)
        with pytest.raises(RuntimeError, match=r"is a diffusers pipeline: .* subfolder"):
            mirgemm.from_pretrained(source, recipe="row")
    flags = [f"--{key}={value}" for key, value in options.items() if value]
    main(["convert", "some/pipeline", str(target := tmp_path / "fp8"), *flags])
    assert set(file_bytes(target)) == {"config.json", "diffusion_pytorch_model.safetensors"}
    assert_same_state(mirgemm.from_pretrained(target), expected)


def test_a_model_may_be_offloaded(pipeline):
    model, expected = (
        mirgemm.from_pretrained(pipeline / "transformer", recipe="row", device_map={"": place})
        for place in ("disk", "cpu")
    )
    assert torch.equal(prediction(model), prediction(expected))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("_class_name", "FluxPipeline", "a model class of"), ("in_channels", "4", "cannot use it")],
)
def test_a_bad_config_is_named(key, value, message, pipeline):
    with edited(pipeline / "transformer/config.json") as config:
        config[key] = value
    with pytest.raises(RuntimeError, match=rf"config\.json: .*{message}"):
        mirgemm.from_pretrained(pipeline / "transformer", recipe="row")
