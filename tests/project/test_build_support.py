"""The build's decisions, and real builds of a miniature source tree."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from build_support import ptxas
from build_support.architectures import EVERY_GPU, parse_architectures
from build_support.commands import Unit, device_units, host_units
from build_support.library import build_library
from build_support.messages import BuildError
from build_support.settings import Settings, read_settings

CLEAN_REPORT = """\
ptxas info    : Function properties for _Z4gemmv
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 168 registers, used 1 barriers
"""
SPILL = CLEAN_REPORT.replace("0 bytes spill stores", "120 bytes spill stores")
SERIALIZED = (
    "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are "
    "serialized due to wgmma pipeline crossing function boundary in the function '_Z4gemmv'"
)
IGNORED_SETMAXNREG = (
    "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored; "
    "unable to determine register count at entry."
)


def write(path: Path, text: str = "") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_program(path: Path, output: str) -> None:
    write(path, f"#!/bin/sh\nprintf '{output}'\n").chmod(0o755)


@pytest.fixture
def toolkit(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The outline of a CUDA toolkit, on a machine with no GPU."""
    home = tmp_path / "cuda"
    write_program(home / "bin/nvcc", "Cuda compilation tools, release 12.8, V12.8.93")
    write(home / "include/cuda_runtime.h")
    write(home / "lib64/libcudart_static.a")
    monkeypatch.setenv("PATH", str(home / "bin"))
    return home


def settings_with(toolkit: Path, **variables: str) -> Settings:
    return read_settings({"CUDA_HOME": str(toolkit), **variables}, without_gpu=EVERY_GPU)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9.0", "9.0a"),
        ("12.0;8.0, 10.0", "8.0 10.0 12.0"),
        ("9.0a 9.0+PTX 9.0", "9.0a+PTX"),
        ("10.0a 12.0f", "10.0a 12.0f"),
    ],
)
def test_architecture_lists_are_normalised(text: str, expected: str) -> None:
    assert " ".join(map(str, parse_architectures(text))) == expected


def test_hopper_ptx_stays_portable() -> None:
    (hopper,) = parse_architectures("9.0+PTX")
    assert hopper.nvcc_flags() == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]


def test_old_architectures_are_skipped_aloud(capsys: pytest.CaptureFixture[str]) -> None:
    assert list(map(str, parse_architectures("7.5 8.6"))) == ["8.6"]
    assert "skipping architecture 7.5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [("7.0;7.5", "no architecture of 8.0 or newer"), ("8.0 sm_90", "got 'sm_90'")],
)
def test_unusable_architecture_lists_are_refused(text: str, message: str) -> None:
    with pytest.raises(BuildError, match=message):
        parse_architectures(text)


def test_the_variable_beats_local_gpus_which_beat_the_default(toolkit: Path) -> None:
    assert settings_with(toolkit).name == "cuda-8.0-8.9+PTX-9.0a-10.0-12.0"
    write_program(toolkit / "bin/nvidia-smi", r"9.0\n8.6\n9.0\n")
    assert settings_with(toolkit).name == "cuda-8.6-9.0a"
    assert settings_with(toolkit, TORCH_CUDA_ARCH_LIST="8.0").name == "cuda-8.0"


def test_without_nvcc_the_build_is_for_cpu_and_says_so(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    assert settings_with(tmp_path).cuda is None
    assert "CPU only" in capsys.readouterr().err


def test_an_old_toolkit_is_refused_unless_the_build_is_for_cpu(toolkit: Path) -> None:
    write_program(toolkit / "bin/nvcc", "Cuda compilation tools, release 12.6, V12.6.85")
    with pytest.raises(BuildError, match=r"need CUDA 12\.8 or newer.* release 12\.6"):
        settings_with(toolkit)
    assert settings_with(toolkit, MIRGEMM_CPU_ONLY="1").cuda is None


def test_a_misspelt_switch_is_refused(toolkit: Path) -> None:
    with pytest.raises(BuildError, match="MIRGEMM_CPU_ONLY: expected 0 or 1, got 'yes'"):
        settings_with(toolkit, MIRGEMM_CPU_ONLY="yes")


def test_each_folder_gets_its_own_targets_and_headers(toolkit: Path, tmp_path: Path) -> None:
    csrc = tmp_path / "csrc"
    sources = "ops/a.cpp cuda/a.cpp sm90/a.cpp sm90/family.cpp sm90/a.cu portable/a.cu"
    for name in sources.split():
        write(csrc / name)

    def flags(**variables: str) -> dict[str, str]:
        settings = settings_with(toolkit, **variables)
        units: list[Unit] = [*host_units(csrc, settings), *device_units(csrc, settings)]
        return {unit.name: " ".join(unit.flags) for unit in units}

    both = flags(TORCH_CUDA_ARCH_LIST="8.0 9.0")
    assert [name for name in both if "torch/include" in both[name]] == ["ops/a.cpp"]
    assert [name for name in both if "sm_80" in both[name]] == ["portable/a.cu"]
    assert [name for name in both if "sm_90a" in both[name]] == ["sm90/a.cu", "portable/a.cu"]
    assert '-DMIRGEMM_CUDA_ARCHS="8.0 9.0a"' in both["cuda/a.cpp"]

    ampere = flags(TORCH_CUDA_ARCH_LIST="8.0")
    assert list(ampere) == ["ops/a.cpp", "cuda/a.cpp", "sm90/family.cpp", "portable/a.cu"]
    assert "-DMIRGEMM_WITH_CUDA=1 -DMIRGEMM_WITH_SM90=0" in ampere["ops/a.cpp"]
    assert list(flags(MIRGEMM_CPU_ONLY="1")) == ["ops/a.cpp", "sm90/family.cpp"]


@pytest.mark.parametrize(
    ("report", "fault"),
    [(SPILL, "spill in _Z4gemmv"), (SERIALIZED, "C7510"), (IGNORED_SETMAXNREG, "C7508")],
)
def test_faults_are_found_in_a_report(report: str, fault: str) -> None:
    (found,) = ptxas.find_faults(f"{CLEAN_REPORT}{report}\n{CLEAN_REPORT}")
    assert fault in found


def test_a_compiler_error_is_shown_and_fails_the_step(tmp_path: Path) -> None:
    watcher = [sys.executable, ptxas.__file__, f"--log={tmp_path / 'log'}", "--faults=ignore"]
    compiler = ["sh", "-c", "echo 'a.cu(3): error: oops' >&2; exit 2"]
    done = subprocess.run([*watcher, "--", *compiler], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "a.cu(3): error: oops\n")


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_a_bad_number_of_jobs_is_refused(value: str) -> None:
    with pytest.raises(BuildError, match="MAX_JOBS: expected a positive integer"):
        read_settings({"MIRGEMM_CPU_ONLY": "1", "MAX_JOBS": value}, without_gpu="9.0")


class Project:
    """A source tree with one function, at a path that needs quoting for ninja and the shell."""

    def __init__(self, tmp_path: Path) -> None:
        self.root = tmp_path / "my project"
        self.library = self.root / "answer.so"
        self.settings = read_settings({"MIRGEMM_CPU_ONLY": "1"}, without_gpu="9.0")
        self.write("core/answer.h", "constexpr int kAnswer = 1;")
        self.write("plan/other.cpp", "int other() { return 0; }")
        self.write(
            "cpu/answer.cpp",
            '#include "core/answer.h"\n'
            'extern "C" [[gnu::visibility("default")]] int answer() { return kAnswer; }',
        )

    def write(self, name: str, text: str) -> None:
        write(self.root / "csrc" / name, text)

    def build(self, *, strict: bool = False) -> None:
        settings = replace(self.settings, strict=strict)
        build_library(self.root / "csrc", settings, self.root / "build", self.library)

    def answer(self) -> int:
        # The loader knows a library by its name, so each version is opened by a new one.
        link = self.root / f"answer-{self.library.stat().st_ino}.so"
        link.hardlink_to(self.library)
        return ctypes.CDLL(str(link)).answer()


@pytest.fixture
def project(tmp_path: Path) -> Project:
    return Project(tmp_path)


def test_a_header_rebuilds_only_what_includes_it(
    project: Project, capfd: pytest.CaptureFixture[str]
) -> None:
    project.build()
    assert project.answer() == 1
    project.build()
    assert "no work to do" in capfd.readouterr().out

    project.write("core/answer.h", "constexpr int kAnswer = 2;")
    project.build()
    steps = capfd.readouterr().out
    assert "cpu/answer.cpp.o" in steps
    assert "plan/all.cpp.o" not in steps
    assert project.answer() == 2


def test_a_joined_folder_follows_its_files(project: Project) -> None:
    project.write(
        "cpu/answer.cpp",
        'int other();\nextern "C" [[gnu::visibility("default")]] int answer() { return other(); }',
    )
    project.build()
    assert project.answer() == 0

    project.write("plan/added.cpp", "int added() { return 2; }")
    project.write("plan/other.cpp", "int added();\nint other() { return added(); }")
    project.build()
    assert project.answer() == 2

    (project.root / "csrc/plan/added.cpp").unlink()
    project.write("plan/other.cpp", "int other() { return 3; }")
    project.build()
    assert project.answer() == 3


def test_concurrent_builds_take_turns(project: Project, capfd: pytest.CaptureFixture[str]) -> None:
    with ThreadPoolExecutor() as pool:
        for build in [pool.submit(project.build) for _ in range(3)]:
            build.result()
    assert capfd.readouterr().out.count("no work to do") == 2
    assert project.answer() == 1


def test_a_warning_fails_only_a_strict_build_and_leaves_the_library(project: Project) -> None:
    project.write("plan/other.cpp", "int other(int unused) { return 0; }")
    project.build()
    with pytest.raises(BuildError):
        project.build(strict=True)
    assert project.answer() == 1


def test_a_hopper_fault_fails_only_a_strict_build(
    project: Project, capfd: pytest.CaptureFixture[str]
) -> None:
    project.settings = read_settings(
        {**os.environ, "TORCH_CUDA_ARCH_LIST": "9.0"}, without_gpu="9.0"
    )
    if project.settings.cuda is None:
        pytest.skip("needs nvcc")
    # With no launch bounds, ptxas cannot honour setmaxnreg.
    project.write(
        "sm90/a.cu", '__global__ void k() { asm("setmaxnreg.dec.sync.aligned.u32 40;"); }'
    )
    project.build()
    assert "warning: (C7508)" in capfd.readouterr().out
    assert "C7508" in (project.root / "build/cuda-9.0a/sm90/all.cu.log").read_text()
    with pytest.raises(BuildError):
        project.build(strict=True)
    assert "error: (C7508)" in capfd.readouterr().out
