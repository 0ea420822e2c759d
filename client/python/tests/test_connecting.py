"""Credentials, typed errors, the doctor, and what the package holds."""

import importlib.resources
import inspect
import pickle
import re
import socket
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import telegpu

ROOT = Path(__file__).parents[3]


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_a_server_that_is_not_there(closed_port):
    with pytest.raises(ConnectionError, match=closed_port) as raised:
        telegpu.connect(closed_port)
    assert raised.value.reason == "UNREACHABLE"
    report = telegpu.doctor(closed_port)
    assert not report.ok and [finding.code for finding in report.findings] == ["CONNECTION_REFUSED"]
    with pytest.raises(ValueError, match="HOST:PORT"):
        telegpu.connect("7171")


def test_a_private_server_wants_its_token(server, connect):
    with pytest.raises(telegpu.AccessError) as raised:
        telegpu.connect(server.address)
    assert raised.value.reason == "UNAUTHENTICATED" and server.token not in server.log()
    assert telegpu.doctor(server.address, token="wrong").findings[0].code == "TOKEN_REFUSED"
    with pytest.raises(telegpu.NotFoundError, match="9"):
        connect(device=9)


def test_tls_and_a_saved_login(binary, tmp_path, monkeypatch):
    subprocess.run([binary("telegpud"), "cert", "127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    ca = tmp_path / "ca.pem"
    with telegpu.Server(
        "cpu", ["--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server-key.pem"]
    ) as server:
        address = f"https://{server.address}"
        with telegpu.connect(address, token=server.token, ca=ca, same_host=False) as gpu:
            assert gpu.transport == "TLS" and gpu.gemm([2.0], [3.0]) == 6
        assert telegpu.doctor(address, token=server.token).findings[0].code == "TLS_FAILED"
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        subprocess.run([binary("telegpu"), "login", address, "--token", server.token, "--ca", ca], check=True)
        with telegpu.connect() as gpu:
            assert gpu.address == server.address


def test_the_servers_reason_comes_with_the_exception(backend):
    with telegpu.local(backend, flags=["--max-user-memory", "256MiB"]) as gpu:
        with pytest.raises(telegpu.OutOfMemoryError, match="256") as raised:
            gpu.zeros(1 << 27).wait()
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (type(copy), copy.reason, str(copy)) == (telegpu.OutOfMemoryError, "QUOTA_EXCEEDED", str(raised.value))
        assert isinstance(copy, MemoryError) and gpu.full(2, 1).sum().item() == 2


def test_a_refusal_is_not_cached(backend):
    with telegpu.local(backend, flags=["--max-handles", "8"]) as gpu:
        x, function = gpu.tensor([1.0]), telegpu.graph(lambda x: x + x)
        others = [gpu.tensor([0.0]).wait() for _ in range(7)]
        for call in (lambda: -x, lambda: function(x)):
            with pytest.raises(telegpu.Error, match="--max-handles"):
                call().numpy()
        others.clear()
        gpu.synchronize()
        assert ((-x).item(), function(x).item()) == (-1, 2)


def test_every_reason_that_a_caller_can_act_on_has_a_class():
    reasons = set(re.findall(r'"([A-Z_]+)"', (ROOT / "graph/src/reason.rs").read_text()))
    plain = {name for name in reasons if type(telegpu._errors._from_reason(name, "", None, None)) is telegpu.Error}
    protocol = {"HANDLE_IN_USE", "TRANSFER_NOT_FOUND", "OUT_OF_SEQUENCE", "STREAM_FENCED", "REPLY_LOST"}
    assert plain == protocol | {"DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN"}


def test_a_lost_lease_and_a_new_one(backend, binary, monkeypatch):
    with telegpu.local(backend) as gpu:
        x, function = gpu.full(2, 1).wait(), gpu.graph(lambda x: x * 2)
        assert function(np.ones(1)) == 2
        monkeypatch.setenv("TELEGPU_TOKEN", gpu.server.token)
        subprocess.run([binary("telegpu"), "--server", gpu.address, "lease", "end", "1"], check=True)
        with pytest.raises(telegpu.LeaseLostError) as raised:
            x.numpy()
        assert raised.value.reason == "LEASE_EXPIRED"
        gpu.reopen()
        assert function(np.ones(1)) == 2
        with pytest.raises(telegpu.NotFoundError, match="another lease"):
            gpu.zeros(2) + x
    with pytest.raises(telegpu.LeaseLostError, match="closed"):
        gpu.zeros(2)


def test_the_doctor(gpu, backend):
    report = gpu.doctor()
    assert report.ok and report.server["backend"] == backend and report.devices[0]["healthy"]
    assert report.link["upload_bytes_per_second"] > 0 and "BREAK_EVEN" in [each.code for each in report.findings]
    assert gpu.address in repr(report) and " passed, 0 failed" in repr(report)
    assert gpu.full(2, 1).sum().item() == 2


def test_a_private_server_says_why_it_did_not_start(monkeypatch, tmp_path):
    with pytest.raises(telegpu.DeviceError, match="--no-such-flag"):
        telegpu.local("cpu", flags=["--no-such-flag"])
    monkeypatch.setenv("TELEGPU_BIN_DIR", str(tmp_path))
    with pytest.raises(telegpu.UnsupportedError, match="has no telegpud"):
        telegpu.local("cpu")


def test_the_cpu_is_never_taken_in_silence(recwarn):
    with telegpu.local() as gpu:
        assert gpu.device.startswith("cpu") == any("CPU computes" in str(each.message) for each in recwarn)


def test_pytorch_is_not_imported_unasked(script):
    assert script("telegpu.connect().gemm([1.0], [1.0]); print('torch' in sys.modules)") == "False"


def test_types_and_docstrings_are_shipped():
    assert all((importlib.resources.files(telegpu) / name).is_file() for name in ("py.typed", "_native.pyi"))
    public = [getattr(telegpu, name) for name in telegpu.__all__]
    members = [each for kind in filter(inspect.isclass, public) for name, each in vars(kind).items() if name[0] != "_"]
    methods = [each for each in members if inspect.isfunction(each) or isinstance(each, property)]
    assert len(methods) > 40 and [each for each in public + methods if not each.__doc__] == []


def test_a_build_from_source_has_no_server_code_and_the_workspaces_versions():
    def locked(path):
        return {(each["name"], each["version"]) for each in tomllib.loads(path.read_text())["package"]}

    ours, workspace = locked(ROOT / "client/python/Cargo.lock"), locked(ROOT / "Cargo.lock")
    own = {name.removeprefix("telegpu-") for name, _ in ours if name.startswith(("telegpu", "cudarc"))}
    assert own == {"python", "recorder", "reports", "client", "onnx", "graph", "proto", "shm"}
    assert {name for name, _ in ours - workspace if not name.startswith("pyo3")} == {"telegpu-python", "target-lexicon"}
    assert ("telegpu", telegpu.__version__) in workspace
