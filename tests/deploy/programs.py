"""Starting real programs, and waiting for them."""

import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
BINARIES = Path(os.environ.get("TELEGPU_BIN_DIR", ROOT / "target" / "debug"))
# Only a test that has already failed waits this long.
DEADLINE = 180
FIRST_EPHEMERAL_PORT = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
# Each run starts elsewhere, so that two can go side by side.
UNUSED_PORTS = iter(range(FIRST_EPHEMERAL_PORT - 1 - os.getpid() % 50 * 200, 1024, -1))
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("TELEGPU_")} | {
    "PATH": f"{BINARIES}:{BINARIES}/examples:{os.environ['PATH']}",
    "XDG_CONFIG_HOME": str(BINARIES / "none"),
    "no_proxy": "127.0.0.1",
}


def attempt(*command, env=None, **options):
    return subprocess.run(
        command, env=ENVIRONMENT | (env or {}), capture_output=True, text=True, timeout=DEADLINE, check=False, **options
    )


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def eventually(what, find):
    start = time.monotonic()
    while not (found := find()):
        assert time.monotonic() - start < DEADLINE, f"it never happened that {what}"
        time.sleep(0.1)
    return found


def free_address():
    """The system could give a port of its own choice to someone else before the program binds it."""
    for port in UNUSED_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise AssertionError("no port is free")


def port_of(address):
    return address.rpartition(":")[2]


def get(address, path):
    """Nothing, unless the answer is 200."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return direct.open(f"http://{address}{path}", timeout=DEADLINE).read().decode()
    except OSError:
        return ""


def metric(address, series):
    """The sum of the series that start so."""
    return sum(map(float, re.findall(rf"^{re.escape(series)}\S* (\S+)$", get(address, "/metrics"), re.MULTILINE)))


def time_to_stop(drain_time, save_time):
    """Gives the seconds that a service manager must allow."""
    return int(drain_time.removesuffix("s")) + int(save_time.removesuffix("s")) + 15


def substituted(text, replacements):
    for old, new in replacements.items():
        assert old in text, f"{old} is not in {text}"
        text = text.replace(old, str(new))
    return text


class Programs:
    """Those that run beside a test. Each one's stderr goes to the test's own, which pytest shows on a failure."""

    def __init__(self):
        self.started = []

    def start(self, *command, env=None, **options):
        self.started.append(subprocess.Popen(command, env=ENVIRONMENT | (env or {}), text=True, **options))
        return self.started[-1]

    def stop(self):
        for process in reversed(self.started):
            process.send_signal(signal.SIGINT)
            try:
                process.communicate(timeout=20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
