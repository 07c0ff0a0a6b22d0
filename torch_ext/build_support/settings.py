"""What to build and with which tools, as the environment and the machine decide it."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from build_support.architectures import Architecture, local_gpus, parse_architectures, within_reach
from build_support.messages import BuildError, tell

_OLDEST_CUDA = (12, 8)


@dataclass(frozen=True)
class Cuda:
    nvcc: Path
    include_dir: Path
    static_runtime: Path
    architectures: tuple[Architecture, ...]

    @property
    def with_sm90(self) -> bool:
        return any(architecture.is_hopper for architecture in self.architectures)

    @property
    def architecture_list(self) -> str:
        return " ".join(map(str, self.architectures))


@dataclass(frozen=True)
class Settings:
    torch_dir: Path
    cuda: Cuda | None
    strict: bool = False
    jobs: int = 1
    cxx: tuple[str, ...] = ("c++",)
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """A folder name that differs between builds for different devices."""
        if self.cuda is None:
            return "cpu"
        return "cuda-" + self.cuda.architecture_list.replace(" ", "-")


def read_settings(environment: Mapping[str, str], *, without_gpu: str) -> Settings:
    """`without_gpu` lists the architectures to take if nothing else decides them."""

    def words(variable: str) -> tuple[str, ...]:
        return tuple(shlex.split(environment.get(variable, "")))

    return Settings(
        torch_dir=_find_torch(),
        cuda=_find_cuda(environment, without_gpu),
        strict=_is_on(environment, "MIRGEMM_STRICT"),
        jobs=_count_jobs(environment),
        cxx=words("CXX") or Settings.cxx,
        cxx_flags=words("CXXFLAGS"),
        nvcc_flags=words("NVCCFLAGS"),
        link_flags=words("LDFLAGS"),
    )


def find_tool(name: str) -> str:
    """Prefers this Python's own copy, so that a virtual environment need not be activated."""
    path = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if path is None:
        raise BuildError(f"{name} was not found: pip install {name}")
    return path


def _is_on(environment: Mapping[str, str], variable: str) -> bool:
    value = environment.get(variable, "")
    if value not in ("", "0", "1"):
        raise BuildError(f"{variable}: expected 0 or 1, got {value!r}")
    return value == "1"


def _count_jobs(environment: Mapping[str, str]) -> int:
    value = environment.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not value.isdecimal() or int(value) == 0:
        raise BuildError(f"MAX_JOBS: expected a positive integer, got {value!r}")
    return int(value)


def _find_torch() -> Path:
    # Importing it would add seconds to every build.
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError("the build needs PyTorch's headers: pip install 'torch>=2.11'")
    return Path(spec.origin).parent


def _find_cuda(environment: Mapping[str, str], without_gpu: str) -> Cuda | None:
    if _is_on(environment, "MIRGEMM_CPU_ONLY"):
        return None
    nvcc = _find_nvcc(environment)
    if nvcc is None:
        tell("no nvcc was found, so this build is for CPU only; set CUDA_HOME to build for GPUs")
        return None
    _check_version(nvcc)
    wanted = environment.get("TORCH_CUDA_ARCH_LIST", "").strip() or local_gpus() or without_gpu
    return Cuda(
        nvcc=nvcc,
        include_dir=_toolkit_file(nvcc, "include", "cuda_runtime.h").parent,
        static_runtime=_toolkit_file(nvcc, "lib*", "libcudart_static.a"),
        architectures=within_reach(parse_architectures(wanted), _known_architectures(nvcc)),
    )


def _find_nvcc(environment: Mapping[str, str]) -> Path | None:
    if home := environment.get("CUDA_HOME"):
        search_path = str(Path(home, "bin"))
    else:
        search_path = os.pathsep.join([environment.get("PATH", ""), "/usr/local/cuda/bin"])
    found = shutil.which("nvcc", path=search_path)
    # The toolkit lies around the real file, not around a link to it.
    return None if found is None else Path(found).resolve()


def _check_version(nvcc: Path) -> None:
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    match = re.search(r"release (\d+)\.(\d+)", banner)
    if match is None or (int(match[1]), int(match[2])) < _OLDEST_CUDA:
        raise BuildError(
            f"the GPU kernels need CUDA 12.8 or newer, but {nvcc} reports "
            f"{match[0] if match else 'no version'}: "
            "set CUDA_HOME to a newer toolkit, or MIRGEMM_CPU_ONLY=1"
        )


def _known_architectures(nvcc: Path) -> list[tuple[int, int]]:
    answer = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=False)
    return [(int(major), int(minor)) for major, minor in re.findall(r"sm_(\d+)(\d)", answer.stdout)]


def _toolkit_file(nvcc: Path, folder_glob: str, name: str) -> Path:
    home = nvcc.parent.parent
    # The layouts of NVIDIA's installer and wheels, of conda, and of Debian.
    for layout in (folder_glob, f"targets/*/{folder_glob}", f"{folder_glob}/*-linux-gnu"):
        if found := sorted(home.glob(f"{layout}/{name}")):
            return found[0]
    raise BuildError(f"{name} is missing from {home}: set CUDA_HOME to a complete CUDA toolkit")
