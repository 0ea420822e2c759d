"""Triton's own clients, unmodified, against served models."""

import csv
import os
import queue
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.grpc as triton
from conftest import BINARIES
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

MINILM = "Xenova/all-MiniLM-L6-v2"
WORDS = "the server owns the devices and a thin client sends its tensors over the network to be multiplied there"
SENTENCES = [" ".join(WORDS.split()[start:end]) for start, end in [(0, 1), (1, 4), (0, 9), (5, 11), (2, 19), (0, 19)]]
BUCKETS = "[batching]\nmax_batch_size = 8\n[padding]\nlengths = [8, 16, 32]\n"
CONFIGS = {"batched": BUCKETS, "pooled": BUCKETS + '[pooling]\nmethod = "mean"\nnormalize = true\n'}
LOOKUP = """<ir_version: 8, opset_import: ["": 13]>
lookup (int64[batch, length] ids) => (float[batch, length, 2] rows) <float[3, 2] table = {0, 1, 2, 3, 4, 5}> {
    rows = Gather(table, ids)
}"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder, minilm = tmp_path_factory.mktemp("models"), hf_hub_download(MINILM, "onnx/model.onnx")
    (folder / "plain.onnx").symlink_to(minilm)
    for name, config in CONFIGS.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "1" / "model.onnx").symlink_to(minilm)
        (folder / name / "model.toml").write_text(config)
    for name in ["lookup", "batched_lookup"]:
        onnx.save(onnx.parser.parse_model(LOOKUP), folder / f"{name}.onnx")
    (folder / "batched_lookup.toml").write_text(BUCKETS)
    backend = os.environ.get("TELEGPU_TEST_BACKEND", "cpu")
    command = [BINARIES / "telegpud", "--backend", backend, "--listen", "127.0.0.1:0", "--models", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().split()[-1]
        process.kill()


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


@pytest.fixture(scope="module")
def cases():
    """Each sentence's inputs, with ONNX Runtime's output for it alone."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM, "onnx/model.onnx"))
    found = []
    for sentence in SENTENCES:
        encoding = tokenizer.encode(sentence)
        ids = np.array([list(encoding.ids)[: sum(encoding.attention_mask)]], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        found.append((inputs, session.run(None, inputs)[0]))
    return found


def tensors(inputs):
    return [triton.InferInput(name, array.shape, "INT64").set_data_from_numpy(array) for name, array in inputs.items()]


@pytest.mark.parametrize("model", ["plain", "batched", "pooled"])
def test_many_threads_get_onnx_runtimes_answers(address, client, cases, model):
    threads = 12

    def call(thread):
        with triton.InferenceServerClient(address) as own:
            for inputs, expected in cases[thread % len(cases) :] + cases[: thread % len(cases)]:
                if thread == 0:
                    with pytest.raises(InferenceServerException, match="index 30522"):
                        own.infer(model, tensors(inputs | {"input_ids": np.full_like(inputs["input_ids"], 30522)}))
                reply, name = own.infer(model, tensors(inputs)), "last_hidden_state"
                if model == "pooled":
                    mean = expected.mean(axis=1)
                    expected, name = mean / np.linalg.norm(mean), "embedding"
                np.testing.assert_allclose(reply.as_numpy(name), expected, rtol=0, atol=1e-4, strict=True)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(call, range(threads)))
    (statistics,) = client.get_inference_statistics(model).model_stats
    assert (statistics.inference_count, statistics.inference_stats.fail.count) == (threads * len(cases), len(cases))
    if model == "plain":
        assert statistics.execution_count == statistics.inference_count


def test_the_server_describes_itself_and_its_models(client):
    assert client.is_server_live() and client.is_server_ready() and client.get_server_metadata().name == "telegpu"
    assert client.is_model_ready("pooled", "1") and not client.is_model_ready("nope")
    metadata, config = client.get_model_metadata("pooled"), client.get_model_config("pooled").config
    assert [(x.name, x.datatype, list(x.shape)) for x in [metadata.inputs[0], *metadata.outputs]] == [
        ("input_ids", "INT64", [-1, -1]),
        ("embedding", "FP32", [-1, 384]),
    ]
    assert config.max_batch_size == 8 and list(config.dynamic_batching.preferred_batch_size) == [1, 2, 4, 8]
    assert [
        (triton.model_config_pb2.DataType.Name(x.data_type), list(x.dims)) for x in [config.input[0], *config.output]
    ] == [
        ("TYPE_INT64", [-1]),
        ("TYPE_FP32", [384]),
    ]
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        client.get_model_metadata("nope")


def test_models_are_unloaded_and_loaded(client):
    def state():
        return {model.name: model.state for model in client.get_model_repository_index().models}["lookup"]

    with pytest.raises(InferenceServerException, match="PERMISSION_DENIED") as refused:
        client.unload_model("lookup")
    (path,) = [word for word in refused.value.message().split() if word.endswith(".token")]
    with open(path) as file:
        owner = {"authorization": f"Bearer {file.read().strip()}"}
    client.unload_model("lookup", headers=owner)
    assert state() == "UNAVAILABLE"
    with pytest.raises(InferenceServerException, match="no configuration"):
        client.load_model("lookup", headers=owner, config="{}")
    client.load_model("lookup", headers=owner)
    assert state() == "READY"


def test_typed_contents_and_a_stream(client):
    request = service_pb2.ModelInferRequest(model_name="lookup")
    request.inputs.add(name="ids", datatype="INT64", shape=[1, 2]).contents.int64_contents.extend([2, 0])
    response = service_pb2_grpc.GRPCInferenceServiceStub(client._channel).ModelInfer(request)
    assert triton.InferResult(response).as_numpy("rows").tolist() == [[[4, 5], [0, 1]]]
    assert response.parameters["batch_size"].int64_param == 1

    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result.as_numpy("rows").tolist()))
    for index in [3, 1]:
        client.async_stream_infer("batched_lookup", tensors({"ids": np.array([[index]], np.int64)}))
    assert "index 3" in str(replies.get(timeout=300)) and replies.get(timeout=300) == [[[2, 3]]]


def manuals_shapes():
    """The flags that the manual gives perf_analyzer for the inputs, at a length that is quick on a CPU."""
    page = (Path(__file__).parents[2] / "docs/guides/serving.md").read_text()
    command = re.search(r"^perf_analyzer .*?```", page, re.MULTILINE | re.DOTALL)[0]
    return " ".join(re.findall(r"--shape \S+", command)).replace(":128", ":8")


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("pooled", manuals_shapes()),
        ("lookup", "--shape ids:1,5"),
        ("batched_lookup", "--shape ids:5 -b 2 --streaming"),
    ],
)
def test_perf_analyzer_completes_a_sweep(address, tmp_path, model, flags):
    program = shutil.which("perf_analyzer", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert program, "install perf_analyzer with scripts/get_perf_analyzer.sh"
    # Windows are counted, and any of them is stable enough, so that the machine's load does not matter.
    sweep = "--concurrency-range 1:3:2 --measurement-mode count_windows --measurement-request-count 5 -s 999 --input-data zero"
    command = [program, "-i", "grpc", "-u", address, "-m", model, "-f", "out.csv", *sweep.split(), *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert sorted(row["Concurrency"] for row in rows) == ["1", "3"], done.stdout
    assert all(float(row["Inferences/Second"]) > 0 and "Server Compute Infer" in row for row in rows)
