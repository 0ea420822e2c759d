"""The files that the manual shows, and those in `examples/`, open."""

import json

import numpy as np
import pytest
from pages import ROOT, examples_in


@pytest.mark.parametrize("example", examples_in("toml"), ids=str)
def test_settings_and_users_load(example, folder, run):
    run("telegpud", "cert", "127.0.0.1")
    if "[users." in example.text:
        (folder / "users.toml").write_text(example.text.replace("…", "0" * 64))
        assert "ada" in run("telegpud", "user", "list", "--users=users.toml").stdout
        return
    run("telegpud", "user", "add", "ada", "--users=users.toml")
    (folder / "telegpud.toml").write_text(example.text)
    access = ["--users=users.toml", "--tls-cert=server.pem", "--tls-key=server-key.pem"]
    run("telegpud", "check", "--config=telegpud.toml", *access)


GRAPHS = [example for example in examples_in("json") if '"nodes"' in example.text]
(KERNEL_NODE,) = [example for example in examples_in("json") if '"Kernel"' in example.text]
REPLAYS = [example for example in examples_in("json") if example not in [*GRAPHS, KERNEL_NODE]]


@pytest.mark.parametrize("example", GRAPHS, ids=str)
def test_a_graph_file_is_planned(example, folder, run):
    (folder / "graph.json").write_text(example.text)
    run("telegpu", "graph", "inspect", "graph.json")


def test_the_kernel_node_is_from_the_examples_folder():
    assert json.loads(KERNEL_NODE.text) in json.loads((ROOT / "examples/kernel_and_gemm.json").read_text())["nodes"]


@pytest.mark.parametrize("example", REPLAYS, ids=str)
def test_a_replay_file_plays(example, folder, run):
    inputs = [{"name": "x", "dtype": "f32", "shape": ["batch", 4]}]
    nodes = [{"name": "y", "op": "Relu", "inputs": ["x"]}]
    (folder / "graph.json").write_text(json.dumps({"version": 1, "inputs": inputs, "nodes": nodes, "outputs": ["y"]}))
    (folder / "captured").mkdir()
    np.save(folder / "captured/17.npy", np.ones((3, 4), np.float32))
    (folder / "replay.jsonl").write_text(example.text)
    lines = [json.loads(line) for line in example.text.splitlines()]
    weights = [line.get("weight", 1) for line in lines]
    flags = ["--replay=replay.jsonl", f"--requests={sum(weights)}", "--json"]
    report = json.loads(run("telegpu", "bench", "launch", "graph.json", *flags).stdout)
    assert [part["succeeded"] for part in report["mix"]] == weights


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.json")), ids=lambda path: path.name)
def test_a_graph_in_the_examples_folder_is_planned(path, run):
    if '"Kernel"' in path.read_text():
        pytest.skip("it needs a GPU")
    nodes = json.loads(run("telegpu", "graph", "inspect", path, "--format=json").stdout)["written"]
    assert {node["name"] for node in json.loads(path.read_text())["nodes"]} <= {node["name"] for node in nodes}
