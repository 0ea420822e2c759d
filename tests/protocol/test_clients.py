"""The generated clients of docs/reference/protocol.md, set up and run by that page's own commands.

`.ci/python` runs this in an environment that has telegpu's wheel, and into which the page's commands install.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(sys.executable).parent
BLOCKS = re.findall(
    r"^```(\w+)\n(.*?)^```", (ROOT / "docs/reference/protocol.md").read_text(), re.MULTILINE | re.DOTALL
)
# Element i of the input is i, and the graph doubles it.
EXPECTED = f"y is 4096x1024, and rows 1000 and 1001 go from {2 * 1000 * 1024} to {2 * (1002 * 1024 - 1)}"


@pytest.fixture(scope="module")
def address():
    command = [PROGRAMS / "telegpud", "--backend=cpu", "--listen=127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().split()[-1]
        server.send_signal(signal.SIGINT)


def block(language, file):
    (text,) = [text for kind, text in BLOCKS if kind == language and file in text]
    return text


def run(command, folder):
    path = f"{PROGRAMS}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        ["bash", "-ec", command], cwd=folder, env=environment, capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize(("language", "file"), [("python", "client.py"), ("js", "client.mjs")])
def test_it_uploads_launches_and_downloads_a_part(language, file, address, tmp_path):
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    (tmp_path / file).write_text(block(language, file).replace("127.0.0.1:7171", address))
    assert run(block("sh", file), tmp_path) == EXPECTED
    if language == "python":
        both = "import telegpu.v1.lease_pb2; print(telegpu.connect.__name__, telegpu.v1.lease_pb2.Command.__name__)"
        assert run(f"python -c '{both}'", tmp_path) == "connect Command"
