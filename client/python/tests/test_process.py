"""Threads, signals, forks and exits."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import telegpu
from numpy.testing import assert_allclose


def eventually(is_so):
    end = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < end
        time.sleep(0.02)


@pytest.fixture
def own_server(backend):
    with telegpu.Server(backend, ["--devices", "0", "--max-leases", "1"]) as server:
        yield server


def has_a_free_lease(server):
    try:
        telegpu.connect(server.address, token=server.token).close()
    except (telegpu.LimitError, telegpu.BusyError, telegpu.OutOfMemoryError):
        return False
    return True


def test_threads_share_a_client_and_a_function(each_way):
    double = telegpu.graph(lambda x: x + x)

    def work(seed):
        generator = np.random.default_rng(seed)
        for turn in range(40):
            a = generator.random((1200 if turn == seed else 2 + turn % 3, 1000), np.float32)
            assert_allclose(double(each_way.tensor(a) + seed).numpy(), 2 * (a + seed), rtol=1e-6)
            assert_allclose(each_way.gemm(a, a[0]), a.astype(float) @ a[0], rtol=1e-4)
        return seed

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == list(range(6))


@pytest.mark.parametrize("one", [1, np.float64(1)], ids=["same type", "wider type"])
def test_updates_from_several_threads_all_count(gpu, one):
    total = gpu.zeros(1)

    def work(tensor):
        for _ in range(150):
            tensor += one

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [total] * 4))
    finally:
        sys.setswitchinterval(interval)
    assert total.item() == 600


def test_tracing_in_one_thread_leaves_the_others_alone(gpu):
    x = gpu.full(2, 3)

    @telegpu.graph
    def function(x_traced):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return x_traced + pool.submit(lambda: x.sum().item()).result()

    assert function(x).numpy().tolist() == [9, 9]


def test_a_waiting_call_releases_the_gil(backend):
    with telegpu.local(backend) as gpu:
        x, order = gpu.full(2, 1).wait(), []
        os.kill(gpu.server.pid, signal.SIGSTOP)
        # Only another Python thread can let the call end.
        timer = threading.Timer(0.5, lambda: (order.append("resumed"), os.kill(gpu.server.pid, signal.SIGCONT)))
        timer.start()
        order.append(x.sum().item())
        assert order == ["resumed", 2]


def test_operations_wait_for_no_reply(backend, random):
    with telegpu.local(backend) as gpu:
        x = gpu.tensor(a := random(8, 8))
        os.kill(gpu.server.pid, signal.SIGSTOP)
        try:
            y = telegpu.graph(lambda x: x * 2)(telegpu.relu(x @ x + a)[::2].sum(0))
        finally:
            os.kill(gpu.server.pid, signal.SIGCONT)
        assert_allclose(y.numpy(), 2 * np.maximum(a @ a + a, 0)[::2].sum(0), atol=1e-4)


@pytest.mark.parametrize("same_host", [True, False])
def test_ctrl_c_ends_a_call_that_would_take_hours(script, layer_file, same_host):
    printed = script(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gpu = telegpu.connect(same_host={same_host})
        graph, x = gpu.load({str(layer_file)!r}), gpu.full((4, 3), 1)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            graph.run(dict(x=x, weight=x), out=dict(y=gpu.zeros((4, 4))), repeat=4_000_000_000)
        except KeyboardInterrupt:
            gpu.synchronize()
            print("interrupted", x.sum().item())
    """)
    assert printed == "interrupted 12.0"


def test_a_long_loop_is_held_back(backend):
    with telegpu.local(backend) as gpu:
        x, turns = gpu.zeros(1).wait(), []
        os.kill(gpu.server.pid, signal.SIGSTOP)
        seen = []
        timer = threading.Timer(2, lambda: (seen.append(len(turns)), os.kill(gpu.server.pid, signal.SIGCONT)))
        timer.start()
        for turn in range(20_000):
            x = x + 1
            turns.append(turn)
        assert x.item() == 20_000
        timer.join()
        assert seen[0] < 10_000


def test_an_idle_program_keeps_its_lease(backend):
    with telegpu.local(backend, flags=["--lease-ttl", "4s", "--lease-grace", "0s"]) as gpu:
        x = gpu.full(2, 1).wait()
        time.sleep(9)
        assert x.sum().item() == 2


def test_queued_work_goes_out_while_python_does_something_else(backend):
    with telegpu.local(backend, flags=["--device-memory", "256MiB", "--lease-ttl", "1h", "--park-memory", "0"]) as gpu:
        other = telegpu.connect(gpu.address, token=gpu.server.token)

        def has_room():
            try:
                return bool(other.zeros(140 << 20, "int8").wait().size)
            except telegpu.OutOfMemoryError:
                return False

        done, large = gpu.zeros(1).wait(), gpu.zeros(140 << 20, "int8").wait()
        assert not has_room()
        del large
        # Calls that need not wait must not starve the queue either.
        eventually(lambda: done.wait() is done and has_room())


def test_after_a_fork(script):
    printed = script("""
        gpu = telegpu.local("cpu")
        large = np.ones(3_000_000, np.float32)
        x, function = gpu.tensor(large), gpu.graph(lambda x: x + 1)
        function(x)
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            for call in (x.numpy, lambda: x + 1, lambda: function(x), lambda: gpu.gemm(large, large), gpu.doctor):
                try:
                    print(call())
                except telegpu.ForkError as error:
                    print("connect()" in str(error))
            with telegpu.connect(gpu.server.address, token=gpu.server.token) as own:
                print(own.tensor(large).numpy().sum())
            gpu.close()
            del x, function, gpu
            sys.exit()
        print(os.waitpid(child, 0)[1], function(x).numpy().sum())
    """)
    assert printed.split() == ["True"] * 5 + ["3e+06", "0", "6e+06"]


@pytest.mark.parametrize(
    "ending",
    [
        "x = telegpu.connect().zeros(3).wait()",
        "telegpu.connect().zeros(3).wait()",
        "gpu = telegpu.connect()\n"
        + "threading.Thread(target=lambda: [gpu.zeros(1).numpy() for _ in iter(int, 1)], daemon=True).start()",
    ],
)
def test_an_exit_ends_the_lease(script, own_server, ending):
    script(ending, on=own_server)
    eventually(lambda: has_a_free_lease(own_server))


def test_a_lease_lasts_as_long_as_its_tensors(own_server):
    x = telegpu.connect(own_server.address, token=own_server.token).full(2, 1)
    assert x.sum().item() == 2 and not has_a_free_lease(own_server)
    del x
    eventually(lambda: has_a_free_lease(own_server))


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_private_server_ends_with_its_client_or_its_process(tmp_path):
    with telegpu.local("cpu") as gpu:
        assert is_running(gpu.server.pid)
    assert not is_running(gpu.server.pid)

    program = "import telegpu; gpu = telegpu.local('cpu'); print(gpu.server.pid, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, "TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        pid = int(process.stdout.readline())
        assert is_running(pid)
        process.kill()
    eventually(lambda: not is_running(pid))


def test_a_private_server_outlives_the_thread_that_started_it():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        x = pool.submit(lambda: telegpu.local("cpu").full(2, 4)).result()
    assert x.sum().item() == 8


def test_a_forked_child_does_not_keep_the_server_of_a_killed_parent(backend):
    program = f"""
import os, sys, telegpu
server = telegpu.Server({backend!r})
if os.fork() == 0:
    print(server.pid, flush=True)
sys.stdin.read()
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline())}/status")
        parent.kill()

        def has_stopped():
            try:
                return "zombie" in status.read_text()
            except OSError:
                return True

        eventually(has_stopped)
