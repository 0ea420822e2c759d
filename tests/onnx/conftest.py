"""A real server, and the command that runs a model on it. TELEGPU_TEST_BACKEND=cuda takes the GPU."""

import json
import os
import random
import struct
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

BINARIES = Path(os.environ.get("TELEGPU_BIN_DIR", Path(__file__).parents[2] / "target" / "debug"))
TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
    "U16": np.uint16,
    "U32": np.uint32,
    "U64": np.uint64,
    "BOOL": np.bool_,
}


def sample(cases, count):
    """A seeded sample of slow cases, or all of them under `.ci/run --all`."""
    return cases if os.environ.get("TELEGPU_TEST_ALL") else random.Random(1).sample(cases, count)


class Refused(Exception):
    pass


def save(path, array):
    """As safetensors, whose own package has no NumPy types for bf16 and fp8."""
    (name,) = [name for name, kind in TYPES.items() if array.dtype == kind]
    header = json.dumps({"x": {"dtype": name, "shape": array.shape, "data_offsets": [0, array.nbytes]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + array.tobytes())


def load(path):
    content = path.read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    return {
        name: np.frombuffer(content[start:][slice(*entry["data_offsets"])], TYPES[entry["dtype"]]).reshape(
            entry["shape"]
        )
        for name, entry in json.loads(content[8:start]).items()
    }


class Desk:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder

    def telegpu(self, action, model, *flags):
        if isinstance(model, onnx.ModelProto):
            (self.folder / "model.onnx").write_bytes(model.SerializeToString())
            model = "model.onnx"
        command = [BINARIES / "telegpu", "--server", self.server, "graph", action, model, *flags]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode in (0, 1) and "panicked" not in done.stderr, done.stderr
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout

    def run(self, model, inputs, *flags):
        for number, (name, array) in enumerate(inputs.items()):
            if isinstance(array, np.ndarray) and array.dtype in TYPES.values():
                save(self.folder / f"{number}.safetensors", array)
            flags += (f"--in={name}={number}.safetensors",)
        self.telegpu("run", model, *flags, "-o", "out.safetensors")
        return load(self.folder / "out.safetensors")

    def operations(self, model, *flags):
        return [node["op"] for node in json.loads(self.telegpu("inspect", model, "--format=json", *flags))["written"]]


@pytest.fixture(scope="session")
def server():
    backend = os.environ.get("TELEGPU_TEST_BACKEND", "cpu")
    command = [BINARIES / "telegpud", "--backend", backend, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        yield process.stdout.readline().split()[-1]
        process.kill()


@pytest.fixture
def desk(server, tmp_path):
    return Desk(server, tmp_path)
