"""Hands the native build to torch_ext/build_support. The metadata is in pyproject.toml."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "torch_ext"))

from build_support.architectures import EVERY_GPU  # noqa: E402
from build_support.library import build_library  # noqa: E402
from build_support.messages import BuildError  # noqa: E402
from build_support.settings import read_settings  # noqa: E402


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # Not self.build_temp, which an editable install throws away.
        build_root = ROOT / "build" / "setuptools"
        destination = Path(self.get_ext_fullpath(ext.name))
        try:
            settings = read_settings(os.environ, without_gpu=EVERY_GPU)
            build_library(ROOT / "csrc", settings, build_root, destination)
        except BuildError as error:
            raise CompileError(str(error)) from None


setup(
    # The library calls no Python API at all, so one wheel serves every Python.
    ext_modules=[Extension("mirgemm._C", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildWithNinja},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
