"""What a graph is, as written and as it really runs."""

from __future__ import annotations

import json
from dataclasses import dataclass

from . import _native
from ._errors import LimitError


@dataclass(frozen=True)
class WrittenNode:
    """An operation, or an ``Input`` or ``State``."""

    name: str
    op: str
    inputs: list[str]
    after: list[str]
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class RunningNode:
    """A node of the CUDA graph. On the CPU back end, a step of the plan.

    `after` has the positions of the nodes that it waits for, and `origins` the written nodes whose work it does.
    """

    type: str
    kernel: str
    grid: list[int]
    block: list[int]
    shared_bytes: int
    after: list[int]
    origins: list[str]
    time_us: float | None
    bandwidth_share: float | None


class Inspection:
    """Prints as a table, and shows as a picture in a notebook.

    `sources` has the CUDA C++ of each generated kernel, and `notes` says where it takes a slower way than it could.
    """

    def __init__(self, native: _native.Inspection) -> None:
        report = json.loads(native.json())
        self._native = native
        self.device: str = report["device"]
        self.written = [WrittenNode(**node) for node in report["written"]]
        self.outputs: list[str] = report["outputs"]
        self.running = [RunningNode(**node) for node in report["running"]]
        self.scratch_bytes: int = report["scratch_bytes"]
        self.notes: list[str] = report["notes"]
        self.sources: dict[str, str] = report["sources"]

    def svg(self) -> str:
        """A picture of up to 600 nodes."""
        return self._native.svg()

    def dot(self) -> str:
        """The picture in Graphviz's language, for a graph of any size."""
        return self._native.dot()

    def __repr__(self) -> str:
        return self._native.table()

    def _repr_svg_(self) -> str | None:
        try:
            return self.svg()
        except LimitError:
            return None
