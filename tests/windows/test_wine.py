"""The command, built for Windows, under Wine against a Linux server with TLS and users."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).resolve().parent
BINARIES = Path(os.environ["TELEGPU_BIN_DIR"])
PATIENCE = 300


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=PATIENCE, check=False, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Gives the address, the token and the authority's certificate."""
    folder = tmp_path_factory.mktemp("server")
    telegpud = BINARIES / "telegpud"
    run(telegpud, "cert", "127.0.0.1", cwd=folder)
    token = run(telegpud, "user", "add", "ada", "--users", "users.toml", cwd=folder).stdout.strip()
    flags = ["--backend", "cpu", "--listen", "127.0.0.1:0", "--users", "users.toml", "--state", "state"]
    flags += ["--tls-cert", "server.pem", "--tls-key", "server-key.pem"]
    with subprocess.Popen([telegpud, *flags], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], token, folder / "ca.pem"
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def laptop(tmp_path_factory, server):
    """Gives a folder on drive C, and a function that runs the command there, after a login."""
    prefix = tmp_path_factory.mktemp("wine")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TELEGPU_")}
    # Wine would offer to download the two runtimes that are turned off here.
    environment |= {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml="}
    environment["LC_ALL"] = "C.UTF-8"
    run("wineboot", "--init", env=environment)
    folder = prefix / "drive_c" / "My Études"
    folder.mkdir()
    shutil.copy(os.environ["TELEGPU_WINDOWS_COMMAND"], folder)
    shim = folder / "bcryptprimitives.dll"
    run("x86_64-w64-mingw32-gcc", "-shared", "-o", shim, HERE / "bcryptprimitives.c", "-ladvapi32")

    def telegpu(*arguments, **options):
        return run("wine", "telegpu.exe", *arguments, cwd=folder, env=environment, **options)

    address, token, authority = server
    shutil.copy(authority, folder)
    try:
        login = telegpu("login", f"https://{address}", "--ca", "ca.pem", "--ask-token", input=f"{token}\r\n")
        assert "as ada" in login.stderr
        assert len(list(prefix.glob("drive_c/users/*/AppData/Roaming/telegpu/login.json"))) == 1
        yield folder, telegpu
    finally:
        subprocess.run(["wineserver", "--kill"], env=environment, check=False)


def test_gemm_reads_a_table_as_windows_saves_it(laptop):
    folder, telegpu = laptop
    (folder / "a.csv").write_bytes(b"\xef\xbb\xbf1.5,2\r\n3,4\r\n")
    printed = telegpu("gemm", r"C:\My Études\a.csv", "a.csv").stdout
    assert [float(cell) for cell in printed.replace(",", " ").split()] == [8.25, 11, 16.5, 22]


def test_gemm_moves_large_tensors_and_replaces_its_output(laptop):
    folder, telegpu = laptop
    generator = np.random.default_rng(3)
    a, b = generator.standard_normal((40_000, 64)), generator.standard_normal((64, 48))
    np.save(folder / "a.npy", a)
    np.savez(folder / "weights.npz", b=b)
    for alpha in (1, 2):
        telegpu("gemm", "a.npy", r"C:\My Études\weights.npz:b", "--alpha", str(alpha), "-o", "product.npy")
        np.testing.assert_allclose(np.load(folder / "product.npy"), alpha * a @ b, atol=1e-11)


def test_graph_run_runs_a_graph_file(laptop):
    folder, telegpu = laptop
    inputs = [{"name": "x", "dtype": "f32", "shape": ["n", 3]}]
    nodes = [
        {"name": "gram", "op": "Gemm", "inputs": ["x", "x"], "trans_b": True},
        {"name": "y", "op": "Relu", "inputs": ["gram"]},
    ]
    text = json.dumps({"version": 1, "inputs": inputs, "nodes": nodes, "outputs": ["y"]}, indent=1)
    (folder / "graph.json").write_text(text, newline="\r\n")
    x = np.float32([[1, -2, 3], [-4, 5, 0]])
    np.save(folder / "x.npy", x)
    telegpu("graph", "run", r".\graph.json", "--in", "x=x.npy", "-o", "out.npz")
    np.testing.assert_array_equal(np.load(folder / "out.npz")["y"], np.maximum(x @ x.T, 0))


def test_the_doctor_and_usage_reach_the_server(laptop):
    _, telegpu = laptop
    assert "TLS" in telegpu("doctor").stdout
    (user,) = json.loads(telegpu("usage", "--json").stdout)["users"]
    assert user["name"] == "ada" and user["device_seconds"] > 0
