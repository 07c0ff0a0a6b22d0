"""Runs clang-tidy on the host sources that changed, with the flags that they are built with."""

from pathlib import Path

from build_support.commands import Unit, host_units
from build_support.ninja_file import Step, depfile_flags, locked, run_steps
from build_support.settings import Settings, find_tool


def run_clang_tidy(csrc: Path, settings: Settings, build_root: Path, config: Path) -> None:
    folder = build_root / f"tidy-{settings.name}"
    with locked(folder):
        steps = [_check(unit, settings, config) for unit in host_units(csrc, settings)]
        run_steps(steps, folder, settings.jobs)


def _check(unit: Unit, settings: Settings, config: Path) -> Step:
    stamp = f"{unit.name}.tidy"
    clang_tidy = find_tool("clang-tidy")
    commands: list[list[str | Path]] = [
        [*settings.cxx, *unit.flags, "-M", *depfile_flags(stamp), unit.source],
        [clang_tidy, "--quiet", f"--config-file={config}", unit.source, "--", *unit.flags],
        ["touch", stamp],
    ]
    return Step(stamp, [unit.source, config, clang_tidy], commands, tracks_headers=True)
