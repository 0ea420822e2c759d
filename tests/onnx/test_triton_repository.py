"""A repository that was made for Triton, called by Triton's own client with its extensions."""

import os
import queue
import subprocess

import grpc
import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from conftest import BINARIES
from google.protobuf import text_format
from tritonclient.utils import InferenceServerException

MODEL = """<ir_version: 8, opset_import: ["": 13]>
scores (float[batch, classes] x) => (float[batch, classes] y, float[batch, classes] z) { y = Add(x, x) z = Neg(x) }"""
# Its softmax mixes the rows, so its requests are never merged.
MIXING = """<ir_version: 8, opset_import: ["": 13]>
mixing (float[batch, 4] x, float[batch] scale) => (float[batch, 4] y) <int64[1] last = {1}> {
    shares = Softmax<axis = 0>(x) column = Unsqueeze(scale, last) y = Mul(shares, column)
}"""
RESHAPED = """max_batch_size: 8
input [{name: "x" dims: [2, 2] reshape {shape: 4}}, {name: "scale" dims: 1 reshape {shape: []}}]
output {name: "y" dims: [4, 1] reshape {shape: 4}}"""
LABELS = ["cat", "größer: als", "", "猫"]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name, batch in [("batched", 8), ("plain", 0)]:
        # Protobuf's own printer writes the file, with its octal escapes.
        config = triton.model_config_pb2.ModelConfig(name=name, backend="onnxruntime", max_batch_size=batch)
        config.output.add(name="y", label_filename="étiquettes.txt")
        config.version_policy.all.SetInParent()
        for version in "12":
            (folder / name / version).mkdir(parents=True)
            onnx.save(onnx.parser.parse_model(MODEL), folder / name / version / "model.onnx")
        (folder / name / "config.pbtxt").write_text(text_format.MessageToString(config, as_utf8=False))
        (folder / name / "étiquettes.txt").write_text("\r\n".join(LABELS), encoding="utf-8-sig")
    (folder / "reshaped/1").mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(MIXING), folder / "reshaped/1/model.onnx")
    (folder / "reshaped/config.pbtxt").write_text(RESHAPED)
    flags = ["--backend", os.environ.get("TELEGPU_TEST_BACKEND", "cpu"), "--listen=127.0.0.1:0", "--max-message=4MiB"]
    with subprocess.Popen([BINARIES / "telegpud", *flags, "--models", folder], stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().split()[-1].decode()
        process.kill()


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


def inputs(x):
    return [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]


def classes(row, count):
    def describe(index):
        label = LABELS[index] if index < len(LABELS) else ""
        return f"{row[index]:f}:{index}" + (f":{label}" if label else "")

    return [describe(index).encode() for index in np.argsort(-row, kind="stable")[:count]]


@pytest.mark.parametrize("count", [1, 3, 99])
def test_the_best_classes_come_with_their_labels(client, count):
    x = np.random.default_rng(count).integers(-3, 3, (3, 6)).astype(np.float32) / 4
    outputs = [triton.InferRequestedOutput("z"), triton.InferRequestedOutput("y", class_count=count)]
    reply = client.infer("batched", inputs(x), outputs=outputs)
    assert reply.as_numpy("y").tolist() == [classes(row, count) for row in 2 * x]
    np.testing.assert_array_equal(reply.as_numpy("z"), -x)
    # Without a batch axis, the whole tensor is one row.
    assert client.infer("plain", inputs(x), outputs=outputs).as_numpy("y").tolist() == classes(2 * x.ravel(), count)


def test_callers_see_the_declared_shapes_and_rows_even_if_requests_are_not_merged(client):
    x = np.random.default_rng(0).normal(size=(3, 2, 2)).astype(np.float32)
    scale = np.float32([[1], [2], [3]])
    both = [*inputs(x), triton.InferInput("scale", [3, 1], "FP32").set_data_from_numpy(scale)]
    expected = (np.exp(x) / np.exp(x).sum(axis=0)).reshape(3, 4) * scale
    np.testing.assert_allclose(client.infer("reshaped", both).as_numpy("y"), expected[..., None], 1e-5, strict=True)
    best = client.infer("reshaped", both, outputs=[triton.InferRequestedOutput("y", class_count=1)]).as_numpy("y")
    assert [int(text.split(b":")[1]) for (text,) in best] == expected.argmax(axis=1).tolist()
    config = client.get_model_config("reshaped").config
    assert config.max_batch_size == 8 and not config.HasField("dynamic_batching")
    assert [list(tensor.dims) for tensor in [*config.input, *config.output]] == [[2, 2], [1], [4, 1]]


def test_classes_past_the_size_of_a_message_are_refused(client):
    outputs = [triton.InferRequestedOutput("y", class_count=2**40)]
    with pytest.raises(InferenceServerException, match="ask for fewer"):
        client.infer("plain", inputs(np.ones((1, 500_000), np.float32)), outputs=outputs)


def test_every_version_is_listed_and_counted(client):
    assert client.is_server_ready() and list(client.get_model_metadata("plain").versions) == ["1", "2"]
    index = [(model.name, model.version, model.state) for model in client.get_model_repository_index().models]
    assert index[:4] == [(name, version, "READY") for name in ["batched", "plain"] for version in "12"]
    x = inputs(np.ones((1, 2), np.float32))
    for asked, served in [("", "2"), ("1", "1")]:
        reply = client.infer("plain", x, asked, priority=1, timeout=60_000_000).get_response()
        assert (reply.model_version, [output.name for output in reply.outputs]) == (served, ["y"])
    assert [each.version for each in client.get_inference_statistics("plain").model_stats] == ["1", "2"]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests_are_expanded_up_to_the_limit(client, algorithm):
    small = np.ones((1, 1), np.float32)
    large = np.arange(300_000, dtype=np.float32).reshape(2, -1) % 100
    for x in [small, large]:
        reply = client.infer("plain", inputs(x), compression_algorithm=algorithm)
        np.testing.assert_array_equal(reply.as_numpy("y"), 2 * x)
    with pytest.raises(InferenceServerException, match="expands past the limit of 4.0 MiB"):
        client.infer("plain", inputs(np.zeros((1, 50 << 20), np.float32)), compression_algorithm=algorithm)

    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result), compression_algorithm=algorithm)
    for x in [large, small, large]:
        client.async_stream_infer("plain", inputs(x))
    for x in [large, small, large]:
        reply = replies.get(timeout=300)
        np.testing.assert_array_equal(reply.as_numpy("y"), 2 * x)
        assert reply.get_response().parameters["triton_final_response"].bool_param


def test_a_channel_that_compresses_everything_reaches_the_other_calls(address):
    options = [("grpc.default_compression_algorithm", grpc.Compression.Gzip)]
    with triton.InferenceServerClient(address, channel_args=options) as client:
        assert client.is_server_live() and not client.is_model_ready("m" * 1000)
