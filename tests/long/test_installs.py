"""The committed tree, installed in each way into a new environment outside the checkout.

After each install, a small model is converted, saved, loaded and run. One wheel then runs the CPU
tests on the oldest PyTorch and on the newest. The variables that choose the GPUs apply.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TESTS = os.environ.get("TESTS", "tests").split()
# These need the sources or the build's tools.
SOURCE_TESTS = (
    "benchmarks/test_refit.py",
    "kernels/test_cpp.py",
    "project/test_architecture_names.py",
    "project/test_build_support.py",
    "project/test_includes.py",
    "project/test_libtorch_example.py",
    "project/test_typing.py",
)

MAIN_JOB = """
import sys, torch, transformers, mirgemm

assert mirgemm.__file__.startswith(sys.prefix)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, **sizes)
(model := transformers.LlamaForCausalLM(config)).save_pretrained("float")
mirgemm.save_checkpoint(mirgemm.from_pretrained("float", recipe="block"), "fp8")
converted = mirgemm.from_pretrained("fp8", device=device)
assert isinstance(converted.model.layers[0].mlp.up_proj, mirgemm.Fp8Linear)
tokens = torch.arange(16)[None]
expected, found = model(tokens).logits, converted(tokens.to(device)).logits.cpu()
assert (found - expected).norm() < 0.1 * expected.norm()
"""


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run(command, cwd=cwd, env=environment, check=True)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    run("git", "clone", "--quiet", ROOT, ".", cwd=(folder := tmp_path_factory.mktemp("clone")))
    return folder


def built(kind, clone):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('{kind}')"
    run(sys.executable, "-c", script, cwd=clone)
    return next((clone / kind).iterdir())


@pytest.fixture(scope="module")
def wheel(clone):
    return built("wheel", clone)


@pytest.fixture
def home():
    """A new environment. It goes at once, as each takes gigabytes."""
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        yield Path(folder)


def install_and_use(home, *requirements):
    run(home / "bin/pip", "install", "--quiet", *requirements, cwd=home)
    run(home / "bin/python", "-c", MAIN_JOB, cwd=home)
    run(home / "bin/mirgemm", "info", cwd=home)


def test_the_sdist(clone, home):
    install_and_use(home, f"{built('sdist', clone)}[models]")


def test_the_repository(clone, home):
    # The pip that comes with Python 3.11 takes no extras together with such an address.
    run(home / "bin/pip", "install", "--quiet", f"git+{clone.as_uri()}", cwd=home)
    install_and_use(home, "mirgemm[models]")


@pytest.mark.parametrize("torch", ["torch==2.11.*", "torch"], ids=["oldest", "newest"])
def test_one_wheel_passes_the_cpu_tests(torch, wheel, clone, home):
    install_and_use(home, torch, f"{wheel}[bench,test]")
    # Without the package's sources, the tests can find only the installed one.
    tree = shutil.copytree(
        clone, home / "tree", ignore=shutil.ignore_patterns("torch_ext", "build")
    )
    ignored = [f"--ignore=tests/{name}" for name in SOURCE_TESTS]
    run(home / "bin/python", "-m", "pytest", "-q", "-m", "not cuda", *ignored, *TESTS, cwd=tree)
