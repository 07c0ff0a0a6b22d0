"""Sets vLLM up to run on a CPU, with the plug-in installed, and to contact no other machine."""

import os
import sys
import tempfile
from pathlib import Path

import tomllib

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

os.environ.update(
    CUDA_VISIBLE_DEVICES="",  # or vLLM turns Triton off where that finds no GPU
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    TRITON_INTERPRET="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)


def pytest_configure(config):
    """Declares the project's entry points as pip would, for this process and for its children."""
    config.addinivalue_line("markers", "short: part of the run that CI has time for")
    site = tempfile.TemporaryDirectory()
    config.add_cleanup(site.cleanup)
    group = "vllm.general_plugins"
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
    points |= {"cpu_operators": "cpu_operators:register"}
    (info := Path(site.name, "mirgemm-0.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: mirgemm\nVersion: 0\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))

    paths = [site.name, str(HERE), str(ROOT / "torch_ext")]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ["VLLM_CACHE_ROOT"] = site.name
