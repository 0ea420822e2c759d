"""MiniLM-L6 in PyTorch: in process, behind grpcio, and behind Triton. The benchmark `targets` asks for one figure a line.

The weights come from the hub. The GPU kit has no room for them, so with $MINILM_CONFIG they are seeded instead.
Triton needs `nvidia-pytriton`'s files.
"""

# PyTorch is not there when the types are checked.
# ruff: noqa: ANN401

import atexit
import contextlib
import importlib.util
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.queues import Queue
from pathlib import Path
from typing import Any

import torch
from minilm import MODEL
from peers import answer_questions, seconds_for, start_server

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
CLIENTS = 32


@cache
def encoder(dtype: Any, device: str = "cuda") -> Any:
    from transformers import AutoConfig, AutoModel

    if config := os.environ.get("MINILM_CONFIG"):
        print(f"{MODEL} has seeded weights in this run", file=sys.stderr)
        torch.manual_seed(0)
        model = AutoModel.from_config(AutoConfig.from_pretrained(config), add_pooling_layer=False)
    else:
        model = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
    return model.to(device, dtype).eval().requires_grad_(False)


def hidden(model: Any, inputs: Any) -> Any:
    return model(**dict(zip(INPUTS, inputs, strict=True))).last_hidden_state


def embedding(model: Any, inputs: Any) -> Any:
    return torch.nn.functional.normalize((hidden(model, inputs).float() * inputs[1][..., None]).sum(1))


def tokens(batch: int, length: int, device: str = "cuda") -> Any:
    ids = torch.randint(1000, 30000, (batch, length), device=device)
    return torch.stack([ids, torch.ones_like(ids), torch.zeros_like(ids)])


def export(path: str) -> float:
    """Writes the f32 model as ONNX, and gives the file's size."""

    class Hidden(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = encoder(torch.float32, "cpu")

        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
            return hidden(self.model, [input_ids, attention_mask, token_type_ids])

    inputs = tuple(values.clone() for values in tokens(2, 16, "cpu"))
    shapes = {name: {0: "batch", 1: "sequence"} for name in INPUTS}
    with contextlib.redirect_stdout(sys.stderr):
        options = {"output_names": ["last_hidden_state"], "external_data": False, "verbose": False}
        torch.onnx.export(Hidden().eval(), inputs, path, dynamic_shapes=shapes, **options)
    return os.path.getsize(path)


def largest_error(dtype: str, inputs: str, result: str) -> float:
    """Of hidden states, in JSON, against PyTorch's in that type. Padding does not count."""
    given = torch.tensor(json.loads(inputs), device="cuda")
    expected = hidden(encoder(getattr(torch, dtype)), given)
    errors = torch.tensor(json.loads(result), device="cuda").view_as(expected) - expected
    return float(errors[given[1] == 1].abs().max())


def eager(batch: str, length: str) -> float:
    """Median seconds for a call and its wait in f16, with the inputs already on the device."""
    model, inputs = encoder(torch.float16), tokens(int(batch), int(length))
    with torch.inference_mode():
        times = [seconds_for(lambda: (hidden(model, inputs), torch.cuda.synchronize())) for _ in range(300)]
    return statistics.median(times[100:])


def capture(work: Callable[[], Any]) -> tuple[Any, Any]:
    graph = torch.cuda.CUDAGraph()
    for _ in range(3):
        work()
    with torch.cuda.graph(graph):
        return graph, work()


def replay_seconds(work: Callable[[], Any], samples: int, repeats: int = 1) -> float:
    """Returns the median seconds for one replay of the work as a CUDA graph. Each sample times `repeats` in a row."""
    graph, _ = capture(work)
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(samples + 1)]
    for start, end in pairs:
        start.record()
        for _ in range(repeats):
            graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in pairs[1:])) / 1e3 / repeats


def graphed(style: str, batch: str, length: str) -> float:
    """Median seconds between two events around a CUDA graph in f16, `plain` or `compiled`."""
    model, inputs = encoder(torch.float16), tokens(int(batch), int(length))
    forward = torch.compile(hidden, dynamic=False) if style == "compiled" else hidden
    return replay_seconds(lambda: forward(model, inputs), samples=300)


@cache
def embedder(batch: int, length: int) -> Callable[[Any], Any]:
    """From up to that many rows on the host to their embeddings there, through a CUDA graph."""
    inputs = tokens(batch, length)
    graph, result = capture(lambda: embedding(encoder(torch.float16), inputs))

    def embed(rows: Any) -> Any:
        inputs[:, : rows.shape[1]] = rows
        graph.replay()
        return result[: rows.shape[1]].cpu()

    return embed


def raw_contents(number: int) -> Any:
    """A message of the inference protocol, with only its field of raw tensors."""
    from google.protobuf import descriptor_pb2, message_factory

    file, field = descriptor_pb2.FileDescriptorProto(name="raw.proto"), descriptor_pb2.FieldDescriptorProto
    message = file.message_type.add(name="Raw")
    message.field.add(name="tensors", number=number, type=field.TYPE_BYTES, label=field.LABEL_REPEATED)
    return message_factory.GetMessages([file])["Raw"]


def serve_grpc(ports: "Queue[int]") -> None:
    import grpc

    request_type, response_type, turn = raw_contents(7), raw_contents(6), threading.Lock()

    def infer(request: Any, _context: Any) -> Any:
        rows = torch.frombuffer(bytearray().join(request.tensors), dtype=torch.int64).view(3, 1, -1)
        with turn:
            result = embedder(1, rows.shape[2])(rows)
        return response_type(tensors=[result.numpy().tobytes()])

    method = grpc.unary_unary_rpc_method_handler(infer, request_type.FromString, response_type.SerializeToString)
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", {"ModelInfer": method})
    server = grpc.server(ThreadPoolExecutor(2), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    ports.put(port)
    server.wait_for_termination()


def grpc_server() -> float:
    """Its port."""
    return start_server(serve_grpc)


def triton_server(folder: str) -> float:
    """Its port, or 0 if it is not installed. It serves once it has loaded the model."""
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        return 0
    home, model = Path(package.origin).parent / "tritonserver", Path(folder, "triton", "minilm")
    (model / "1").mkdir(parents=True)
    # The back end overwrites PYTHONPATH.
    (model / "1/model.py").write_text(f"import sys\nsys.path += {sys.path}\nfrom triton_model import *\n")
    backends = shutil.copytree(home / "backends", Path(folder, "backends"))
    shutil.copytree(
        home / "python_backend_stubs/{}.{}".format(*sys.version_info), backends / "python", dirs_exist_ok=True
    )
    inputs = "".join(f'input {{ name: "{name}" data_type: TYPE_INT64 dims: -1 }}\n' for name in INPUTS)
    (model / "config.pbtxt").write_text(
        f'backend: "python"\nmax_batch_size: {CLIENTS}\ndynamic_batching {{}}\ninstance_group {{ kind: KIND_CPU }}\n'
        f'{inputs}output {{ name: "embedding" data_type: TYPE_FP32 dims: 384 }}\n'
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = int(free.getsockname()[1])
    libraries = [home.parent.parent / "nvidia_pytriton.libs", Path(sys.base_prefix, "lib")]
    environment = os.environ | {
        "PYTHONHOME": sys.base_prefix,
        "LD_LIBRARY_PATH": os.pathsep.join([*map(str, libraries), os.environ.get("LD_LIBRARY_PATH", "")]),
    }
    flags = [f"--model-repository={model.parent}", f"--backend-directory={backends}", f"--grpc-port={port}"]
    flags += ["--grpc-address=127.0.0.1", "--allow-http=0", "--allow-metrics=0", "--log-info=0"]
    flags += ["--disable-auto-complete-config"]
    server = subprocess.Popen([home / "bin/tritonserver", *flags], env=environment, stdout=sys.stderr)
    atexit.register(server.terminate)
    return port


if __name__ == "__main__":
    answer_questions([export, largest_error, eager, graphed, grpc_server, triton_server])
