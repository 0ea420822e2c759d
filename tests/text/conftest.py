"""Servers with folders from the hub, and plain HTTP calls to them. TELEGPU_TEST_BACKEND=cuda takes the GPU."""

import json
import os
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

ROOT = Path(__file__).parents[2]
BINARIES = Path(os.environ.get("TELEGPU_BIN_DIR", ROOT / "target" / "debug"))
BACKEND = os.environ.get("TELEGPU_TEST_BACKEND", "cpu")
# The hub's folders have the same weights in many other formats.
NEEDED = ["*.json", "*.txt", "model.safetensors", "*/model.safetensors", "*.model"]

TEXTS = [
    "A remote GPU that feels local.",
    "",
    "  \t leading space, and a trailing line\n",
    "显卡可以通过网络共享。今天天气很好！",
    "Emoji 🚀👩‍👩‍👧‍👦🇩🇪 and Ünïcödé, ﬁ, İstanbul, ß",
    "A special [SEP] token </s> in a <pad> text",
    "x",
    "The quick brown fox jumps over the lazy dog. " * 9,
]
VERY_LONG = "Graphics cards multiply matrices, 很快. " * 4000


class Refused(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body}")
        self.status = status
        self.body = body


class Server:
    def __init__(self, address):
        self.address = address
        self.url = f"http://{address}"

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, timeout=600) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            raise Refused(error.code, json.load(error)) from None

    def embed(self, model, texts, **options):
        return np.array(self.call("/embed", {"model": model, "inputs": texts, **options}))

    def logits(self, model, items, labels, **options):
        """Gives the logits in the order of the labels."""
        body = {"model": model, "inputs": items, "raw_scores": True, **options}
        rows = [{each["label"]: each["score"] for each in row} for row in self.call("/predict", body)]
        return np.array([[row[label] for label in labels] for row in rows])

    def telegpu(self, *arguments):
        command = [BINARIES / "telegpu", "--server", self.address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)

    def models(self):
        return {model["name"]: model for model in json.loads(self.telegpu("model", "list", "--json").stdout)}


@contextmanager
def serving(folder):
    command = [BINARIES / "telegpud", "--backend", BACKEND, "--listen=127.0.0.1:0", "--models", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process.stdout.readline().split()[-1])
        finally:
            process.kill()


def link_from_hub(repository, folder, patterns=NEEDED):
    """Makes a folder of links into the hub's cache, so that a test can add files without a second download."""
    cached = Path(snapshot_download(repository, allow_patterns=patterns))
    for file in cached.rglob("*"):
        if file.is_file():
            link = folder / file.relative_to(cached)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    return folder


def assert_close(got, expected, limit):
    """Compares each row by its relative L2 error."""
    expected = np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    errors = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < limit, errors


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")
