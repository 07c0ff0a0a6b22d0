"""What this build holds, and what this machine's devices get from it."""

import json
from dataclasses import dataclass

import torch

from mirgemm._library import ops


@dataclass(frozen=True)
class Build:
    """The native library's CUDA version and GPU architectures. A build for CPUs has neither."""

    cuda: str | None = None
    architectures: str | None = None


def build() -> Build:
    return Build(**json.loads(ops._build_info()))


def best_device() -> torch.device:
    return torch.device("cuda" if build().cuda and torch.cuda.is_available() else "cpu")


def back_end(device: torch.device) -> str:
    """Names the device's fastest kernels. Raises RuntimeError if this build has none for it."""
    return str(ops._back_end(torch.empty(0, device=device)))
