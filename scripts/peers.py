"""What telegpu is compared with. The benchmark `targets` starts this, and asks for one figure a line."""

# pyarrow and grpcio come without types.
# ruff: noqa: ANN401

import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from typing import Any

import numpy as np

SPAWN = multiprocessing.get_context("spawn")
GIB = 1 << 30
CONNECTIONS = 4
CLIENTS = 8


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@cache
def torch_operands(dtype: str, size: int) -> tuple[Any, ...]:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    kind = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[dtype]
    return tuple((torch.rand(size, size, device="cuda") * 2 - 1).to(kind) for _ in range(3))


def torch_gemm(dtype: str, size: str, count: str) -> float:
    """Seconds for that many products, one behind the other."""
    import torch

    a, b, c = torch_operands(dtype, int(size))
    torch.cuda.synchronize()

    def work() -> None:
        for _ in range(int(count)):
            torch.mm(a, b, out=c)
        torch.cuda.synchronize()

    return seconds_for(work)


@cache
def pinned_pair() -> tuple[Any, Any]:
    import torch

    return torch.ones(GIB, dtype=torch.uint8).pin_memory(), torch.ones(GIB, dtype=torch.uint8, device="cuda")


def pinned_copy(way: str) -> float:
    """Seconds for 1 GiB."""
    import torch

    source, target = pinned_pair()[:: 1 if way == "up" else -1]
    torch.cuda.synchronize()
    return seconds_for(lambda: (target.copy_(source, non_blocking=True), torch.cuda.synchronize()))


def numpy_gemm(size: str, count: str) -> float:
    a, b, c = np.random.default_rng(0).random((3, int(size), int(size)), dtype=np.float32)
    seconds = seconds_for(lambda: [np.matmul(a, b, out=c) for _ in range(int(count))])
    # Its threads spin for a while, and must not do so in telegpu's turn.
    time.sleep(0.3)
    return seconds


def start_server(serve: Callable[["Queue[int]"], None]) -> int:
    ports: Queue[int] = SPAWN.Queue()
    SPAWN.Process(target=serve, args=(ports,), daemon=True).start()
    return ports.get(timeout=120)


@cache
def flight_table(batch_bytes: int) -> Any:
    import pyarrow as pa

    values = pa.array(np.random.default_rng(0).random(GIB // CONNECTIONS // 8))
    return pa.Table.from_batches(pa.table({"x": values}).to_batches(max_chunksize=batch_bytes // 8))


def serve_flight(ports: "Queue[int]") -> None:
    from pyarrow import flight

    def do_put(_self: Any, _context: Any, _descriptor: Any, reader: Any, _writer: Any) -> None:
        for _ in reader:
            pass

    def do_get(_self: Any, _context: Any, ticket: Any) -> Any:
        return flight.RecordBatchStream(flight_table(int(ticket.ticket)))

    server = type("Server", (flight.FlightServerBase,), {"do_put": do_put, "do_get": do_get})("grpc://127.0.0.1:0")
    ports.put(server.port)
    server.serve()


@cache
def flight_clients() -> list[Any]:
    from pyarrow import flight

    address, own_connection = f"grpc://127.0.0.1:{start_server(serve_flight)}", [("grpc.use_local_subchannel_pool", 1)]
    return [flight.connect(address, generic_options=own_connection) for _ in range(CONNECTIONS)]


def flight_copy(way: str, batch_bytes: str) -> float:
    """Seconds for 1 GiB. The server drops what it gets, and the client keeps it."""
    from pyarrow import flight

    table, clients = flight_table(int(batch_bytes)), flight_clients()

    def put(client: Any) -> None:
        writer, _ = client.do_put(flight.FlightDescriptor.for_path("x"), table.schema)
        writer.write_table(table)
        writer.close()

    def get(client: Any) -> Any:
        return client.do_get(flight.Ticket(batch_bytes)).read_all()

    with ThreadPoolExecutor(CONNECTIONS) as threads:
        kept: list[Any] = []
        return seconds_for(lambda: kept.extend(threads.map(put if way == "up" else get, clients)))


def serve_grpc(ports: "Queue[int]") -> None:
    import grpc
    import torch

    (a, b, c), graph = torch_operands("f32", 512), torch.cuda.CUDAGraph()
    torch.mm(a, b, out=c)
    with torch.cuda.graph(graph):
        torch.mm(a, b, out=c)
    stream = torch.cuda.current_stream()

    def launch(request: bytes, _context: Any) -> bytes:
        graph.replay()
        stream.synchronize()
        return request

    def launches(requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        return (launch(request, context) for request in requests)

    methods = {
        "calls": grpc.unary_unary_rpc_method_handler(launch),
        "stream": grpc.stream_stream_rpc_method_handler(launches),
    }
    server = grpc.server(ThreadPoolExecutor(CLIENTS), [grpc.method_handlers_generic_handler("peer", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    ports.put(port)
    server.wait_for_termination()


def call_grpc(port: int, style: str, seconds: float, start: Barrier, counts: "Queue[int]") -> None:
    from queue import SimpleQueue

    import grpc

    channel = grpc.insecure_channel(f"127.0.0.1:{port}")
    call = channel.unary_unary("/peer/calls")
    if style == "stream":
        requests: SimpleQueue[bytes] = SimpleQueue()
        replies = channel.stream_stream("/peer/stream")(iter(requests.get, None))

        def call(request: bytes) -> Any:
            requests.put(request)
            return next(replies)

    call(b"x")
    start.wait()
    count, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        call(b"x")
        count += 1
    counts.put(count)


@cache
def grpc_port() -> int:
    return start_server(serve_grpc)


def grpc_rate(style: str, seconds: str) -> float:
    """Launches a second of a captured 512³ product, from client processes that each await theirs."""
    counts: Queue[int] = SPAWN.Queue()
    arguments = (grpc_port(), style, float(seconds), SPAWN.Barrier(CLIENTS), counts)
    clients = [SPAWN.Process(target=call_grpc, args=arguments, daemon=True) for _ in range(CLIENTS)]
    for client in clients:
        client.start()
    total = sum(counts.get(timeout=120) for _ in clients)
    for client in clients:
        client.terminate()
    return total / float(seconds)


def answer_questions(peers: list[Callable[..., float]]) -> None:
    by_name = {peer.__name__: peer for peer in peers}
    for line in sys.stdin:
        name, *arguments = line.split()
        print(json.dumps(by_name[name](*arguments)), flush=True)


if __name__ == "__main__":
    answer_questions([torch_gemm, pinned_copy, numpy_gemm, flight_copy, grpc_rate])
