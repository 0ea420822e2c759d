"""Served models that take images or sound, or whose shapes depend on data."""

import json
import os
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.grpc as triton
from conftest import BINARIES

HEADER = '<ir_version: 10, opset_import: ["": 18]>\n'
# As many exports do, it has symbols for its channels and its sides, though it takes only 3 × 36 × 36.
CLASSIFIER = """g (uint8[batch, channels, height, width] x) => (float[batch, 10] y) <float most = {255}> {
    wide = Cast<to = 1>(x)
    scaled = Div(wide, most)
    features = Conv<strides = [2, 2]>(scaled, filters)
    active = Relu(features)
    flat = Flatten(active)
    y = MatMul(flat, head)
}"""
LISTENER = """g (float[batch, 1, samples] x) => (float[batch, 1, frames] y) <int64[3] taps = {1, 1, 400}> {
    filters = ConstantOfShape(taps)
    y = Conv<strides = [320]>(x, filters)
}"""
FINDER = "g (float[n] x) => (int64[1, found] y) { y = NonZero(x) }"
BATCHED = "precision = 'f16'\n[batching]\nmax_batch_size = 8\n"


def classifier():
    model, random = onnx.parser.parse_model(HEADER + CLASSIFIER), np.random.default_rng(0)
    for name, shape in [("filters", (8, 3, 4, 4)), ("head", (8 * 17 * 17, 10))]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.1, shape).astype("f"), name))
    return model


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    onnx.save(classifier(), folder / "classifier.onnx")
    for name, text in [("finder", FINDER), ("batched_finder", FINDER), ("listener", LISTENER)]:
        onnx.save(onnx.parser.parse_model(HEADER + text), folder / f"{name}.onnx")
    for name in ["classifier", "batched_finder"]:
        (folder / f"{name}.toml").write_text(BATCHED)
    backend = os.environ.get("TELEGPU_TEST_BACKEND", "cpu")
    flags = ["--backend", backend, "--listen", "127.0.0.1:0", "--models", folder, "--allow-failed-models"]
    with subprocess.Popen([BINARIES / "telegpud", *flags], stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().split()[-1]
        process.kill()


def infer(address, model, x, datatype):
    with triton.InferenceServerClient(address) as client:
        return client.infer(model, [triton.InferInput("x", x.shape, datatype).set_data_from_numpy(x)]).as_numpy("y")


def telegpu(address, *arguments):
    return subprocess.run(
        [BINARIES / "telegpu", "--server", address, *arguments], capture_output=True, text=True, check=True
    ).stdout


def test_images_in_u8_give_what_onnxruntime_does(address):
    x = np.random.default_rng(1).integers(0, 256, (3, 3, 36, 36), np.uint8)
    (expected,) = onnxruntime.InferenceSession(classifier().SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(infer(address, "classifier", x, "UINT8"), expected, atol=5e-3)


def test_the_load_tester_makes_images_that_fit_and_they_are_batched(address):
    report = json.loads(
        telegpu(address, "bench", "model", "classifier", "--json", "--clients=4", "--depth=8", "--duration=1s")
    )
    assert report["batch_size"]["mean"] > 1


def test_the_load_tester_makes_a_second_of_sound(address):
    assert "16000" in telegpu(address, "bench", "model", "listener", "--duration=200ms")


def test_a_result_has_the_size_that_its_data_gives(address):
    for x in [[0, 2, 0, 3], [0, 0], [1] * 5000]:
        x = np.array(x, np.float32)
        np.testing.assert_array_equal(infer(address, "finder", x, "FP32"), np.nonzero(x))
    with triton.InferenceServerClient(address) as client:
        assert client.get_model_metadata("finder").outputs[0].shape == [-1, -1]
    assert "shapes depend on data" in telegpu(address, "model", "list")
