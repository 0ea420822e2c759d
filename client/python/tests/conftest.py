"""Real servers for the installed package. TELEGPU_TEST_BACKEND=cuda takes the GPU, and adds the tests that need one."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import telegpu

BACKEND = os.environ.get("TELEGPU_TEST_BACKEND", "cpu")
PATIENCE = 300


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    for variable in ("SERVER", "TOKEN", "CA", "CERT", "KEY", "NO_SAME_HOST"):
        os.environ.pop(f"TELEGPU_{variable}", None)
    # A folder that does not exist, so that no saved login is found.
    os.environ["XDG_CONFIG_HOME"] = os.path.join(__file__, "none")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and BACKEND != "cuda":
        pytest.skip("needs a GPU, and TELEGPU_TEST_BACKEND=cuda")


@pytest.fixture(scope="session")
def backend():
    return BACKEND


@pytest.fixture(scope="session")
def server():
    with telegpu.Server(BACKEND, ["--devices", "0"]) as server:
        yield server


@pytest.fixture
def connect(server):
    return lambda **options: telegpu.connect(server.address, token=server.token, **options)


@pytest.fixture
def gpu(connect):
    with connect() as gpu:
        assert gpu.device == f"{BACKEND}:0"
        yield gpu


@pytest.fixture(params=["shared memory", "TCP"])
def each_way(request, connect):
    with connect(same_host=request.param != "TCP") as gpu:
        assert gpu.transport == request.param
        yield gpu


@pytest.fixture
def random():
    generator = np.random.default_rng(7)
    return lambda *shape, dtype=np.float32: generator.standard_normal(shape).astype(dtype)


@pytest.fixture
def script(server):
    """Runs a program in a Python of its own, whose connect() finds the server, and gives what it printed."""

    def run(code, on=server):
        program = "import os, signal, sys, threading, time\nimport numpy as np\nimport telegpu\n" + textwrap.dedent(
            code
        )
        environment = {**os.environ, "TELEGPU_SERVER": on.address, "TELEGPU_TOKEN": on.token}
        done = subprocess.run(
            [sys.executable, "-c", program],
            env=environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        assert done.returncode == 0 and "panicked" not in done.stderr, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture(scope="session")
def binary():
    folder = os.environ.get("TELEGPU_BIN_DIR") or os.path.dirname(sys.executable)
    return lambda name: os.path.join(folder, name)


@pytest.fixture
def layer_file(tmp_path):
    """A graph file: y = relu(x · weightᵀ), beside the product."""
    inputs = [
        {"name": "x", "dtype": "f32", "shape": ["batch", 3]},
        {"name": "weight", "dtype": "f32", "shape": [4, 3]},
    ]
    nodes = [
        {"name": "product", "op": "Gemm", "inputs": ["x", "weight"], "trans_b": True},
        {"name": "y", "op": "Relu", "inputs": ["product"]},
    ]
    path = tmp_path / "layer.json"
    path.write_text(json.dumps({"version": 1, "inputs": inputs, "nodes": nodes, "outputs": ["y", "product"]}))
    return path
