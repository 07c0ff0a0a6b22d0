"""An engine in a process of its own, which uses the GPU only as it starts and when asked."""

import multiprocessing
import os
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.serve.cases import CASES, Case, Checkpoint
from benchmarks.serve.report import Measured

# vLLM then contacts no other machine, and steps only when it is told to.
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class EngineProcess:
    """If the process dies, ``measured`` stays incomplete, and the log says why."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        folder: Path,
        contender: str,
        options: dict[str, Any],
        log: Path,
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        arguments = theirs, log, checkpoint, folder, contender, options
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self._cache_bytes: int | None = None
        self.measured = Measured(str(checkpoint), contender)

    def wait_until_ready(self) -> None:
        with suppress(EOFError):
            self._cache_bytes, self.measured.log_probabilities = self._connection.recv()

    def time(self, case: Case) -> None:
        with suppress(EOFError, ConnectionError):
            self._connection.send(case)
            seconds = self._connection.recv()
            self.measured.seconds.setdefault(case.name, []).append(seconds)

    def stop(self) -> None:
        """What its end frees is all that it held: weights, activations, graphs and code."""
        was_running = self._process.is_alive()
        before, total = torch.cuda.mem_get_info()
        self._process.kill()
        self._process.join()
        if was_running and self._cache_bytes is not None:
            held = torch.cuda.mem_get_info()[0] - before
            self.measured.room_bytes = total - (held - self._cache_bytes)


def _serve(
    connection: Connection,
    log: Path,
    checkpoint: Checkpoint,
    folder: Path,
    contender: str,
    options: dict[str, Any],
) -> None:
    with log.open("w") as file:
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
    os.environ.update(_ENVIRONMENT)
    from benchmarks.serve.engine import Engine  # vLLM reads some of those as it is imported

    engine = Engine(checkpoint, folder, contender, CASES, options)
    checked = {case.name: engine.log_probabilities(case) for case in CASES}
    for case in CASES:
        engine.seconds(case)  # compiles whatever is left
    connection.send((engine.cache_bytes, checked))
    while True:
        connection.send(engine.seconds(connection.recv()))
