"""Unmodified clients of OpenAI and Triton over HTTP, and the OpenAPI document. ONNX Runtime gives the right values."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import onnxruntime
import openai
import pytest
import tritonclient.http as triton
from conftest import Refused, assert_close, link_from_hub, serving
from huggingface_hub import InferenceClient, hf_hub_download
from langchain_openai import OpenAIEmbeddings
from openapi_spec_validator import validate
from tritonclient.utils import InferenceServerException

TEXTS = ["the", "of the of"]
# The second row is those words in the vocabulary of BERT, and the first is padded.
IDS = np.array([[101, 1996, 102, 0, 0], [101, 1997, 1996, 1997, 102]])
MASK = (IDS != 0).astype(np.int64)


@pytest.fixture(scope="module")
def server(models):
    link_from_hub("sentence-transformers/all-MiniLM-L6-v2", models / "minilm")
    link_from_hub("cross-encoder/ms-marco-MiniLM-L6-v2", models / "marco")
    with serving(models) as server:
        yield server


@pytest.fixture(scope="module")
def expected():
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    tokens = session.run(None, {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": 0 * IDS})[0]
    return unit((tokens * MASK[..., None]).sum(axis=1))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.fixture
def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 64}])
def test_openai_embeddings(sdk, expected, options):
    reply = sdk.embeddings.create(model="minilm", input=TEXTS, **options)
    assert [each.index for each in reply.data] == [0, 1]
    wanted = unit(expected[:, : options.get("dimensions")])
    assert_close(np.array([each.embedding for each in reply.data]), wanted, 1e-4)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("minilm", 8, 8)


def test_openai_models_and_errors(sdk):
    assert [model.id for model in sdk.models.list()] == ["marco", "minilm"]
    assert sdk.models.retrieve("minilm").id == "minilm"
    with pytest.raises(openai.NotFoundError, match=r"the server has .*minilm") as caught:
        sdk.embeddings.create(model="text-embedding-3-small", input="x")
    assert caught.value.code == "model_not_found" and caught.value.request_id
    with pytest.raises(openai.BadRequestError, match="302 tokens, and the model takes at most 256"):
        sdk.embeddings.create(model="minilm", input="the " * 300)
    assert (
        sdk.embeddings.create(model="minilm", input="the " * 300, extra_body={"truncate": True}).usage.total_tokens
        == 256
    )


class AnotherTokenizer:
    """Stands in for tiktoken's vocabulary, which it would download."""

    def encode_ordinary(self, text):
        return list(text.encode())


def test_langchain(server, expected, monkeypatch):
    settings = {"model": "minilm", "base_url": f"{server.url}/v1", "api_key": "unused", "max_retries": 0}
    embeddings = OpenAIEmbeddings(check_embedding_ctx_length=False, **settings)
    assert_close(np.array(embeddings.embed_documents(TEXTS)), expected, 1e-4)
    assert_close(np.array([embeddings.embed_query(TEXTS[1])]), expected[1:], 1e-4)
    monkeypatch.setattr("tiktoken.encoding_for_model", lambda _: AnotherTokenizer())
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**settings).embed_documents(TEXTS)


def test_the_hubs_client(server, expected):
    assert_close(InferenceClient(server.url, token="unused").feature_extraction(TEXTS[1]), expected[1:], 1e-4)


def tensors(is_binary):
    inputs = {"input_ids": IDS, "attention_mask": MASK}
    return [triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x, is_binary) for name, x in inputs.items()]


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_triton_inference(server, expected, is_binary, compression):
    client = triton.InferenceServerClient(server.address)
    options = {"request_compression_algorithm": compression, "request_id": "7", "priority": 1, "model_version": "1"}
    output = triton.InferRequestedOutput("embedding", is_binary)
    reply = client.infer("minilm", tensors(is_binary), outputs=[output], **options)
    assert_close(reply.as_numpy("embedding"), expected, 1e-4)
    assert reply.get_response()["id"] == "7"
    assert_close(client.async_infer("minilm", tensors(is_binary)).get_result().as_numpy("embedding"), expected, 1e-4)
    highest = client.infer(
        "minilm", tensors(is_binary), outputs=[triton.InferRequestedOutput("embedding", is_binary, 2)]
    )
    indices = [[int(np.bytes_(each).split(b":")[1]) for each in row] for row in highest.as_numpy("embedding")]
    assert indices == np.argsort(-expected)[:, :2].tolist()


def test_triton_descriptions_and_errors(server):
    client = triton.InferenceServerClient(server.address)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("minilm", "1")
    assert not client.is_model_ready("minilm", "2") and not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("minilm")["outputs"] == [
        {"name": "embedding", "datatype": "FP32", "shape": [-1, 384]}
    ]
    assert client.get_model_config("marco")["input"][0] == {
        "name": "input_ids",
        "data_type": "TYPE_INT64",
        "dims": [-1],
    }
    assert client.get_model_repository_index()[0] == {"name": "marco", "version": "1", "state": "READY"}

    def rows():
        return client.get_inference_statistics("marco")["model_stats"][0]["inference_count"]

    before = rows()
    client.infer("marco", tensors(True))
    assert rows() == before + 2
    with pytest.raises(InferenceServerException, match="needs the input input_ids"):
        client.infer("marco", tensors(True)[1:])
    with pytest.raises(InferenceServerException, match="owner"):
        client.unload_model("marco")


@pytest.mark.parametrize("tensor_format", ["binary", "json"])
def test_perf_analyzer_completes_a_sweep(server, tmp_path, tensor_format):
    program = shutil.which("perf_analyzer", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert program, "install perf_analyzer with scripts/get_perf_analyzer.sh"
    inputs = {"input_ids": IDS[1], "attention_mask": MASK[1], "token_type_ids": 0 * IDS[1]}
    data = {name: {"content": x.tolist(), "shape": x.shape} for name, x in inputs.items()}
    (tmp_path / "data.json").write_text(json.dumps({"data": [data]}))
    # Windows are counted, and any of them is stable enough, so that the machine's load does not matter.
    flags = "--concurrency-range 1:3:2 --measurement-mode count_windows --measurement-request-count 5 -s 999"
    flags += f" --input-data data.json --input-tensor-format {tensor_format} --output-tensor-format {tensor_format}"
    command = [program, "-i", "http", "-u", server.address, "-m", "minilm", "-f", "out.csv", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert sorted(row["Concurrency"] for row in rows) == ["1", "3"], done.stdout
    assert all(float(row["Inferences/Second"]) > 0 and "Server Compute Infer" in row for row in rows)


def test_the_openapi_document_describes_what_is_sent(server):
    document = server.call("/openapi.json")
    validate(document)
    examples = {
        "EmbeddingsRequest": {"input": TEXTS},
        "EmbedRequest": {"inputs": TEXTS},
        "RerankRequest": {"query": "a", "texts": TEXTS},
        "PredictRequest": {"inputs": [TEXTS]},
        "TokenizeRequest": {"inputs": TEXTS, "model": "minilm"},
        "InferRequest": {"inputs": [{"name": "input_ids", "datatype": "INT64", "shape": [2, 5], "data": IDS.tolist()}]},
        "IndexRequest": {"ready": True},
    }

    def check(value, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})

    refused = []
    for path, methods in document["paths"].items():
        ((method, operation),) = methods.items()
        body = {} if method == "post" else None
        if request := operation.get("requestBody"):
            body = examples[request["content"]["application/json"]["schema"]["$ref"].split("/")[-1]]
            check(body, request)
        try:
            reply = server.call(path.format(model="minilm", version=1), body)
            if "content" in operation["responses"]["200"]:
                check(reply, operation["responses"]["200"])
        except Refused as error:
            refused.append(path.split("/")[-1])
            check(
                error.body,
                document["components"]["responses"][operation["responses"]["default"]["$ref"].split("/")[-1]],
            )
    # Two models take text, and the caller is not the owner.
    assert refused == ["info", "load", "unload"]
