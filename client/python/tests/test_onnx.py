"""ONNX models, made with the onnx package."""

import numpy as np
import pytest
import telegpu
from numpy.testing import assert_allclose

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx.parser")


@pytest.fixture
def encoder(random):
    """The model, and its tokens by NumPy."""
    table, weight = random(10, 8), random(8, 8)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, length, 8] tokens) {
            rows = Gather(table, input_ids)
            product = MatMul(rows, weight)
            tokens = Tanh(product)
        }""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (table, weight), ("table", "weight")))
    return model, lambda ids: np.tanh(table[ids].astype(float) @ weight)


IDS, MASK = np.array([[1, 2, 3], [9, 4, 0]]), np.array([[1, 1, 1], [1, 1, 0]])


def test_from_a_file_a_proto_and_bytes(gpu, encoder, tmp_path):
    model, tokens = encoder
    onnx.save(model, tmp_path / "model.onnx")
    for source in (tmp_path / "model.onnx", model, model.SerializeToString()):
        graph = gpu.load(source)
        assert list(graph.inputs) == ["input_ids", "attention_mask"]
        assert_allclose(graph(IDS.astype(np.int32), attention_mask=MASK.tolist())["tokens"], tokens(IDS), atol=1e-5)
    with pytest.raises(IndexError):
        graph(IDS + 5, MASK)


def test_precision_and_pooling(gpu, encoder):
    model, tokens = encoder
    mean = (tokens(IDS) * MASK[..., None]).sum(1)
    graph = gpu.load(model, precision="f16", pooling="mean", normalize=True)
    assert_allclose(graph(IDS, MASK)["embedding"], mean / np.linalg.norm(mean, axis=1, keepdims=True), atol=5e-3)
    assert "f16" in {node.dtype for node in graph.inspect().written}
    with pytest.raises(telegpu.RequestError, match="mean or first"):
        gpu.load(model, pooling="max")
    with pytest.raises(telegpu.RequestError, match="go with pooling"):
        gpu.load(model, normalize=True)


def test_an_unknown_operator_is_named(gpu, encoder):
    encoder[0].graph.node[2].op_type = "Det"
    with pytest.raises(telegpu.UnsupportedError, match="Det"):
        gpu.load(encoder[0])
