"""`vllm serve`, as a user starts it."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
import torch
from engine import OPTIONS, PROMPT, reference
from tiny import save_fp8

HOST = "127.0.0.1"
PATIENCE_SECONDS = 900


def ask(port, path, body=None):
    with closing(http.client.HTTPConnection(HOST, port, timeout=PATIENCE_SECONDS)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read()
        assert response.status == 200, text
        return json.loads(text)


@contextmanager
def server(folder):
    """Yields its port, once it answers."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder]
    for name, value in (OPTIONS | {"host": HOST, "port": port}).items():
        command.append("--" + name.replace("_", "-"))
        if value is not True:
            command.append(value if isinstance(value, str) else json.dumps(value))
    process = subprocess.Popen(command, start_new_session=True)
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            with suppress(ConnectionError):
                ask(port, "/version")
                break
            assert process.poll() is None, "the server has stopped"
            assert time.monotonic() < deadline, "the server does not answer"
            time.sleep(0.5)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.short
def test_it_completes_a_prompt(tmp_path):
    model = reference(save_fp8(tmp_path, "modelopt-block"))
    request = {"prompt": "".join(map(chr, PROMPT)), "max_tokens": 6, "temperature": 0}
    with server(tmp_path) as port:
        answer = ask(port, "/v1/completions", request | {"ignore_eos": True})
    ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=6, eos_token_id=None)
    assert answer["choices"][0]["text"] == "".join(map(chr, ids[0, len(PROMPT) :]))
