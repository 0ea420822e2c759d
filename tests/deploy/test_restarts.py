"""Calls to a model, while the servers behind one name are restarted in turn, or stand still."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc
import numpy as np
import pytest
from pool import Pool, wait_for_calls
from programs import DEADLINE, eventually, free_address
from tritonclient.grpc import service_pb2, service_pb2_grpc

CALLERS = 4


def call_model(stub, token, value):
    request = service_pb2.ModelInferRequest(model_name="twice")
    request.inputs.add(name="x", datatype="FP32", shape=[1, 4])
    request.raw_input_contents.append(np.full(4, value, np.float32).tobytes())
    reply = stub.ModelInfer(request, metadata=[("authorization", f"Bearer {token}")], timeout=DEADLINE)
    assert reply.raw_output_contents == [np.full(4, 2 * value, np.float32).tobytes()]


def stub_for(lab, target, *options):
    credentials = grpc.ssl_channel_credentials((lab.folder / "ca.pem").read_bytes())
    return service_pb2_grpc.GRPCInferenceServiceStub(grpc.secure_channel(target, credentials, options))


@contextmanager
def calling(lab, stub):
    """Yields a list that fills with the start and the end of each call that fails, and its error."""
    failures, running = [], [True]

    def call_again_and_again(value):
        while running:
            start = time.monotonic()
            try:
                call_model(stub, lab.token, value)
            except grpc.RpcError as error:
                failures.append((start, time.monotonic(), error.details()))
            time.sleep(0.002)

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(call_again_and_again, value) for value in range(CALLERS)]
        try:
            yield failures
        finally:
            running.clear()
    for caller in callers:
        caller.result()


def restart_in_turn(lab, servers, start):
    wait_for_calls("ModelInfer", servers)
    for server in servers:
        server.process.terminate()
        # Its drain may take ten minutes, so this shows that the callers have left by themselves.
        assert server.process.wait(DEADLINE) == 0
        wait_for_calls("ModelInfer", [start(server.name, server.address, server.http)], 50)


def test_a_rolling_restart_behind_the_proxy_fails_no_call(lab):
    pool = Pool(lab, 2)
    bench = lab.bench(pool.address, "model", "twice", "--clients=2", "--rate=100")
    with calling(lab, stub_for(lab, pool.address)) as failures:
        restart_in_turn(lab, pool.servers, lab.server)
    assert not failures
    bench.assert_undisturbed()


def test_a_rolling_restart_behind_a_plain_round_robin_fails_no_call(lab):
    start = partial(lab.server, TELEGPU_DRAIN_NOTICE="0s")
    servers = [start(f"telegpu-{number}", free_address(), free_address()) for number in range(2)]
    target = f"ipv4:{servers[0].address},{servers[1].address}"
    options = [("grpc.lb_policy_name", "round_robin"), ("grpc.default_authority", "gpu.example")]
    with calling(lab, stub_for(lab, target, *options)) as failures:
        restart_in_turn(lab, servers, start)
    assert not failures


def test_a_list_of_addresses_as_the_authority_is_logged_with_its_remedy(programs, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as file:
        server = programs.start(
            "telegpud", "--backend=cpu", "--listen=127.0.0.1:0", stdout=subprocess.PIPE, stderr=file
        )
    address = server.stdout.readline().split()[-1]
    stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(f"ipv4:{address},{address}"))
    with pytest.raises(grpc.RpcError):
        stub.ServerLive(service_pb2.ServerLiveRequest())
    eventually("the log has the remedy", lambda: "grpc.default_authority" in log.read_text())


def test_behind_the_proxy_a_frozen_worker_costs_only_its_first_seconds(lab):
    pool = Pool(lab, 2)
    frozen, other = pool.servers
    devices = json.loads(lab.grpcurl(frozen.address, "telegpu.v1.DiagnosticsService/ListDevices", {}).stdout)
    worker = devices["devices"][0]["workerPid"]
    with calling(lab, stub_for(lab, pool.address)) as failures:
        wait_for_calls("ModelInfer", pool.servers)
        os.kill(worker, signal.SIGSTOP)
        since = time.monotonic()
        try:
            time.sleep(10)
            wait_for_calls("ModelInfer", [other], 500)
        finally:
            os.kill(worker, signal.SIGCONT)
        wait_for_calls("ModelInfer", [frozen])
    last = max(end for _, end, _ in failures) - since
    print(f"{len(failures)} calls failed, the last after {last:.1f} s")
    assert last < 10 and all("does not respond" in error for *_, error in failures)


def test_a_proxy_with_no_server_left_says_so(lab):
    pool = Pool(lab, 1)
    pool.servers[0].process.kill()
    pool.wait_until(pool.servers[0], "DOWN")
    assert "no server is available" in lab.telegpu(pool.address, "model", "list").stderr
    with pytest.raises(grpc.RpcError, match="no server is available"):
        call_model(stub_for(lab, pool.address), lab.token, 1)
