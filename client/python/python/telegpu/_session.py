"""One lease, and the way from an operation to a launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._arrays import Array, lend, snapshot
from ._cache import Cache
from ._trace import Operand, Resident, Value, current, dtype_of, escaped

# Up to this, copying an array is far quicker than waiting until it has been sent.
_LARGEST_COPIED_BYTES = 64 << 10
_CACHED_OPERATIONS = 512


class Session:
    def __init__(self, lease: _native.Lease, server: object) -> None:
        self.lease = lease
        self.device, self.device_name, _ = lease.describe()
        self._operations: Cache[_native.Graph] = Cache(_CACHED_OPERATIONS)
        # A private server lives as long as any of its tensors.
        self._server = server

    def upload(self, array: Array) -> _native.Handle:
        """The array may be changed once this returns."""
        if array.nbytes <= _LARGEST_COPIED_BYTES:
            return self.lease.upload(snapshot(array))
        handle = self.lease.upload(lend(array))
        handle.wait()
        return handle

    def to_queue(self, operand: Operand) -> _native.Handle | _native.Host:
        """For a command that nobody waits for."""
        if type(operand) is _native.Handle:
            return operand
        if not isinstance(operand, np.ndarray):
            raise escaped()
        return snapshot(operand) if operand.nbytes <= _LARGEST_COPIED_BYTES else self.upload(operand)

    def apply(self, op: str, operands: Sequence[Operand | None], **attributes: Any) -> Resident:
        """Queues one operation, or writes it down while a function is traced. Lists in attributes are tuples."""
        if current.trace is not None:
            return current.trace.record(op, operands, attributes)
        graph = self._graph_of(op, operands, attributes)
        inputs = {str(at): self.to_queue(operand) for at, operand in enumerate(operands) if operand is not None}
        return graph.queue(inputs, None, 1)[0]

    def overwrite(self, target: Resident, source: Resident) -> Resident:
        """With values of its own type and shape. Returns what stands for the target from now on."""
        trace = current.trace
        if trace is not None:
            if not trace.is_input(target):
                return trace.record("Identity", [source], {})
            trace.record("Assign", [target, source], {})
        elif isinstance(target, Value):
            raise escaped()
        else:
            graph = self._graph_of("Identity", [source], {})
            graph.queue({"0": self.to_queue(source)}, {"identity": target}, 1)
        return target

    def _graph_of(self, op: str, operands: Sequence[Operand | None], attributes: dict[str, Any]) -> _native.Graph:
        """Of one node, for operands of these types and ranks."""
        kinds = tuple([None if operand is None else (dtype_of(operand), len(operand.shape)) for operand in operands])
        # As text, since 1 equals 1.0 and 0.0 equals -0.0.
        key = op, kinds, repr(attributes) if attributes else None
        graph = self._operations.get(key)
        if graph is not None and not graph.was_refused:
            return graph
        names = [str(at) if kind else "" for at, kind in enumerate(kinds)]
        inputs = [
            (name, kind[0], [f"{name}.{axis}" for axis in range(kind[1])])
            for name, kind in zip(names, kinds, strict=True)
            if kind
        ]
        node: tuple[str, str, list[str], list[str], dict[str, Any]] = (op.lower(), op, names, [], attributes)
        return self._operations.put(key, self.lease.create_graph(inputs, [node], [op.lower()], {}))
