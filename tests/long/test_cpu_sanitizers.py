"""The tests of the CPU back end and the planner, on a build with ASan and UBSan.

The build is in build/sanitized/. It covers the instruction sets that the processor has.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from build_support.library import LIBRARY_NAME, build_library
from build_support.settings import read_settings

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "sanitized"

SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
FILES = """
    ops/test_fuzz.py ops/test_quantize.py ops/test_act_quant.py ops/test_fp8_mm.py
    ops/test_errors.py ops/test_concurrency.py plan
    kernels/test_kernels.py kernels/test_grouped_kernels.py kernels/test_tiled_kernels.py
"""


def build_package(settings):
    """A copy of the package around the new library. The one in the tree stays as it is."""
    package = FOLDER / "mirgemm"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "torch_ext/mirgemm", package, ignore=shutil.ignore_patterns("*.so"))
    build_library(ROOT / "csrc", settings, FOLDER, package / LIBRARY_NAME)


def runtime(settings, name):
    command = [*settings.cxx, f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def test_the_sanitizers_find_nothing():
    flags = {"CXXFLAGS": f"{SANITIZERS} -O1 -g1", "LDFLAGS": SANITIZERS}
    # Instrumented code draws warnings that the plain build does not.
    switches = {"MIRGEMM_CPU_ONLY": "1", "MIRGEMM_STRICT": "0"}
    settings = read_settings(os.environ | flags | switches, without_gpu="")
    build_package(settings)
    environment = {
        # Python links neither, and ASan finds no way to throw without the second.
        "LD_PRELOAD": " ".join(runtime(settings, name) for name in ("libasan.so", "libstdc++.so")),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and PyTorch free little on exit
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "PYTHONPATH": str(FOLDER),
        "CUDA_VISIBLE_DEVICES": "",
    }
    files = [f"tests/{name}" for name in FILES.split()]
    # A report ends the process, and would be lost with a captured file descriptor.
    options = ["--capture=sys", "-q", "-m", "not cuda", "-o", "pythonpath=."]
    command = [sys.executable, "-m", "pytest", *options, *files]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode == 0
