"""A program's tensors outlive its sleep."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import telegpu

SLEEPER = """
import sys
import numpy as np
import telegpu

gpu = telegpu.connect(same_host=sys.argv[1] == "True", label="thesis")
values = np.random.default_rng(5).standard_normal((1500, 1000)).astype(np.float32)
x = gpu.tensor(values)
double = gpu.graph(lambda x: x + x)
for _ in range(2):
    x = double(x).wait()
    values = values + values
    print("asleep", flush=True)
    input()
    x[0] += 1
    values[0] += 1
    np.testing.assert_array_equal((x - gpu.tensor(values / 2)).numpy(), values / 2)
print(gpu.transport)
"""


@pytest.mark.parametrize(("same_host", "transport"), [(True, "shared memory"), (False, "TCP")])
@pytest.mark.parametrize("has_state", [False, True])
def test_a_program_that_is_stopped_past_its_leases_life_carries_on(
    backend, binary, tmp_path, same_host, transport, has_state
):
    flags = ["--devices", "0", "--lease-ttl", "1s", *(["--state", tmp_path / "state"] if has_state else [])]
    script = tmp_path / "notebook.py"
    script.write_text(SLEEPER)
    with telegpu.Server(backend, flags) as server:
        environment = {**os.environ, "TELEGPU_SERVER": server.address, "TELEGPU_TOKEN": server.token}

        def wait_until_off_the_device():
            for _ in range(300):
                top = json.loads(subprocess.check_output([binary("telegpu"), "top", "--json"], env=environment))
                (lease,) = top["leases"]
                if top["devices"][0]["leases"] == 0 and lease["saved"] == has_state:
                    return lease, top["devices"][0]["memory"]
                time.sleep(0.1)
            raise AssertionError(top)

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, script, str(same_host)], env=environment, **pipes) as program:
            for _ in range(2):
                assert program.stdout.readline() == "asleep\n"
                program.send_signal(signal.SIGSTOP)
                try:
                    lease, memory = wait_until_off_the_device()
                    program.stdin.write("\n")
                    program.stdin.flush()
                finally:
                    program.send_signal(signal.SIGCONT)
                assert (lease["program"], lease["label"], memory["used_bytes"]) == ("notebook.py", "thesis", 0)
                assert lease["parked_bytes"] >= 6_000_000
            assert program.stdout.readline() == f"{transport}\n"
        assert program.returncode == 0
