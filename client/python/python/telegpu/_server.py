"""A private server, as a child process."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from ._errors import DeviceError, UnsupportedError

Backend = Literal["auto", "cuda", "cpu"]

# Becomes the server, beside a watcher that stops it when standard input closes. So it ends even if Python is killed.
_WATCHED = 'exec 3<&0; (read -r _ <&3; kill -INT 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_SECONDS_TO_STOP = 10

_started: weakref.WeakSet[subprocess.Popen[str]] = weakref.WeakSet()


def _leave_to_the_parent() -> None:
    """A forked child's copy of a watcher's input would keep that server alive after the parent has gone."""
    for process in _started:
        if process.stdin:
            process.stdin.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)


class Server:
    """A ``telegpud`` on a free loopback port, which lets in only those who have its token.

    It stops on `close`, when nothing refers to it, and with this process. `telegpu.local` starts one and connects.

    Args:
        backend: With ``"auto"``, the CPU serves on a machine that has no NVIDIA card.
        flags: Further flags of ``telegpud``.

    Attributes:
        address: As `telegpu.connect` takes it.
        token: Of its one user, who is an admin and may run kernels.
        pid: The server's process id.
    """

    def __init__(self, backend: Backend = "auto", flags: Sequence[str | os.PathLike[str]] = ()) -> None:
        program = _find_telegpud()
        folder = Path(tempfile.mkdtemp(prefix="telegpu-"))
        processes: list[subprocess.Popen[str]] = []
        self._stop = weakref.finalize(self, _stop, processes, folder, os.getpid())
        self._log = folder / "log"
        users = ["--users", str(folder / "users.toml")]
        try:
            with self._log.open("a") as log:
                adding = [program, "user", "add", "local", "--admin", "--own-kernels", *users]
                self.token = subprocess.run(
                    adding, stdout=subprocess.PIPE, stderr=log, text=True, check=False
                ).stdout.strip()
                # The advice on logging in is not for this server's user.
                log.truncate(0 if self.token else None)
                serving = [program, "--backend", backend, "--listen", "127.0.0.1:0", *users, *flags]
                # In a session of its own, it does not hear the Ctrl-C that is meant for a call.
                process = subprocess.Popen(
                    ["/bin/sh", "-c", _WATCHED, "sh", *serving],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    start_new_session=True,
                )
            processes.append(process)
            _started.add(process)
            announcement = next(iter(process.stdout or ()), "")
            if not announcement.startswith("listening on "):
                raise DeviceError(f"telegpud did not start: {self.log().strip() or 'it gave no reason'}")
        except BaseException:
            self.close()
            raise
        self.address = announcement.split()[-1]
        self.pid = process.pid

    def log(self) -> str:
        """What the server has logged so far."""
        return self._log.read_text(errors="replace")

    def close(self) -> None:
        """Stops the server, and waits for it."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stop(processes: list[subprocess.Popen[str]], folder: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    for process in processes:
        # Leaving the block closes the pipes and waits.
        with process:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


def _find_telegpud() -> str:
    if sys.platform != "linux":
        raise UnsupportedError("the server runs only on Linux; use telegpu.connect() to reach one there")
    if folder := os.environ.get("TELEGPU_BIN_DIR"):
        if program := shutil.which("telegpud", path=folder):
            return program
        raise UnsupportedError(f"TELEGPU_BIN_DIR is {folder}, which has no telegpud; correct or unset it")
    # The wheel's own, since its environment need not be on the path.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("telegpu") or ():
            if file.name == "telegpud" and os.access(file.locate(), os.X_OK):
                return str(file.locate())
    if program := shutil.which("telegpud"):
        return program
    raise UnsupportedError(
        "telegpud is not installed, as a build of this package from source has no server; "
        "install the Linux wheel, or put telegpud on the path"
    )
