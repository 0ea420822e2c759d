"""telegpu.v1, as stock gRPC tools see it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from programs import ROOT, attempt, run, substituted

PROTO = ROOT / "proto"
# What was released. docs/internals/contributing.md says how to move it on.
BASELINE = Path(__file__).with_name("telegpu.v1.binpb")


def test_the_manuals_grpcurl_line_multiplies_through_reflection(programs):
    server = programs.start("telegpud", "--backend=cpu", "--listen=127.0.0.1:0", stdout=subprocess.PIPE)
    address = server.stdout.readline().split()[-1]
    line = re.search(
        r"^grpcurl .*?GemmService/Gemm$", (ROOT / "docs/reference/protocol.md").read_text(), re.MULTILINE | re.DOTALL
    )[0]
    reply = json.loads(run("sh", "-c", substituted(line, {"127.0.0.1:7171": address})))
    assert reply["result"]["data"] == "AADAQA=="  # 6.0


def test_buf_lint():
    run("buf", "lint", cwd=PROTO)


def test_nothing_breaks_the_baseline():
    run("buf", "breaking", "--against", BASELINE, cwd=PROTO)


def test_a_renumbered_field_would(tmp_path):
    copy = shutil.copytree(PROTO, tmp_path / "proto")
    lease = copy / "telegpu/v1/lease.proto"
    lease.write_text(substituted(lease.read_text(), {"string server_id = 2;": "string server_id = 99;"}))
    done = attempt("buf", "breaking", "--against", BASELINE, cwd=copy)
    assert done.returncode != 0 and "server_id" in done.stdout
