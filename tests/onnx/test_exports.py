"""What PyTorch exports today, against PyTorch. It needs scripts/requirements-exports.txt."""

import collections
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import sample
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
XLM = "FacebookAI/xlm-roberta-base"
TEXTS = [
    "Hello.",
    "The server owns the devices, and a thin client sends tensors to it, however far away it may be.",
    "Eine ferne Grafikkarte, die sich nah anfühlt.",
]
EXPORTERS = ["dynamo", "torchscript"]
EXPORTS = [(name, exporter, None) for name in [RERANKER, MPNET, XLM] for exporter in EXPORTERS]
# From this opset on, PyTorch writes the Attention operator itself.
EXPORTS.append((RERANKER, "dynamo", 23))
# Of the error's length, as a share of the result's.
TOLERANCES = {"f32": 2e-5, "f16": 5e-3, "bf16": 4e-2}
SPELLED_OUT = ["Softmax", "Erf", "ReduceMean"]

pytestmark = pytest.mark.filterwarnings("ignore")


def export(module, inputs, path, exporter, axes=("batch", "tokens"), **options):
    dynamic = {name: dict(enumerate(axes)) for name in inputs}
    options |= {"dynamic_shapes": dynamic} if exporter == "dynamo" else {"dynamic_axes": dynamic, "dynamo": False}
    torch.onnx.export(module.eval(), (), path, kwargs=inputs, input_names=list(inputs), output_names=["y"], **options)
    return path


def arrays(inputs):
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def assert_agrees(result, expected, precision):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert np.linalg.norm(result - expected) <= TOLERANCES[precision] * np.linalg.norm(expected)
    if precision == "f32":
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


def assert_as_pytorch(desk, module, path, inputs, precision="f32", *flags):
    with torch.no_grad():
        expected = module(**inputs).numpy()
    assert_agrees(desk.run(path, arrays(inputs), f"--precision={precision}", *flags)["y"], expected, precision)


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **types)[0]


class Exported:
    def __init__(self, name, exporter, folder, **options):
        model = (AutoModelForSequenceClassification if name == RERANKER else AutoModel).from_pretrained(name)
        self.name, self.layers = name, model.config.num_hidden_layers
        self.module, self.tokenizer = FirstOutput(model), AutoTokenizer.from_pretrained(name)
        example = self.inputs(["One text to trace with.", "Two."])
        self.path = export(self.module, example, folder / "model.onnx", exporter, **options)

    def inputs(self, texts):
        queries = [["Who owns the devices?"] * len(texts)] if self.name == RERANKER else []
        encoded = self.tokenizer(*queries, texts, padding=True, return_tensors="pt")
        return {name: encoded[name] for name in ["input_ids", "attention_mask", "token_type_ids"] if name in encoded}


@pytest.fixture(
    scope="module",
    params=sample(EXPORTS, 3),
    ids=lambda choice: "-".join(str(part).split("/")[-1] for part in choice if part),
)
def exported(request, tmp_path_factory):
    (name, exporter, opset), folder = request.param, tmp_path_factory.mktemp("export")
    yield Exported(name, exporter, folder, opset_version=opset)
    for file in folder.iterdir():
        file.unlink()


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_padded_batch_gives_pytorchs_outputs(desk, exported, precision):
    assert_as_pytorch(desk, exported.module, exported.path, exported.inputs(TEXTS), precision)


def test_one_text_gives_them_as_written_too(desk, exported):
    assert_as_pytorch(desk, exported.module, exported.path, exported.inputs(TEXTS[:1]), "f32", "--no-fuse")


def test_in_f16_each_layer_is_a_few_fused_nodes(desk, exported):
    flags = ["--precision=f16", "--dim=batch=3", "--dim=tokens=7", "--format=json"]
    nodes = json.loads(desk.telegpu("inspect", exported.path, *flags))["written"]
    operations, layers = collections.Counter(node["op"] for node in nodes), exported.layers
    wanted = {"Attention": layers, "Gelu": layers, "LayerNormalization": 2 * layers + 1} | dict.fromkeys(SPELLED_OUT, 0)
    assert {name: operations[name] for name in wanted} == wanted
    first, *_, last = [at for at, node in enumerate(nodes) if node["op"] == "Attention"]
    between = {(node["op"], node["dtype"]) for node in nodes[first:last] if node["op"] != "Constant"}
    assert between == {(op, "f16") for op in ["Attention", "MatMul", "Add", "LayerNormalization", "Gelu"]}


@pytest.mark.parametrize("name", sample(["sentence-transformers/all-MiniLM-L6-v2", MPNET], 1))
def test_pooled_embeddings_are_those_of_sentence_transformers(desk, name):
    exported, expected = Exported(name, "dynamo", desk.folder), SentenceTransformer(name, device="cpu").encode(TEXTS)
    for precision in TOLERANCES:
        flags = ["--pooling=mean", "--normalize", f"--precision={precision}"]
        result = desk.run(exported.path, arrays(exported.inputs(TEXTS)), *flags)["embedding"]
        assert_agrees(result, expected, precision)


def test_the_manuals_export(desk, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/guides/models.md").read_text()
    (code,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    torch.manual_seed(0)
    module = torch.nn.Embedding(8, 4)
    monkeypatch.chdir(desk.folder)
    exec(code, {"torch": torch, "model": module, "example": {"input": torch.randint(8, (2, 3))}})  # noqa: S102
    ids = torch.randint(8, (5, 7))
    (result,) = desk.run("model.onnx", {"input": ids.numpy()}).values()
    np.testing.assert_array_equal(result, module(ids).detach().numpy())


class Encoder(torch.nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        layer = torch.nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True, norm_first=norm_first)
        self.layers = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x, padding):
        return self.layers(x, src_key_padding_mask=padding)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_pytorchs_own_encoder(desk, exporter, norm_first):
    def inputs(*lengths):
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        return {"x": torch.randn(*padding.shape, 32), "padding": padding}

    torch.manual_seed(0)
    module = Encoder(norm_first)
    path = export(module, inputs(5, 2), desk.folder / "model.onnx", exporter)
    # The older exporter writes the example's length into this module's graph.
    tokens = 9 if exporter == "dynamo" else 5
    operations = collections.Counter(desk.operations(path, f"--dim=tokens={tokens}"))
    wanted = {"Attention": 2, "Gelu": 2, "LayerNormalization": 4} | dict.fromkeys(SPELLED_OUT, 0)
    assert {name: operations[name] for name in wanted} == wanted
    for precision in TOLERANCES:
        assert_as_pytorch(desk, module, path, inputs(3, tokens, 1), precision)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_an_mlp(desk, exporter):
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Flatten(), nn.Linear(24, 64), nn.ReLU(), nn.Dropout(), nn.LayerNorm(64), nn.Linear(64, 32), nn.SiLU()]
    module = nn.Sequential(*layers, nn.Linear(32, 32), nn.GELU("tanh"), nn.Linear(32, 10), nn.LogSoftmax(-1))
    path = export(module, {"input": torch.randn(2, 4, 6)}, desk.folder / "model.onnx", exporter, axes=["batch"])
    for precision in TOLERANCES:
        assert_as_pytorch(desk, module, path, {"input": torch.randn(7, 4, 6)}, precision)
