"""`from_pretrained` and `mirgemm convert`, from the hub and from its cache."""

import os
import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
import transformers

import mirgemm
from mirgemm._cli import main
from support.checkpoints import assert_same_state, file_bytes
from support.hub import serve
from support.language_models import save_with_tokenizer, tied_llama

NAME = "some/model"
COMMIT = "0123abcd" * 5


@pytest.fixture(params=["1GB", "300KB"], ids=["one-file", "shards"])
def source(request, tmp_path):
    save_with_tokenizer(tied_llama(), tmp_path / "source", max_shard_size=request.param)
    return tmp_path / "source"


@pytest.fixture
def snapshot(source, tmp_path, monkeypatch):
    """What has been fetched from a hub that has `source` on the branch v2."""
    serve(monkeypatch, source, tmp_path / COMMIT, repository=NAME, branch="v2")
    return tmp_path / COMMIT


@pytest.fixture
def cached(source, tmp_path, monkeypatch):
    """A copy of `source` in the cache of the hub's own client, which is offline."""
    repository = tmp_path / "cache/models--some--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return shutil.copytree(source, repository / "snapshots" / COMMIT)


def load(name, **options):
    return mirgemm.from_pretrained(name, recipe="row", **options)


def test_only_what_is_needed_is_fetched(snapshot, source, tmp_path):
    for_loading = {name for name in file_bytes(source) if "tokenizer" not in name}
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    for_converting = set(file_bytes(source))
    (source / "onnx").mkdir()
    for name in "consolidated.safetensors", "pytorch_model.bin", "onnx/vocab.json", ".hidden":
        (source / name).write_text("of no use")

    model = load(NAME, revision="v2")
    assert set(file_bytes(snapshot)) == for_loading
    main(["convert", NAME, str(tmp_path / "fp8"), "--revision", "v2"])
    assert set(file_bytes(snapshot)) == for_converting
    assert not any(path.is_symlink() for path in (tmp_path / "fp8").iterdir())
    assert_same_state(mirgemm.from_pretrained(tmp_path / "fp8"), model)


@pytest.mark.usefixtures("snapshot")
def test_loading_needs_no_listing(source, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", Mock(side_effect=OSError))
    assert_same_state(load(NAME, revision="v2"), load(source))


@pytest.mark.usefixtures("snapshot")
def test_converting_finds_the_tokenizer_without_a_listing(source, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", Mock(side_effect=OSError))
    main(["convert", NAME, str(tmp_path / "fp8"), "--revision", "v2"])
    assert file_bytes(tmp_path / "fp8").keys() == file_bytes(source).keys()


@pytest.mark.usefixtures("snapshot")
def test_an_unknown_name_gets_the_reason_from_the_hub():
    with pytest.raises(OSError, match=r"other/model is not a folder, .* hub: 404 .* Not Found"):
        load("other/model")


@pytest.mark.usefixtures("snapshot")
def test_a_repository_without_safetensors_is_refused(source):
    for file in list(source.glob("model*")):
        file.unlink()
    with pytest.raises(RuntimeError, match=r"holds no \.safetensors file"):
        load(NAME, revision="v2")


@pytest.mark.usefixtures("cached")
def test_a_cached_model_loads_offline(source):
    assert_same_state(load(NAME), load(source))


@pytest.mark.parametrize("lost", ["config.json", "*.safetensors", "model*"])
def test_a_partial_cache_is_not_taken_for_the_repository(lost, cached):
    for file in list(cached.glob(lost)):
        file.unlink()
    with pytest.raises(OSError, match="cannot be fetched from the hub"):
        load(NAME)


def test_a_cache_may_be_named(cached, source, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(source / "elsewhere"))
    assert_same_state(load(NAME, cache_dir=cached.parents[2], local_files_only=True), load(source))


@pytest.mark.usefixtures("snapshot")
def test_each_download_has_the_token(monkeypatch):
    download = Mock(wraps=huggingface_hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    load(NAME, revision="v2", token="mine")
    assert {call.kwargs["token"] for call in download.call_args_list} == {"mine"}


def test_a_hub_that_is_down_is_asked_for_no_optional_file(cached, source, monkeypatch):
    """Its client would retry for half a minute."""
    (cached / "generation_config.json").unlink()
    download = Mock(wraps=huggingface_hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same_state(load(NAME), load(source))
    assert all((cached / call.args[1]).exists() for call in download.call_args_list)


@pytest.mark.usefixtures("snapshot")
def test_a_download_that_is_cut_is_an_os_error(monkeypatch):
    def cut(name, file, *, download=huggingface_hub.hf_hub_download, **options):
        if file.endswith(".safetensors"):
            raise RuntimeError("peer closed connection")
        return download(name, file, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cut)
    with pytest.raises(OSError, match=r"\.safetensors: RuntimeError: peer closed"):
        load(NAME, revision="v2")


def test_converting_offline_warns_and_copies_what_is_cached(cached, tmp_path, capsys):
    main(["convert", NAME, str(tmp_path / "fp8")])
    assert "copied only if they are cached" in capsys.readouterr().err
    assert file_bytes(tmp_path / "fp8")["tokenizer.json"] == file_bytes(cached)["tokenizer.json"]


@pytest.mark.skipif("MIRGEMM_REQUIRE_GPU" in os.environ, reason="GPU machines may be offline")
def test_a_real_model_from_the_hub_knows_a_capital():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("needs the hub")
    model = mirgemm.from_pretrained(name, recipe="block")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=1)[0, -1]) == " Paris"
