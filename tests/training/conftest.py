"""The device "telegpu" on a real server. TELEGPU_TEST_BACKEND=cuda takes the GPU."""

import os
import subprocess
import sys

import pytest
import telegpu
import telegpu.torch
import torch

BACKEND = os.environ.get("TELEGPU_TEST_BACKEND", "cpu")


@pytest.fixture(scope="session")
def server():
    with telegpu.Server(BACKEND, ["--devices", "0"]) as server:
        yield server


@pytest.fixture(autouse=True)
def gpu(server):
    with telegpu.connect(server.address, token=server.token) as gpu:
        telegpu.torch.use(gpu)
        torch.manual_seed(0)
        yield gpu


@pytest.fixture
def counts():
    """Gives the graphs made so far, and their launches."""
    return lambda: telegpu._aten._device.device().session.lease.counts()


@pytest.fixture
def limited():
    """Moves the device to a server on which its user has a quota."""
    with telegpu.local(BACKEND, flags=["--devices", "0", "--max-user-memory", "128MiB"]) as gpu:
        telegpu.torch.use(gpu)
        yield gpu


@pytest.fixture(scope="session")
def environment(server):
    return {**os.environ, "TELEGPU_SERVER": server.address, "TELEGPU_TOKEN": server.token}


@pytest.fixture
def python(environment):
    """Runs a Python of its own, whose device finds the server, and gives what it printed."""

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
