"""The doctor's report on a server, and on the way to it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal

from . import _native


@dataclass(frozen=True)
class Finding:
    """A problem or a fact that the doctor has found. docs/reference/doctor.md lists the codes."""

    code: str
    severity: Literal["info", "warning", "error"]
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.severity} {self.code}: {self.message}.\n  {self.remedy}."


@dataclass(repr=False)
class Report:
    """A report prints as text, and its attributes are the fields of ``telegpu doctor --json``."""

    address: str
    findings: list[Finding]
    server: dict[str, Any] | None
    machine: dict[str, Any] | None
    devices: list[dict[str, Any]]
    link: dict[str, Any]
    client_version: str
    _text: str

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def __repr__(self) -> str:
        return self._text.rstrip()


def examine(connection: _native.Connection, device: int | None = None, same_host: bool | None = None) -> Report:
    """Runs the doctor that ``telegpu doctor`` runs. It measures the link through a lease of its own on `device`."""
    as_json, text = connection.examine(device, same_host)
    facts = json.loads(as_json)
    findings = [Finding(**finding) for finding in facts.pop("findings")]
    return Report(findings=findings, _text=text, **facts)
