"""Which GPU architectures to compile for."""

import re
import shutil
import subprocess
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from build_support.messages import BuildError, tell

# Machine code also runs on later minor versions, and the PTX serves any GPU that is left.
EVERY_GPU = "8.0 8.9+PTX 9.0a 10.0 12.0"

# The names that PyTorch's own extensions take.
_FAMILIES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0",
    "Pascal": "6.0",
    "Volta+Tegra": "7.2",
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Rubin": "10.7+PTX",
}
_ENTRY = re.compile(r"(?P<major>\d+)\.(?P<minor>\d)(?P<suffix>[af]?)(?P<ptx>\+PTX)?")
_OLDEST_MAJOR = 8


@dataclass(frozen=True, order=True)
class Architecture:
    major: int
    minor: int
    suffix: str = ""
    with_ptx: bool = False

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}{'+PTX' if self.with_ptx else ''}"

    @property
    def is_hopper(self) -> bool:
        return (self.major, self.minor) == (9, 0)

    def nvcc_flags(self) -> list[str]:
        plain = f"{self.major}{self.minor}"
        flags = [f"-gencode=arch=compute_{plain}{self.suffix},code=sm_{plain}{self.suffix}"]
        if self.with_ptx:
            # PTX with a suffix would not run on later GPUs, which is all that PTX is for.
            flags.append(f"-gencode=arch=compute_{plain},code=compute_{plain}")
        return flags


HOPPER = Architecture(9, 0, "a")


def parse_architectures(text: str) -> tuple[Architecture, ...]:
    """Reads a list in the syntax of TORCH_CUDA_ARCH_LIST, into rising order without repeats."""
    wants_ptx: dict[tuple[int, int, str], bool] = {}
    for entry in (each for word in re.findall(r"[^\s;,]+", text) for each in _spelled_out(word)):
        match = _ENTRY.fullmatch(entry)
        if match is None:
            raise BuildError(
                "TORCH_CUDA_ARCH_LIST: expected entries such as 8.0, 9.0, 8.9+PTX, Hopper or "
                f"native, got {entry!r}"
            )
        major, minor = int(match["major"]), int(match["minor"])
        if major < _OLDEST_MAJOR:
            tell(f"skipping architecture {entry}: the kernels need 8.0 or newer")
            continue
        key = (
            major,
            minor,
            HOPPER.suffix if Architecture(major, minor).is_hopper else match["suffix"],
        )
        wants_ptx[key] = wants_ptx.get(key, False) or match["ptx"] is not None
    if not wants_ptx:
        raise BuildError(
            f"no architecture of 8.0 or newer in {text!r}: "
            "set TORCH_CUDA_ARCH_LIST to one, or MIRGEMM_CPU_ONLY=1"
        )
    return tuple(sorted(Architecture(*key, with_ptx) for key, with_ptx in wants_ptx.items()))


def within_reach(
    wanted: Iterable[Architecture], known: Collection[tuple[int, int]]
) -> tuple[Architecture, ...]:
    """Replaces each that nvcc does not know with the nearest before it, and its PTX."""
    entries = []
    for each in wanted:
        version = each.major, each.minor
        nearest = max((other for other in known if other <= version), default=version)
        if nearest != version:
            each, unknown = Architecture(*nearest, with_ptx=True), each
            tell(f"this nvcc does not know architecture {unknown}, so {each} stands in for it")
        entries.append(str(each))
    return parse_architectures(" ".join(entries))


def _spelled_out(word: str) -> list[str]:
    if word != "native":
        return _FAMILIES.get(word, word).split()
    if not (found := local_gpus().split()):
        raise BuildError("TORCH_CUDA_ARCH_LIST is native, but nvidia-smi finds no GPU")
    return found


def local_gpus() -> str:
    """The compute capabilities of this machine's GPUs, or an empty string."""
    # Asking PyTorch would fail with a CPU-only wheel, which is good enough to build against.
    nvidia_smi = shutil.which("nvidia-smi")
    if nvidia_smi is None:
        return ""
    query = [nvidia_smi, "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return " ".join(re.findall(r"^\d+\.\d$", answer.stdout, re.MULTILINE))
