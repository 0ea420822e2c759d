"""The example scoring service under load, while its server is killed, frozen and restarted."""

import http.client
import itertools
import json
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from programs import DEADLINE, eventually, free_address

BACKEND = os.environ.get("TELEGPU_TEST_BACKEND", "cpu")
FEATURES, HIDDEN = 256, 8192
CALLERS = 8
# The service's deadline is half a second. The rest is for a machine that has other work.
LONGEST_CALL = 2.5
# A freeze lasts longer than that, and the longest makes the client give up waiting for its connection.
FREEZES = [3, 3, 3, 3, 3, 3, 12, 3]


def made_up(rows, columns):
    return ((np.arange(rows * columns) % 251).astype(np.float32) / 2500 - 0.05).astype(float).reshape(rows, columns)


def resident_mib(process):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


class Load:
    def __init__(self, address):
        self.address, self.enough, self.calls = address, threading.Event(), []
        first, second = made_up(FEATURES, HIDDEN), made_up(HIDDEN, 1)
        inputs = [np.random.default_rng(seed).uniform(-1, 1, (1 + seed % 4, FEATURES)).round(3) for seed in range(32)]
        self.cases = [(json.dumps({"rows": x.tolist()}), (np.maximum(x @ first, 0) @ second)[:, 0]) for x in inputs]

    def post(self, connection, body):
        connection.request("POST", "/score", body, {"content-type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()

    def run(self, caller):
        connection = http.client.HTTPConnection(self.address, timeout=DEADLINE)
        for body, expected in itertools.cycle(self.cases[caller::CALLERS]):
            start = time.monotonic()
            status, answer = self.post(connection, body)
            self.calls.append((start, time.monotonic() - start, status))
            if status == 200:
                np.testing.assert_allclose(json.loads(answer)["scores"], expected, atol=1e-3)
            if self.enough.wait(0.01):
                return

    def wait_until_served(self):
        since, first = time.monotonic(), len(self.calls)

        def served():
            return sum(start > since and status == 200 for start, _, status in self.calls[first:])

        eventually("it serves again", lambda: served() >= 2 * CALLERS)


class Server:
    def __init__(self, programs):
        self.programs, self.address = programs, free_address()
        self.freezes = iter(FREEZES)
        self.start()

    def start(self):
        flags = [f"--backend={BACKEND}", "--devices=0", f"--listen={self.address}", "--drain-time=1s"]
        self.process = self.programs.start("telegpud", *flags, stdout=subprocess.PIPE)
        assert self.process.stdout.readline().startswith("listening on")

    def worker(self):
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        (worker,) = children
        return int(worker)

    def stop(self, by):
        self.process.send_signal(by)
        self.process.wait(DEADLINE)
        time.sleep(0.5)
        self.start()

    def freeze(self, pid):
        os.kill(pid, signal.SIGSTOP)
        time.sleep(next(self.freezes))
        os.kill(pid, signal.SIGCONT)

    def troubles(self):
        return [
            lambda: self.stop(signal.SIGKILL),
            lambda: self.freeze(self.process.pid),
            lambda: self.stop(signal.SIGTERM),
            lambda: os.kill(self.worker(), signal.SIGKILL),
            lambda: self.freeze(self.worker()),
        ]


@pytest.fixture
def server(programs):
    return Server(programs)


def start_service(programs, server, **variables):
    service = programs.start("scoring_service", server.address, "127.0.0.1:0", env=variables, stdout=subprocess.PIPE)
    return service, service.stdout.readline().split()[-1]


def test_it_serves_again_by_itself_after_each_of_20_troubles(programs, server):
    # One service goes over the network, and the other through shared memory.
    services = [start_service(programs, server, TELEGPU_NO_SAME_HOST=flag) for flag in "10"]
    loads = [Load(address) for _, address in services]
    memory = []
    with ThreadPoolExecutor(len(loads) * CALLERS) as threads:
        callers = [threads.submit(load.run, caller) for load in loads for caller in range(CALLERS)]
        try:
            for trouble in [lambda: None, *4 * server.troubles()]:
                trouble()
                for load in loads:
                    load.wait_until_served()
                memory.append([resident_mib(service) for service, _ in services])
        finally:
            for load in loads:
                load.enough.set()
    for caller in callers:
        caller.result()
    for load, mib in zip(loads, np.transpose(memory), strict=True):
        _, times, statuses = np.transpose(load.calls)
        print(f"{len(times)} calls, {sum(statuses != 200)} failed, longest {times.max():.3f} s, MiB {mib.round()}")
        assert {200, 504} <= set(statuses) <= {200, 503, 504} and times.max() < LONGEST_CALL
        assert np.median(mib[-5:]) < np.median(mib[5:10]) + 16, mib


def test_a_wrong_request_is_the_callers_fault(programs, server):
    _, address = start_service(programs, server)
    status, answer = Load(address).post(http.client.HTTPConnection(address), '{"rows": [[1, 2]]}')
    assert (status, answer) == (400, b"each row needs 256 features")
