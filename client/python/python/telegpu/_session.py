"""One lease, and the way from an operation to a launch."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from . import _native
from ._cache import Cache
from ._errors import GraphError
from ._trace import Node, Trace, result_names, with_results
from ._uploader import Uploader
from ._values import Operand, Resident, dtype_of, has_no_values

_CACHED_OPERATIONS = 512


class _Current(threading.local):
    """While a thread runs a graph function, these are the trace and the session that it will be launched in."""

    trace: Trace | None = None
    session: Session | None = None


current = _Current()


def refuse_while_tracing(action: str) -> None:
    if current.trace is not None:
        raise GraphError(
            f"a graph function cannot {action}, since nothing runs on the device until it returns; "
            "do that outside it, and choose between values with telegpu.where()"
        )


class Session(Uploader):
    def __init__(self, lease: _native.Lease, server: object) -> None:
        super().__init__(lease)
        self.device, self.device_name, _ = lease.describe()
        self._operations: Cache[_native.Graph] = Cache(_CACHED_OPERATIONS)
        # A private server lives as long as any of its tensors.
        self._server = server

    def apply(
        self, op: str, operands: Sequence[Operand | None], label: str | None = None, /, **attributes: Any
    ) -> Resident:
        """Queues one operation, or writes it down while a function is traced. Lists in attributes are tuples."""
        return self.apply_all(op, 1, operands, attributes, label)[0]

    def apply_all(
        self, op: str, count: int, operands: Sequence[Operand | None], attributes: dict[str, Any], label: str | None
    ) -> Sequence[Resident]:
        """Does what `apply` does, for an operation that has `count` results."""
        if current.trace is not None:
            return current.trace.record_all(op, count, operands, attributes, label)
        names = ["" if operand is None else str(at) for at, operand in enumerate(operands)]
        name = label or op.lower()
        return self._queue([(name, op, names, [], with_results(attributes, name, count))], operands, None)

    def cast(self, operand: Resident, name: str) -> Resident:
        return operand if operand.dtype == name else self.apply("Cast", [operand], to=name)

    def overwrite(self, target: Resident, source: Resident) -> Resident:
        """Overwrites the target with values of its type and shape. Returns what stands for it from now on."""
        trace = current.trace
        if trace is None:
            self._queue([("identity", "Identity", ["0"], [], {})], [source], target)
        elif trace.is_input(target):
            trace.record("Assign", [target, source], {})
        else:
            trace.value_of(target)
            return trace.record("Identity", [source], {})
        return target

    def update(self, target: Resident, op: str, other: Operand) -> Resident:
        """Overwrites the target with ``op(target, other)``, which is computed in the type of `other`.

        It is one launch, so that no other thread's write can come between the read and the write.
        """
        computed = dtype_of(other)
        if current.trace is not None:
            result = self.apply(op, [self.cast(target, computed), other])
            return self.overwrite(target, self.cast(result, target.dtype))
        nodes: list[Node] = [
            ("promoted", "Cast", ["0"], [], {"to": computed}),
            (op.lower(), op, ["promoted", "1"], [], {}),
            ("result", "Cast", [op.lower()], [], {"to": target.dtype}),
        ]
        self._queue(nodes, [target, other], target)
        return target

    def _queue(
        self, nodes: list[Node], operands: Sequence[Operand | None], target: Resident | None
    ) -> list[_native.Handle]:
        """Launches nodes that name the operands by their positions. The last one's result may go over a target."""
        if target is not None and not isinstance(target, _native.Handle):
            raise has_no_values(target)
        graph = self._graph_of(nodes, operands)
        inputs = {str(at): self.to_queue(operand) for at, operand in enumerate(operands) if operand is not None}
        return graph.queue(inputs, None if target is None else {nodes[-1][0]: target}, 1)

    def _graph_of(self, nodes: list[Node], operands: Sequence[Operand | None]) -> _native.Graph:
        """One graph serves all operands of these types and ranks."""
        kinds = tuple([None if operand is None else (dtype_of(operand), len(operand.shape)) for operand in operands])
        # Attributes are compared as text, since 1 equals 1.0 and 0.0 equals -0.0.
        key = kinds, *[(name, op, repr(attributes) if attributes else None) for name, op, _, _, attributes in nodes]
        graph = self._operations.get(key)
        if graph is not None and not graph.was_refused:
            return graph
        inputs = [
            (str(at), kind[0], [f"{at}.{axis}" for axis in range(kind[1])]) for at, kind in enumerate(kinds) if kind
        ]
        return self._operations.put(key, self.lease.create_graph(inputs, nodes, result_names(nodes[-1]), {}))
