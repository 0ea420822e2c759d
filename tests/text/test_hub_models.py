"""Models from the hub, as they are downloaded, against sentence-transformers."""

import json
import random
import unicodedata

import numpy as np
import pytest
import torch
from conftest import TEXTS, VERY_LONG, Refused, assert_close, link_from_hub, serving
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, pipeline

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDERS = {
    "minilm": MINILM,
    "e5": "intfloat/e5-small-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# Its folder has a vocab.txt, and no tokenizer.json.
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CHANGED_SETTINGS = {
    "cased": {"tokenizer_config.json": {"do_lower_case": False, "tokenize_chinese_chars": False}},
    "lowered": {
        "tokenizer_config.json": {"do_lower_case": False},
        "sentence_bert_config.json": {"do_lower_case": True},
    },
    "splitting": {"tokenizer_config.json": {"split_special_tokens": True}},
}
QUERY = "How can a graphics card be shared?"


@pytest.fixture(scope="module")
def server(models):
    for name, repository in {**EMBEDDERS, "marco": RERANKER, "half": MINILM}.items():
        link_from_hub(repository, models / name)
    (models / "half/model.toml").write_text('precision = "f16"\n[text]\ntruncate = true')
    for name, changes in CHANGED_SETTINGS.items():
        folder = link_from_hub(MINILM, models / name)
        for file, keys in changes.items():
            path = folder / file
            settings = json.loads(path.read_text()) | keys
            path.unlink()
            path.write_text(json.dumps(settings))
    link_from_hub(
        CLASSIFIER, models / "sentiment", ["config.json", "tokenizer_config.json", "vocab.txt", "model.safetensors"]
    )
    link_from_hub("Xenova/all-MiniLM-L6-v2", models / "xenova", ["*.json", "onnx/model.onnx"])
    with serving(models) as server:
        yield server


@pytest.mark.parametrize("name", [*EMBEDDERS, "lowered", "splitting"])
def test_embeddings(server, models, name):
    texts = [*TEXTS, VERY_LONG]
    reference = SentenceTransformer(str(models / name), device="cpu")
    assert_close(server.embed(name, texts, truncate=True), reference.encode(texts, normalize_embeddings=True), 1e-4)
    pooled = SentenceTransformer(modules=list(reference)[:2], device="cpu").encode(TEXTS)
    assert_close(server.embed(name, TEXTS, normalize=False), pooled, 1e-4)
    assert server.models()[name]["max_text_length"] == reference.max_seq_length


def test_an_onnx_folder(server, models):
    reference = SentenceTransformer(str(models / "minilm"), device="cpu")
    # This folder lacks the file that lowers the length to 256.
    reference.max_seq_length = 512
    texts = [*TEXTS, VERY_LONG]
    assert_close(server.embed("xenova", texts, truncate=True), reference.encode(texts), 1e-4)
    assert server.models()["xenova"]["padded_lengths"] == [16, 32, 64, 128, 256, 512]


def test_f16_is_no_worse_than_twice_pytorchs(server, models):
    texts = [*TEXTS, VERY_LONG]
    reference = SentenceTransformer(str(models / "minilm"), device="cpu")
    exact = reference.encode(texts)
    own_error = np.linalg.norm(reference.half().encode(texts) - exact, axis=1).max()
    assert_close(server.embed("half", texts), exact, 2 * own_error)
    (trial,) = server.models()["half"]["trials"]
    assert (trial["kind"], trial["verdict"]) == ("precision", "passed") and trial["difference"] > 0


def test_a_long_text_is_refused_with_both_lengths(server, models):
    length = len(AutoTokenizer.from_pretrained(models / "minilm")(VERY_LONG)["input_ids"])
    for name, options in [("minilm", {}), ("half", {"truncate": False})]:
        with pytest.raises(Refused, match=f"413.*text 1: it has {length} tokens, and the model takes at most 256"):
            server.embed(name, ["short", VERY_LONG], **options)


def test_scores(server, models):
    texts = [*TEXTS, VERY_LONG]
    pairs = [(QUERY, text) for text in texts]
    logits = CrossEncoder(str(models / "marco"), device="cpu").predict(pairs, activation_fn=torch.nn.Identity())
    for is_raw, expected in [(True, logits), (False, 1 / (1 + np.exp(-logits)))]:
        body = {"query": QUERY, "texts": texts, "truncate": True, "raw_scores": is_raw, "return_text": True}
        ranks = server.call("/rerank", body)
        assert [rank["score"] for rank in ranks] == sorted((rank["score"] for rank in ranks), reverse=True)
        assert all(rank["text"] == texts[rank["index"]] for rank in ranks)
        scores = [rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]
        np.testing.assert_allclose(scores, expected, rtol=2e-4)


def test_classes(server, models):
    classify = pipeline("text-classification", str(models / "sentiment"), top_k=None, device="cpu")
    for classes, expected in zip(
        server.call("/predict", {"model": "sentiment", "inputs": [[text] for text in TEXTS]}),
        classify(TEXTS),
        strict=True,
    ):
        assert classes == [each | {"score": pytest.approx(each["score"], rel=1e-3)} for each in expected]


def is_recent_punctuation(letter):
    """The release of tokenizers that Transformers installs has an old table, and does not split words at these."""
    return unicodedata.category(letter)[0] == "P" and unicodedata.ucd_3_2_0.category(letter) == "Cn"


@pytest.mark.parametrize("name", ["minilm", "cased", "sentiment", "multilingual"])
def test_tokens_are_those_of_transformers(server, models, name):
    seeded = random.Random(18)
    scripts = [(32, 127), (0, 0x250), (0x370, 0x700), (0x900, 0xE80), (0x2000, 0x2070), (0x3000, 0x5000)]
    scripts += [(0xAC00, 0xAD00), (0xFF00, 0xFFF0), (0x1F600, 0x1F650)]

    def word():
        script = seeded.choice(scripts)
        letters = [chr(seeded.randrange(*script)) for _ in range(seeded.randrange(1, 8))]
        return "".join(letter for letter in letters if not is_recent_punctuation(letter))

    texts = [*TEXTS, *(" ".join(word() for _ in range(12)) for _ in range(500))]
    tokenizer = AutoTokenizer.from_pretrained(models / name)
    listed = server.call("/tokenize", {"model": name, "inputs": texts})
    wrong = [
        text for text, row in zip(texts, listed, strict=True) if [each["id"] for each in row] != tokenizer.encode(text)
    ]
    assert not wrong
    assert [each["text"] for each in listed[0]] == tokenizer.convert_ids_to_tokens(tokenizer.encode(texts[0]))
    assert [each["special"] for each in listed[0]] == [each["id"] in tokenizer.all_special_ids for each in listed[0]]
