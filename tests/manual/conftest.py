"""A real server, and a folder with the files that the manual's examples speak of."""

import json
import os
import subprocess

import numpy as np
import onnx
import pytest
from pages import BINARIES

TOKEN_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def encoder(inputs):
    """A model with the inputs, axes and output of a text encoder."""
    declared = ", ".join(f"int64[batch_size, sequence_length] {name}" for name in inputs)
    table = ", ".join(map(str, range(1, 17)))
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        encoder ({declared}) => (float[batch_size, sequence_length, 2] hidden) <float[8, 2] table = {{{table}}}>
        {{ hidden = Gather(table, input_ids) }}
    """)


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """An environment in which the commands are on the path, and no login is saved."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TELEGPU_")}
    environment["PATH"] = f"{BINARIES}:{environment['PATH']}"
    environment["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
    environment["TELEGPU_BACKEND"] = "cpu"
    return environment


@pytest.fixture(scope="session")
def server(tmp_path_factory, home):
    models = tmp_path_factory.mktemp("models")
    (models / "minilm").mkdir()
    onnx.save(encoder(TOKEN_INPUTS), models / "minilm/model.onnx")
    words = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    (models / "minilm/tokenizer.json").write_text(json.dumps({"version": "1.0", "model": words}))
    (models / "minilm/model.toml").write_text('[pooling]\nmethod = "mean"\n')
    command = ["telegpud", "--listen=127.0.0.1:0", "--models", models]
    with subprocess.Popen(command, env=home, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().split()[-1]
        process.terminate()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.csv").write_text("1.5,2\n3,4\n")
    (tmp_path / "c.mtx").write_text("%%MatrixMarket matrix array real general\n2 2\n1\n0\n0\n1\n")
    np.save(tmp_path / "b.npy", np.eye(2))
    for name, values in [("ids", [1, 2, 3]), ("mask", [1, 1, 0]), ("types", [0, 0, 0])]:
        np.save(tmp_path / f"{name}.npy", np.array([values]))
    onnx.save(encoder(TOKEN_INPUTS), tmp_path / "model.onnx")
    return tmp_path


@pytest.fixture
def environment(home, server):
    return home | {"TELEGPU_SERVER": server}


@pytest.fixture
def run(folder, environment):
    def run(*command, codes=(0,), **variables):
        done = subprocess.run(
            command, cwd=folder, env=environment | variables, capture_output=True, text=True, timeout=600, check=False
        )
        assert done.returncode in codes, f"{command}: {done.stdout}{done.stderr}"
        return done

    return run
