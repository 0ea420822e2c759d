"""The unit. No systemd runs it here, so its commands are run by hand, without its sandbox."""

import json
import re
import shlex
import socket
import subprocess
import tomllib

from programs import BINARIES, DEADLINE, DEPLOY, attempt, eventually, free_address, run, substituted, time_to_stop

UNIT = (DEPLOY / "systemd/telegpud.service").read_text()
CONFIG = (DEPLOY / "systemd/telegpud.toml").read_text()


def placed(folder):
    return substituted(UNIT, {"/usr/bin/telegpud": BINARIES / "telegpud", "/etc/telegpu": folder})


def setting(key, unit=UNIT):
    return re.findall(rf"^{key}=(.*)$", unit, re.MULTILINE)


def test_systemd_accepts_it_and_finds_it_hardened(tmp_path):
    unit = tmp_path / "telegpud.service"
    unit.write_text(placed(tmp_path))
    done = attempt("systemd-analyze", "verify", unit)
    # An unknown key is only a warning.
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_it_may_open_the_gpu_on_linux_and_under_wsl():
    assert [allowed.split()[0] for allowed in setting("DeviceAllow")] == ["char-nvidia*", "/dev/dxg"]


def test_it_has_the_time_and_the_place_to_save_its_leases():
    config = tomllib.loads(CONFIG)
    assert setting("TimeoutStopSec") == [f"{time_to_stop(config['drain_time'], config['save_time'])}s"]
    assert [f"/var/lib/{folder}" for folder in setting("StateDirectory")] == [config["state"]]


def allowed_calls(names):
    for name in names:
        if name.startswith("@"):
            members = run("systemd-analyze", "syscall-filter", name).splitlines()[1:]
            yield from allowed_calls(line.strip() for line in members if line.strip() and "#" not in line)
        else:
            yield name


def test_its_commands_start_reload_and_stop_a_server_within_its_system_calls(tmp_path, programs):
    unit, address, config = placed(tmp_path), free_address(), tmp_path / "telegpud.toml"
    places = {"127.0.0.1:7171": address, "127.0.0.1:7172": free_address(), "/var/lib/telegpu": tmp_path}
    config.write_text(substituted(CONFIG, places))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(DEADLINE)
        server = programs.start(
            *("strace", "--daemonize", "--follow-forks", "--output", tmp_path / "calls"),
            *shlex.split(*setting("ExecStart", unit)),
            env={"NOTIFY_SOCKET": manager.getsockname(), "TELEGPU_BACKEND": "cpu"},
            stdout=subprocess.DEVNULL,
        )
        assert b"READY=1" in manager.recv(4096)
        assert run("telegpud", "health", "--config", config, "--timeout=3m") == "ready\n"
        for flags in [(), ("--no-same-host",)]:
            run("telegpu", "--server", address, "bench", "upload", "--duration=100ms", *flags)

        check, hang_up = setting("ExecReload", unit)
        run(*shlex.split(check))
        run(*shlex.split(substituted(hang_up, {"$MAINPID": server.pid})))
        assert b"RELOADING=1" in manager.recv(4096) and b"READY=1" in manager.recv(4096)
        config.write_text('models = "unmounted"')
        run(*shlex.split(check))
        config.write_text("listne = 1")
        assert "Did you mean listen?" in attempt(*shlex.split(check)).stderr

        bench = ("telegpu", "--server", address, "bench", "gemm", "--shape=64", "--rate=5", "--duration=1h")
        abandoned = programs.start(*bench, stdout=subprocess.DEVNULL)
        top = ("telegpu", "--server", address, "top", "--json")
        eventually("it has tensors", lambda: any(lease["tensor_bytes"] for lease in json.loads(run(*top))["leases"]))
        abandoned.kill()
        server.terminate()
        assert b"STOPPING=1" in manager.recv(4096)
        assert server.wait(DEADLINE) == 0
    made = set(re.findall(r"^\d+ +(\w+)\(", (tmp_path / "calls").read_text(), re.MULTILINE))
    assert {"memfd_create", "fdatasync"} <= made and list(tmp_path.glob("state/leases/*.lease"))
    assert made - set(allowed_calls(" ".join(setting("SystemCallFilter")).split())) == set()
