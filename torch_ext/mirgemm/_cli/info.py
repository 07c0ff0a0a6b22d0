"""``mirgemm info``: what a bug report needs."""

import platform

import torch

import mirgemm
from mirgemm import _machine


def report() -> str:
    build = _machine.build()
    rows = {
        "mirgemm": mirgemm.__version__,
        "PyTorch": torch.__version__,
        "Python": platform.python_version(),
        "built for": f"CPU, and GPU architectures {build.architectures} with CUDA {build.cuda}"
        if build.cuda
        else "CPU only",
        "cpu": f"{platform.machine()}: {_back_end(torch.device('cpu'))}",
    }
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu, device = torch.cuda.get_device_properties(index), torch.device("cuda", index)
        rows[str(device)] = f"{gpu.name}, capability {gpu.major}.{gpu.minor}: {_back_end(device)}"
    return "\n".join(f"{label:<11}{text}" for label, text in rows.items())


def _back_end(device: torch.device) -> str:
    try:
        return f"{_machine.back_end(device)} back end"
    except RuntimeError as error:
        return f"no back end ({error})"
