"""A real server, and `telegpu gemm` in a folder of files."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

BINARIES = Path(os.environ.get("TELEGPU_BIN_DIR", Path(__file__).parents[2] / "target" / "debug"))


@pytest.fixture(scope="session")
def server():
    command = [BINARIES / "telegpud", "--backend", "cpu", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        yield process.stdout.readline().split()[-1]
        process.kill()


class Command:
    def __init__(self, server):
        self.server = server

    def run(self, *arguments, code=0, stdin=b"", program="telegpu"):
        environment = os.environ | {"TELEGPU_SERVER": self.server}
        command = [BINARIES / program, *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, env=environment, timeout=300, check=False)
        self.messages = done.stderr.decode()
        assert done.returncode == code, self.messages
        return done.stdout

    def read(self, source, columns, *flags, dtype=np.float64, stdin=b""):
        """The file's matrix, as its product with the identity."""
        np.save("identity.npy", np.eye(columns, dtype=dtype))
        self.run("gemm", source, "identity.npy", *flags, "-o", "read.npy", stdin=stdin)
        return np.load("read.npy")

    def refusal(self, source, *flags):
        np.save("identity.npy", np.eye(3))
        self.run("gemm", source, "identity.npy", *flags, code=1)
        return self.messages


@pytest.fixture
def cli(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(server)
