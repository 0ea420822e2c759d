"""The inference quick start, as its page has it. It runs beside either release of tokenizers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import BINARIES

PAGE = (Path(__file__).parents[2] / "docs/start/inference.md").read_text()
SENTENCE = "A remote GPU that feels local."
# The ids of these words and marks in the vocabulary of BERT.
CLS, SEP, THE, OF = 101, 102, 1996, 1997


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the page's commands have run, apart from the one that installs packages."""
    folder = tmp_path_factory.mktemp("quick_start")
    (commands,) = blocks("sh")
    commands = "\n".join(line for line in commands.splitlines() if not line.startswith("pip "))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", commands], cwd=folder, env=environment, check=True)
    (config,) = blocks("toml")
    (folder / "models" / "minilm" / "model.toml").write_text(config)
    return folder


def run(code, text):
    assert SENTENCE in code
    exec(code.replace(SENTENCE, text), names := {})  # noqa: S102
    return names


@pytest.mark.parametrize(("words", "kept"), [(3, 3), (200, 200), (300, 254)])
def test_a_text_is_cut_only_at_the_models_own_limit(folder, monkeypatch, words, kept):
    monkeypatch.chdir(folder)
    ids = run(blocks("python")[0], "the " * words)["ids"]
    assert ids.tolist() == [[CLS, *[THE] * kept, SEP]]


def test_the_page_gives_onnx_runtimes_embedding(folder, monkeypatch):
    pytest.importorskip("tritonclient")
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(folder)
    backend = os.environ.get("TELEGPU_TEST_BACKEND", "cpu")
    command = [BINARIES / "telegpud", "--backend", backend, "--listen", "127.0.0.1:0", "--models", "models"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            code = "".join(blocks("python")).replace("127.0.0.1:7171", address)
            embeddings = [run(code, text)["embedding"] for text in (SENTENCE, "the " * 130 + "of " * 68)]
        finally:
            server.kill()
    assert embeddings[0].shape == (1, 384)

    ids = np.array([[CLS, *[THE] * 130, *[OF] * 68, SEP]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean = onnxruntime.InferenceSession("download/onnx/model.onnx").run(None, inputs)[0].mean(axis=1)
    assert np.linalg.norm(embeddings[1] - mean / np.linalg.norm(mean)) < 0.005
