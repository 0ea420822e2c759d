"""ONNX models, made with the onnx package."""

import concurrent.futures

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
    with pytest.raises(telegpu.RequestError, match="mean, first or last"):
        gpu.load(model, pooling="max")
    with pytest.raises(telegpu.RequestError, match="go with pooling"):
        gpu.load(model, normalize=True)


def test_an_unknown_operator_is_named(gpu, encoder):
    encoder[0].graph.node[2].op_type = "Det"
    with pytest.raises(telegpu.UnsupportedError, match="Det"):
        gpu.load(encoder[0])


def test_served_models(backend, encoder, tmp_path):
    model, tokens = encoder
    for version in ("1", "2"):
        (tmp_path / "tiny" / version).mkdir(parents=True)
        onnx.save(model, tmp_path / "tiny" / version / "model.onnx")
    (tmp_path / "tiny" / "model.toml").write_text("[batching]\nmax_batch_size = 8\n")
    with telegpu.local(backend, flags=["--models", tmp_path]) as gpu:
        models = telegpu.models(gpu.address, token=gpu.server.token)
        (info,) = models.list()
        assert (info.name, info.state, info.version, info.max_batch_size) == ("tiny", "ready", 2, 8)
        assert info.inputs["input_ids"] == (np.int64, (-1, -1))
        (trial,) = info.trials
        assert (trial.kind, trial.verdict) == ("batching", "passed") and trial.difference <= trial.limit
        tiny, second = gpu.models.get("tiny"), models.get("tiny", version=2)

        def ask(shift):
            ids = (IDS + shift) % 10
            assert_allclose(tiny(ids.astype(np.int32), attention_mask=MASK)["tokens"], tokens(ids), atol=1e-5)

        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            list(pool.map(ask, range(60)))
        with pytest.raises(IndexError):
            tiny(IDS + 5, MASK)
        with pytest.raises(telegpu.RequestError, match="logits"):
            tiny.run({"input_ids": IDS, "attention_mask": MASK}, outputs=["logits"])

        assert models.load("tiny", 1).version == 1
        ask(0)
        with pytest.raises(telegpu.NotFoundError):
            second(IDS, MASK)
        models.unload("tiny")
        for call in (lambda: tiny(IDS, MASK), lambda: models.get("tiny")):
            with pytest.raises(telegpu.NotFoundError) as raised:
                call()
            assert raised.value.reason == "MODEL_NOT_FOUND"
