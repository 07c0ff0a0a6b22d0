"""Which sources go into the library, and the flags that each is compiled with."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from build_support.architectures import HOPPER, Architecture
from build_support.settings import Cuda, Settings

# The oldest PyTorch that can load the library: 2.11.
_TORCH_TARGET = "-DTORCH_TARGET_VERSION=0x020B000000000000"

# No -march, as vector code is chosen at run time. No fast-math, as the scale rule is exact.
_LANGUAGE = ("-std=c++20", "-O3")
_CODE_GENERATION = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
_STRICT_WARNINGS = ("-Wall", "-Wextra", "-Werror")

# Every build can plan for a GPU, so it has these files of these folders, which need no toolkit.
_GPU_FOLDERS = ("cuda", "portable", "sm90")
_FOR_PLANNING = ("family.cpp", "cost.cpp")

# Each translation unit takes some seconds to read the headers, and in a very large one nvcc takes
# longer for each kernel. These counts suit a few jobs, and more jobs get twice as many.
_KERNEL_SHARDS = {"sm90": 6, "portable": 1}
_FEW_JOBS = 4

# Small files spend most of their time on the same headers and templates, so those that map to one
# name here are compiled as one unit. They then share their unnamed namespaces.
_JOINED = {
    **{(folder, ".cpp"): f"{folder}/all.cpp" for folder in ("ops", "explain", "plan", "cuda")},
    **{(folder, ".cu"): "cuda/all.cu" for folder in ("portable", "experts", "quantize", "cuda")},
    ("sm90", ".cu"): "sm90/all.cu",
}


@dataclass(frozen=True)
class Unit:
    """One source file and its flags."""

    source: Path
    flags: tuple[str, ...]
    parts: tuple[str, ...] = ()  # if there are any, the build writes a source that includes them

    @property
    def folder(self) -> str:
        return self.source.parent.name

    @property
    def name(self) -> str:
        return f"{self.folder}/{self.source.name}"

    @property
    def is_hopper(self) -> bool:
        return self.folder == "sm90"


def host_units(csrc: Path, settings: Settings) -> Iterator[Unit]:
    """What the C++ compiler builds. Each folder sees only the headers that it may use."""
    cuda = settings.cuda
    extra_flags: dict[str, tuple[str, ...]] = {
        "ops": (_TORCH_TARGET, "-isystem", str(settings.torch_dir / "include")),
        **dict.fromkeys(("explain", "plan", "handover", "cpu", *_GPU_FOLDERS), ()),
    }
    launching = set()
    if cuda is not None:
        toolkit = ("-isystem", str(cuda.include_dir), "-isystem", str(cuda.include_dir / "cccl"))
        extra_flags["cuda"] = (*toolkit, f'-DMIRGEMM_CUDA_ARCHS="{cuda.architecture_list}"')
        extra_flags["portable"] = extra_flags["sm90"] = toolkit
        launching = set(_device_folders(cuda))
    shared = (*_common_flags(csrc, settings), *_host_flags(settings))
    for folder, extra in extra_flags.items():
        for source in sorted((csrc / folder).glob("*.cpp")):
            if folder not in _GPU_FOLDERS or folder in launching or source.name in _FOR_PLANNING:
                yield Unit(source, (*shared, *extra, *settings.cxx_flags))


def joined(units: Iterable[Unit]) -> Iterator[Unit]:
    """The same code, with the joined files in units within the build folder."""
    for (name, flags), group in groupby(units, lambda unit: (_joined_name(unit), unit.flags)):
        if name is not None:
            yield Unit(Path(name), flags, tuple(unit.name for unit in group))
        else:
            yield from group


def instantiator(csrc: Path, settings: Settings) -> Unit:
    """The program that writes the sources of the catalogued kernels."""
    flags = (*_common_flags(csrc, settings), *_host_flags(settings), "-O0")
    return Unit(csrc / "config" / "instantiate.cpp", flags)


def kernel_shards(csrc: Path, folder: str, jobs: int) -> list[Path]:
    """Those sources for one back end, within the build folder."""
    if not (csrc / folder / "kernel.cuh").exists():
        return []
    count = _KERNEL_SHARDS[folder] * (1 if jobs <= _FEW_JOBS else 2)
    return [Path(folder, f"kernels_{shard}.cu") for shard in range(count)]


def device_units(csrc: Path, settings: Settings) -> Iterator[Unit]:
    """What nvcc builds."""
    cuda = settings.cuda
    if cuda is None:
        return
    shared = (
        *_common_flags(csrc, settings),
        f"-ccbin={settings.cxx[-1]}",  # the last word, as CXX may start with a launcher like ccache
        f"-Xcompiler={','.join(_host_flags(settings))}",
        "--expt-relaxed-constexpr",
        "-Xptxas=-v",
        "-Xfatbin=-compress-all",
        *(["-Werror=all-warnings"] if settings.strict else []),
    )
    for folder, architectures in _device_folders(cuda).items():
        targets = [flag for architecture in architectures for flag in architecture.nvcc_flags()]
        if len(targets) > 1:  # a joined unit would otherwise be the last to finish, by far
            targets.append(f"--threads={settings.jobs}")
        shards = kernel_shards(csrc, folder, settings.jobs)
        for source in [*shards, *sorted((csrc / folder).glob("*.cu"))]:
            yield Unit(source, (*shared, *targets, *settings.nvcc_flags))


def link_flags(settings: Settings) -> tuple[str, ...]:
    """What follows the objects on the linker's command line."""
    # There is no run path: `import torch` has loaded libtorch_cpu by the time it is needed.
    libraries = [f"-L{settings.torch_dir / 'lib'}", "-ltorch_cpu"]
    if settings.cuda is not None:
        libraries.append(str(settings.cuda.static_runtime))
    keeps_symbols = any(flag.startswith("-g") for flag in settings.cxx_flags)
    return (
        "-shared",
        *([] if keeps_symbols else ["-s"]),
        "-Wl,--no-undefined",
        "-Wl,--exclude-libs,ALL",  # keeps this CUDA runtime apart from PyTorch's
        *libraries,
        "-ldl",
        "-lrt",
        "-pthread",
        *settings.link_flags,
    )


def _joined_name(unit: Unit) -> str | None:
    is_shard = not unit.source.is_absolute()
    return None if is_shard else _JOINED.get((unit.folder, unit.source.suffix))


def _device_folders(cuda: Cuda) -> dict[str, tuple[Architecture, ...]]:
    hopper: dict[str, tuple[Architecture, ...]] = {"sm90": (HOPPER,)} if cuda.with_sm90 else {}
    return hopper | dict.fromkeys(("portable", "experts", "quantize", "cuda"), cuda.architectures)


def _common_flags(csrc: Path, settings: Settings) -> tuple[str, ...]:
    with_cuda = settings.cuda is not None
    with_sm90 = settings.cuda is not None and settings.cuda.with_sm90
    return (
        *_LANGUAGE,
        f"-I{csrc}",
        f"-DMIRGEMM_WITH_CUDA={with_cuda:d}",
        f"-DMIRGEMM_WITH_SM90={with_sm90:d}",
    )


def _host_flags(settings: Settings) -> tuple[str, ...]:
    return _CODE_GENERATION + (_STRICT_WARNINGS if settings.strict else ())
