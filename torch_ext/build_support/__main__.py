"""The Makefile's entry: builds the library inside the source tree, or runs clang-tidy."""

import argparse
import os
import sys
from pathlib import Path

from build_support.architectures import HOPPER
from build_support.library import LIBRARY_NAME, build_library
from build_support.messages import BuildError
from build_support.settings import read_settings
from build_support.tidy import run_clang_tidy

_ROOT = Path(__file__).resolve().parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m build_support", description=__doc__)
    parser.add_argument("action", choices=("build", "tidy"))
    action = parser.parse_args().action
    csrc, build_root = _ROOT / "csrc", _ROOT / "build"
    try:
        settings = read_settings(os.environ, without_gpu=str(HOPPER))
        if action == "build":
            build_library(csrc, settings, build_root, _ROOT / "torch_ext/mirgemm" / LIBRARY_NAME)
        else:
            run_clang_tidy(csrc, settings, build_root, _ROOT / ".clang-tidy")
    except BuildError as error:
        sys.exit(f"mirgemm: {error}")


if __name__ == "__main__":
    main()
