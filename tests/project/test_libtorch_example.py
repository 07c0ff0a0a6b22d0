"""The C++ program that runs an AOTInductor package of a converted model."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import mirgemm
from build_support.settings import find_tool
from libtorch import package
from support.language_models import VOCABULARY, llama, qwen3_moe

CONTEXT = 32


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if torch.version.cuda and not shutil.which("nvcc"):
        pytest.skip("this LibTorch's CMake files need the CUDA toolkit")
    build = tmp_path_factory.mktemp("build")
    folder = Path(mirgemm.__file__).parent
    paths = f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}", f"-DMIRGEMM_DIR={folder}"
    for step in ("-S", Path(package.__file__).parent, "-B", build, *paths), ("--build", build):
        done = run(find_tool("cmake"), *step)
        assert done.returncode == 0, done.stdout + done.stderr
    return build / "generate"


def compiled(make_model, folder, recipe, device):
    torch.manual_seed(0)
    make_model(max_position_embeddings=CONTEXT).save_pretrained(folder)
    path = folder / "model.pt2"
    package.main([str(path), "--model", str(folder), "--recipe", recipe, "--device", device])
    return path


@pytest.fixture(scope="module")
def llama_package(tmp_path_factory):
    return compiled(llama, tmp_path_factory.mktemp("llama"), "weight_only", "cpu")


@pytest.mark.parametrize(("make_model", "recipe"), [(llama, "row"), (qwen3_moe, "block")])
def test_it_picks_the_converted_models_tokens(program, make_model, recipe, device, tmp_path):
    path = compiled(make_model, tmp_path, recipe, device)
    done = run(program, path, CONTEXT - 1, 3)  # every length that the package takes
    assert done.returncode == 0, done.stderr
    tokens = torch.tensor([3, *map(int, done.stdout.split())], device=device)
    assert len(tokens) == CONTEXT

    model = mirgemm.from_pretrained(tmp_path, recipe=recipe, device=device, dtype=torch.float32)
    with torch.no_grad():
        logits = model(tokens[None, :-1]).logits[0]
    # Rounding may swap two near ties. A token at random would fall short by 2.5 deviations.
    shortfall = logits.amax(-1) - logits.gather(-1, tokens[1:, None])[:, 0]
    assert (shortfall < 0.5 * logits.std(-1)).all()


def test_it_links_no_python(program):
    libraries = [Path(line.split()[0]).name for line in run("ldd", program).stdout.splitlines()]
    assert "_C.abi3.so" in libraries
    assert not [name for name in libraries if "python" in name]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([1], "usage: generate"),
        ([1, VOCABULARY], f"a token id must be from 0 to {VOCABULARY - 1}"),
        ([1, -1], "but is -1"),
        ([1, "3x"], "but is 3x"),
        ([1, ""], "a token id must be"),
        ([1, 2**70], "a token id must be"),
        ([CONTEXT, 3], f"COUNT must be from 0 to {CONTEXT - 1}"),
        ([1, *range(CONTEXT)], "fills the model's context"),
    ],
)
def test_bad_arguments_are_named(program, llama_package, arguments, message):
    done = run(program, llama_package, *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_a_package_is_not_overwritten(llama_package, capsys):
    with pytest.raises(SystemExit, match="2"):
        package.main([str(llama_package)])
    assert "must be a new file" in capsys.readouterr().err
