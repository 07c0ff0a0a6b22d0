"""TORCH_CUDA_ARCH_LIST as PyTorch's own extensions take it, and GPUs newer than nvcc."""

import pytest

from build_support.architectures import EVERY_GPU
from build_support.messages import BuildError
from build_support.settings import read_settings

NVCC = "Cuda compilation tools, release 12.8, V12.8.93 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120"


@pytest.fixture
def built_for(tmp_path, monkeypatch):
    """With the outline of CUDA 12.8, on a machine that has these GPUs."""
    for name in "include/cuda_runtime.h", "lib64/libcudart_static.a", "bin/nvcc":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def decide(wanted, gpus):
        for name, output in ("nvcc", NVCC), ("nvidia-smi", gpus):
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nprintf '{output}'\n")
            (tmp_path / "bin" / name).chmod(0o755)
        variables = {"CUDA_HOME": str(tmp_path), "TORCH_CUDA_ARCH_LIST": wanted}
        return read_settings(variables, without_gpu=EVERY_GPU).cuda.architecture_list

    return decide


@pytest.mark.parametrize(
    ("wanted", "gpus", "expected"),
    [
        ("Hopper", "", "9.0a+PTX"),
        ("Turing;Ampere;9.0", "", "8.0 8.6+PTX 9.0a"),
        ("native", "9.0\n8.9\n", "8.9 9.0a"),
        ("Blackwell", "", "10.0+PTX 12.0+PTX"),
        ("10.3a", "", "10.0+PTX"),
        ("", "13.0\n", "12.0+PTX"),
    ],
)
def test_the_build_is_for(wanted, gpus, expected, built_for):
    assert built_for(wanted, gpus) == expected


def test_native_needs_a_gpu(built_for):
    with pytest.raises(BuildError, match="native, but nvidia-smi finds no GPU"):
        built_for("native", "")
