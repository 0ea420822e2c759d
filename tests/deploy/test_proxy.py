"""Servers drain, come and die behind HAProxy, under load."""

import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from pool import STRIPED_UPLOADS, Pool, wait_for_calls, wait_for_more
from programs import DEADLINE, ROOT, eventually

PINGS = ("ping", "--rate=100")
INFERENCES = ("model", "twice", "--rate=50")
LAUNCHES = ("launch", "--dim=m=8", "--dim=n=8", "--dim=k=8", "--rate=20")
COMMANDS = 'commands_total{outcome="OK"}'


@pytest.fixture
def pool(lab):
    return Pool(lab)


@contextmanager
def again_and_again(*actions):
    enough = threading.Event()

    def repeat(action):
        action()
        while not enough.is_set():
            action()

    with ThreadPoolExecutor() as threads:
        loops = [threads.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            enough.set()
    for loop in loops:
        loop.result()


def assert_a_new_lease_computes(lab, pool, **variables):
    done = lab.telegpu(pool.address, "gemm", "a.npy", "a.npy", **variables)
    assert [float(word) for word in done.stdout.replace(",", " ").split()] == [7, 10, 15, 22], done.stderr


def test_draining_one_loses_no_call_and_its_lease_stays(lab, pool):
    uploads = pool.occupy(*STRIPED_UPLOADS)
    leaving, *staying = pool.servers
    pings, inferences = lab.bench(pool.address, *PINGS), lab.bench(pool.address, *INFERENCES)
    with again_and_again(
        lambda: lab.assert_multiplies_without_a_lease(pool.address),
        lambda: assert_a_new_lease_computes(lab, pool),
        lambda: lab.assert_infers_over_http(pool.address),
    ):
        wait_for_calls("/v2/models/{model}/infer", pool.servers, 1)
        wait_for_calls("GetServerInfo", pool.servers)
        wait_for_calls("Gemm", pool.servers, 1)
        wait_for_calls("ModelInfer", pool.servers)
        leaving.process.terminate()
        pool.wait_until(leaving, "DOWN")
        wait_for_calls("Upload", [leaving])
        pinged = leaving.calls("GetServerInfo")
        wait_for_calls("GetServerInfo", staying)
        assert leaving.calls("GetServerInfo") == pinged
        report = uploads.pop(leaving).assert_undisturbed()
        assert leaving.process.wait(DEADLINE) == 0
        wait_for_calls("Gemm", staying, 1)
    assert "by TLS" in json.dumps(report)
    for bench in [pings, inferences, *uploads.values()]:
        bench.assert_undisturbed()


def test_with_a_state_folder_a_lease_waits_for_its_own_server(lab):
    pool = Pool(lab, count=2, has_state=True)
    benches = [*pool.occupy(*STRIPED_UPLOADS).values(), *pool.occupy(*LAUNCHES).values()]
    leaving, staying = pool.servers
    wait_for_calls("Upload", [leaving])
    leaving.process.terminate()
    assert leaving.process.wait(DEADLINE) == 0
    wait_for_more('errors_total{reason="LEASE_NOT_FOUND"}', [staying], 2)
    back = pool.start_server(leaving.name, leaving.address, leaving.http)
    wait_for_calls("Upload", [back])
    assert back.calls("OpenLease") == 0
    for bench in benches:
        bench.assert_undisturbed(may_shed=True)


def test_an_idle_server_stays_until_the_proxy_has_noticed(lab, pool):
    pings = lab.bench(pool.address, *PINGS)
    wait_for_calls("GetServerInfo", pool.servers)
    for server in pool.servers[:2]:
        server.process.terminate()
    # Two in three of these reach a server that opens no more leases.
    for _ in range(3):
        assert_a_new_lease_computes(lab, pool)
    assert [server.process.wait(DEADLINE) for server in pool.servers[:2]] == [0, 0]
    wait_for_calls("GetServerInfo", pool.servers[2:])
    pings.assert_undisturbed()


def test_adding_one_disturbs_no_lease(lab, pool):
    benches = [*pool.occupy(*STRIPED_UPLOADS).values(), *pool.occupy(*LAUNCHES).values()]
    wait_for_calls("Upload", pool.servers)
    new = pool.add("telegpu-3")
    wait_for_calls("Upload", pool.servers)
    assert new.metric('calls_total{method="Upload"') == 0
    eventually("it gets a lease", lambda: assert_a_new_lease_computes(lab, pool) or new.calls("OpenLease"))
    for bench in benches:
        bench.assert_undisturbed()


def test_a_reload_of_the_proxy_loses_no_command(lab, pool):
    benches = pool.occupy(*LAUNCHES).values()
    wait_for_more(COMMANDS, pool.servers, 20)
    new = pool.reload_with("telegpu-3")
    eventually("it gets a lease", lambda: assert_a_new_lease_computes(lab, pool) or new.calls("OpenLease"))
    wait_for_more(COMMANDS, pool.servers, 20)
    for bench in benches:
        bench.assert_undisturbed()


def test_killing_one_ends_only_its_own_leases(lab, pool):
    benches = [pool.occupy(*STRIPED_UPLOADS), pool.occupy(*LAUNCHES)]
    dead, *living = pool.servers
    wait_for_calls("Upload", pool.servers)
    wait_for_more(COMMANDS, pool.servers, 50)
    dead.process.kill()
    for of_workload in benches:
        bench = of_workload.pop(dead)
        failures = " ".join(bench.report()["failures"])
        assert 'the lease was on the server "telegpu-0"' in failures and "Open a new lease" in failures, failures
        assert bench.process.returncode == 1
    for _ in pool.servers:
        lab.assert_multiplies_without_a_lease(pool.address)

    back = lab.server(dead.name, dead.address, dead.http)
    eventually("it gets a lease again", lambda: assert_a_new_lease_computes(lab, pool) or back.calls("OpenLease"))
    wait_for_calls("Upload", living)
    for of_workload in benches:
        for bench in of_workload.values():
            bench.assert_undisturbed()


def test_a_server_that_stands_still_hangs_no_caller(lab, pool):
    endless = ("graph", "run", ROOT / "examples/power_iteration.json", "--repeat=4000000000", "-o", "out.npz")
    np.save(lab.folder / "v.npy", np.float32([1, 1]))
    caller = lab.programs.start(
        *("telegpu", *endless, "--in=matrix=a.npy", "--in=vector=v.npy"),
        env=lab.login(pool.address),
        cwd=lab.folder,
        stderr=subprocess.PIPE,
    )
    (frozen,) = eventually("it has begun", lambda: [one for one in pool.servers if one.metric(COMMANDS)])
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        pool.wait_until(frozen, "DOWN")
        for _ in pool.servers:
            assert_a_new_lease_computes(lab, pool)
        complaint = caller.communicate(timeout=DEADLINE)[1]
        assert caller.returncode == 1 and "no answer" in complaint, complaint
    finally:
        frozen.process.send_signal(signal.SIGCONT)


def test_leases_outlive_the_proxy(lab, pool):
    leases = [json.loads(lab.grpcurl(pool.address, "telegpu.v1.LeaseService/OpenLease", {}).stdout) for _ in range(3)]
    pool.proxy.terminate()
    pool.proxy.wait(DEADLINE)
    pool.start_proxy()
    # Backwards, so that taking the servers in turn cannot be right by chance.
    for lease in reversed(leases):
        request, header = {"lease_id": lease["leaseId"]}, f"telegpu-server: {lease['serverId']}"
        renewed = lab.grpcurl(pool.address, "telegpu.v1.LeaseService/RenewLease", request, header)
        assert renewed.returncode == 0, renewed.stderr


def test_a_client_on_a_servers_own_machine_still_gets_shared_memory(lab, pool):
    done = lab.telegpu(pool.address, "bench", *STRIPED_UPLOADS, "--duration=1s", TELEGPU_NO_SAME_HOST="0")
    assert done.returncode == 0 and "by shared memory" in done.stdout, done.stderr


def test_a_call_for_one_server_is_not_left_to_chance(lab, pool):
    for _ in pool.servers:
        lab.grpcurl(pool.address, "telegpu.v1.LeaseService/OpenLease", {})
    status, reply = lab.post(pool.address, "/v2/repository/models/twice/unload", {})
    assert status == 400 and "for one server" in reply["error"]
    refused = lab.telegpu(pool.address, "lease", "end", "1")
    assert refused.returncode == 1 and "name it with --server" in refused.stderr, refused.stderr
    assert (
        lab.grpcurl(
            pool.address, "telegpu.v1.UsageService/EndLease", {"number": 1}, "telegpu-server: telegpu-1"
        ).returncode
        == 0
    )
    assert [server.calls("EndLease") for server in pool.servers] == [0, 1, 0]
