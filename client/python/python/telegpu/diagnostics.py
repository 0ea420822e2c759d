"""The doctor's report on a server, and on the way to it."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from . import _native
from .errors import Error

if TYPE_CHECKING:
    from .client import Client

# Nothing is made larger once a try takes this many seconds, so a slow link is not kept busy.
_LONG_ENOUGH = 0.1
_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)


@dataclass(frozen=True)
class Finding:
    """Something to know or to mend. docs/doctor.md lists the codes."""

    code: str
    severity: Literal["info", "warning", "error"]
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.severity} {self.code}: {self.message}.\n  {self.remedy}."


@dataclass(repr=False)
class Report:
    """Prints as text. `server`, `machine` and `devices` are as in ``telegpu doctor --json``."""

    address: str
    findings: list[Finding]
    server: dict[str, Any] | None = None
    machine: dict[str, Any] | None = None
    devices: list[dict[str, Any]] = field(default_factory=list)
    link: dict[str, Any] = field(default_factory=dict)
    machine_text: str = ""

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def __repr__(self) -> str:
        lines = [f"client    telegpu {_native.VERSION} for Python"]
        if self.server:
            server = self.server
            lines += [f"server    telegpud {server['version']} at {self.address}, on the {server['backend']} back end"]
        if "download_bytes_per_second" in self.link:
            up, down = (self.link[f"{way}_bytes_per_second"] / 1e6 for way in ("upload", "download"))
            speeds = f"{up:,.1f} MB/s up, {down:,.1f} MB/s down, by {self.link['transport']}"
            lines += [f"link      {self.link['round_trip_us']:.0f} µs a round trip; {speeds}"]
        lines += [
            f"{each['label']:9} {each['name']}, {'healthy' if each['healthy'] else 'NOT WORKING'}"
            for each in self.devices
        ]
        parts = ["\n".join(lines), self.machine_text.rstrip(), *map(str, self.findings)]
        text = "\n\n".join(filter(None, parts))
        return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)


def examine(connection: _native.Connection, open_lease: Callable[[], Client]) -> Report:
    report = Report(connection.address, [])
    try:
        facts = json.loads(connection.examine())
        report = Report(connection.address, [Finding(**finding) for finding in facts.pop("findings")], **facts)
        if report.server:
            report.link["round_trip_us"] = 1e6 * _seconds(connection.ping)
            with open_lease() as gpu:
                _measure(gpu, report)
    except Error as error:
        remedy = "Mend the other findings first, or read the server's log"
        report.findings.append(
            Finding("CALL_FAILED", "error", f"the server answers, but a call failed: {error}", remedy)
        )
    report.findings.sort(key=lambda finding: ["error", "warning", "info"].index(finding.severity))
    return report


def _seconds(work: Callable[..., object], *args: object) -> float:
    """The median of a few tries, of which the first pays for planning."""
    times: list[float] = []
    while len(times) < 2 or len(times) < 7 and sum(times) < _LONG_ENOUGH:
        start = time.perf_counter()
        work(*args)
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def _measure(gpu: Client, report: Report) -> None:
    """Races the server against NumPy at growing sizes, until one of them is slow or the device is full."""
    wins_from: dict[str, int] = {}
    largest = 0
    for size in _SIZES:
        a = np.random.default_rng(size).random((size, size), np.float32)
        try:
            resident = gpu.tensor(a)
            up, down = _seconds(lambda a: gpu.tensor(a).wait(), a), _seconds(resident.numpy)
            times = {"sent": _seconds(gpu.gemm, a, a), "resident": _seconds(lambda t: (t @ t).wait(), resident)}
        except MemoryError:
            if not largest:
                raise
            break
        here, largest = _seconds(np.matmul, a, a), size
        wins_from = {way: wins_from.get(way, size) for way, there in times.items() if there < here}
        report.link.update(upload_bytes_per_second=a.nbytes / up, download_bytes_per_second=a.nbytes / down)
        if max(here, *times.values()) > _LONG_ENOUGH / 2:
            break
    report.link.update({f"wins_from_size_{way}": wins_from.get(way) for way in ("sent", "resident")})
    report.link["transport"] = gpu.transport
    sent, kept = (
        f"wins from {wins_from[way]}³ on" if way in wins_from else f"still loses at {largest}³"
        for way in ("sent", "resident")
    )
    message = f"against NumPy at f32 GEMMs, the server {sent} with arrays sent, and {kept} with tensors resident"
    remedy = "Below that, multiply here, keep tensors on the device, or put many operations into one graph function"
    report.findings.append(Finding("BREAK_EVEN", "info", message, remedy))
