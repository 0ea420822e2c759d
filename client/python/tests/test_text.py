"""Served models take text. The model here looks each word up in a table, so its results are easy to work out."""

import json

import numpy as np
import pytest
import telegpu

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx.parser")

TABLE = np.float32([[1, 0, 0], [0, 3, 4], [2, 2, 1]])
EMBEDDER = """<ir_version: 8, opset_import: ["": 17]>
m (int64[b, t] input_ids) => (float[b, t, 3] y) <float[3, 3] table = {1, 0, 0, 0, 3, 4, 2, 2, 1}> {
    y = Gather(table, input_ids)
}"""
RERANKER = """<ir_version: 8, opset_import: ["": 17]>
m (int64[b, t] input_ids) => (float[b, 1] logits) <int64[1] tokens = {1}> {
    ids = Cast<to = 1>(input_ids) logits = ReduceSum(ids, tokens)
}"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    words = {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "c": 2}, "unk_token": "a"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    for name, model in [("embedder", EMBEDDER), ("reranker", RERANKER)]:
        (folder / name).mkdir()
        onnx.save(onnx.parser.parse_model(model), folder / name / "model.onnx")
        (folder / name / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "embedder/model.toml").write_text('[pooling]\nmethod = "mean"\n[text]\nmax_length = 2')
    (folder / "embedder/config_sentence_transformers.json").write_text('{"prompts": {"query": "c "}}')
    (folder / "reranker/config.json").write_text('{"architectures": ["SumForSequenceClassification"]}')
    with telegpu.local("cpu", flags=["--models", str(folder)]) as private:
        yield private.models


def test_embed(models):
    model = models.get("embedder")
    assert (model.info.text_task, model.info.max_text_length) == ("embedding", 2)
    np.testing.assert_array_equal(model.embed(iter(["b", "a c"])), [TABLE[1], TABLE[[0, 2]].mean(0)])
    np.testing.assert_allclose(model.embed("b", normalize=True), [0, 0.6, 0.8])
    np.testing.assert_array_equal(model.embed("b", prompt="query", dimensions=2), [1, 2.5])
    np.testing.assert_array_equal(model.embed("b b c", truncate=True), TABLE[1])
    assert len(model.embed([])) == 0
    with pytest.raises(telegpu.Error, match="it has 3 tokens, and the model takes at most 2"):
        model.embed("b b c")


def test_rerank(models):
    model = models.get("reranker")
    assert model.rerank("b", ["a", "c c", "b"], raw_scores=True) == [(1, 5), (2, 2), (0, 1)]
    assert model.rerank("a", ["a"]) == [telegpu.Rank(position=0, score=0.5)]
    with pytest.raises(telegpu.Error, match="is for reranking"):
        model.embed("a")
