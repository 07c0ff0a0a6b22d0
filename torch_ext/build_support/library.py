"""Compiles and links the native library, and puts it in its place."""

import filecmp
import os
import shlex
import shutil
import sys
from pathlib import Path

from build_support import ptxas
from build_support.commands import (
    Unit,
    device_units,
    host_units,
    instantiator,
    joined,
    kernel_shards,
    link_flags,
)
from build_support.messages import tell
from build_support.ninja_file import Step, depfile_flags, locked, run_steps
from build_support.settings import Settings

LIBRARY_NAME = "_C.abi3.so"


def build_library(csrc: Path, settings: Settings, build_root: Path, destination: Path) -> None:
    """Each choice of devices has a folder in `build_root`, so switching back compiles nothing."""
    cuda = settings.cuda
    tell("building for CPU" + (f" and CUDA {cuda.architecture_list}" if cuda else " only"))
    folder = build_root.resolve() / settings.name
    with locked(folder):
        run_steps(library_steps(csrc.resolve(), settings), folder, settings.jobs)
        _install(folder / LIBRARY_NAME, destination)


def library_steps(csrc: Path, settings: Settings) -> list[Step]:
    on_device = list(joined(device_units(csrc, settings)))
    on_host = list(joined(host_units(csrc, settings)))
    sources = _write_kernel_sources(csrc, settings)
    sources += [_write_joined_source(unit) for unit in on_device + on_host if unit.parts]
    steps = [_compile_device(unit, settings) for unit in on_device]
    steps += [_compile_host(unit, settings) for unit in on_host]
    objects = [step.output for step in steps]
    link = [*settings.cxx, "-o", LIBRARY_NAME, *objects, *link_flags(settings)]
    return [*sources, *steps, Step(LIBRARY_NAME, objects, [link])]


def _write_kernel_sources(csrc: Path, settings: Settings) -> list[Step]:
    program, steps = "instantiate", []
    for folder in sorted({unit.folder for unit in device_units(csrc, settings)}):
        shards = kernel_shards(csrc, folder, settings.jobs)
        for index, shard in enumerate(shards):
            command = [f"./{program}", folder, str(index), str(len(shards)), str(shard)]
            steps.append(Step(str(shard), [program], [command]))
    if not steps:
        return []
    compiling = _compile_host(instantiator(csrc, settings), settings)
    link = [*settings.cxx, "-o", program, compiling.output]
    return [compiling, Step(program, [compiling.output], [link]), *steps]


def _write_joined_source(unit: Unit) -> Step:
    script = f"printf '#include \"%s\"\\n' {shlex.join(unit.parts)} > {unit.source}"
    return Step(str(unit.source), [], [["sh", "-c", script]])


def _compile(unit: Unit, compiler: list[str]) -> Step:
    output = f"{unit.name}.o"
    files = ["-MD", *depfile_flags(output), "-c", str(unit.source), "-o", output]
    return Step(output, [unit.source], [[*compiler, *unit.flags, *files]], tracks_headers=True)


def _compile_host(unit: Unit, settings: Settings) -> Step:
    return _compile(unit, list(settings.cxx))


def _compile_device(unit: Unit, settings: Settings) -> Step:
    assert settings.cuda is not None
    # A user's toolkit may spill where ours does not, and a slow kernel is better than none.
    severity = "error" if settings.strict else "warning"
    watcher = [sys.executable, "-I", ptxas.__file__, f"--log={unit.name}.log"]
    faults = f"--faults={severity if unit.is_hopper else 'ignore'}"
    return _compile(unit, [*watcher, faults, "--", str(settings.cuda.nvcc)])


def _install(built: Path, destination: Path) -> None:
    if destination.exists() and filecmp.cmp(built, destination, shallow=False):
        return
    # Writing over the file would crash every process that has it loaded; a rename does not.
    destination.parent.mkdir(parents=True, exist_ok=True)
    staged = destination.with_name(f".{os.getpid()}{destination.name}")
    shutil.copy(built, staged)
    staged.replace(destination)
