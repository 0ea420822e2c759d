"""The inference quick start, as its page has it, and the examples that go on from it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from conftest import BACKEND, BINARIES, ROOT, Server, assert_close, link_from_hub
from huggingface_hub import hf_hub_download

# These are the ids of the page's sentence in the vocabulary of BERT.
IDS = np.array([[101, 1037, 6556, 14246, 2226, 2008, 5683, 2334, 1012, 102]])
PAGES = ["docs/start/inference.md", "docs/guides/text.md", "docs/reference/http.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


class Desk:
    def __init__(self, folder):
        self.folder = folder
        self.address = "127.0.0.1:0"
        path = os.pathsep.join([str(BINARIES), str(Path(sys.executable).parent), os.environ["PATH"]])
        self.environment = os.environ | {"PATH": path, "TELEGPU_BACKEND": BACKEND, "no_proxy": "127.0.0.1"}

    def here(self, text):
        return text.replace("127.0.0.1:7171", self.address)

    def shell(self, script):
        environment = self.environment | {"TELEGPU_SERVER": self.address}
        command = ["bash", "-ec", self.here(script)]
        return subprocess.run(command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, check=True).stdout

    def python(self, code):
        exec(self.here(code), names := {})  # noqa: S102
        return names


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("quick_start"))
    download, serve = blocks(PAGES[0], "sh")[0].splitlines()
    desk.shell(download)
    link_from_hub("cross-encoder/ms-marco-MiniLM-L6-v2", desk.folder / "models/marco")
    environment = desk.environment | {"TELEGPU_LISTEN": desk.address}
    with subprocess.Popen(serve.split(), cwd=desk.folder, env=environment, stdout=subprocess.PIPE, text=True) as server:
        desk.address = server.stdout.readline().split()[-1]
        yield desk
        server.kill()


@pytest.fixture(scope="module")
def expected():
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    mean = session.run(None, {"input_ids": IDS, "attention_mask": 0 * IDS + 1, "token_type_ids": 0 * IDS})[0].mean(1)
    return mean / np.linalg.norm(mean)


def test_the_page_gives_onnx_runtimes_embedding(desk, expected):
    def curl():
        return np.array([json.loads(desk.shell(blocks(PAGES[0], "sh")[1]))["data"][0]["embedding"]])

    assert_close(curl(), expected, 1e-4)
    assert_close(np.array([desk.python(*blocks(PAGES[0], "python"))["embedding"]]), expected, 1e-4)
    (desk.folder / "models/minilm/model.toml").write_text(*blocks(PAGES[0], "toml"))
    desk.shell("telegpu model load minilm")
    assert Server(desk.address).models()["minilm"]["precision"] == "f16"
    assert_close(curl(), expected, 5e-3)


def test_the_guides_examples(desk, expected):
    (desk.folder / "sentences.txt").write_text("A remote GPU that feels local.\nCats sleep a lot.\n")
    ranks = desk.shell(*blocks(PAGES[1], "sh")).decode().splitlines()
    assert [line.split("\t")[0] for line in ranks] == ["0", "1"]
    assert_close(np.load(desk.folder / "vectors.npy")[:1], expected, 5e-3)
    assert_close(np.array(desk.python(*blocks(PAGES[1], "python"))["vectors"]), expected, 5e-3)
    assert [rank["index"] for rank in json.loads(desk.shell(*blocks(PAGES[2], "sh")))] == [1, 0]
