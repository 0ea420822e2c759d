"""One lease, and the tape on which its operations are recorded."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _autograd, _native
from ._arrays import Array, Operand, is_torch, lend, snapshot
from ._cache import Cache
from ._errors import GraphError

# Up to this, copying an array is far quicker than waiting until it has been sent.
_LARGEST_COPIED_BYTES = 64 << 10
# An array of up to so many elements may decide a shape, and is written into a frozen function's graph.
_LARGEST_LITERAL = 128

# An operation with its operands. None stands for the value that is being updated.
Step: TypeAlias = tuple[_native.Operation, Sequence[Operand | None]]

_operations: Cache[_native.Operation] = Cache(4096)


def operation(
    name: str, is_given: tuple[bool, ...], attributes: dict[str, Any], results: int = 1, label: str | None = None
) -> _native.Operation:
    """Parses an operation only once. Lists in attributes are tuples."""
    # Attributes are compared as text, since 1 equals 1.0 and 0.0 equals -0.0.
    key = name, is_given, repr(attributes) if attributes else None, results, label
    return _operations.get(key) or _operations.put(key, _native.Operation(name, attributes, is_given, results, label))


def step(name: str, operands: Sequence[Operand | None], label: str | None = None, /, **attributes: Any) -> Step:
    return operation(name, (True,) * len(operands), attributes, 1, label), operands


class Trace:
    """One run of a graph function, whose operations go on a tape of their own."""

    def __init__(self, session: Session, is_frozen: bool) -> None:
        self.session = session
        self.is_frozen = is_frozen
        self.tape = session.lease.trace(is_frozen)
        self.scalar_arguments: set[_native.Handle] = set()
        """What the arguments hold that NumPy would give as scalars."""
        self.rearranged: set[_native.Handle] = set()
        """A frozen function's stand-ins are contiguous, and these stand for arguments that are not."""
        self.sources: dict[int, Any] = {}
        """For a frozen trace, the tensors from outside through which a gradient would flow, by their ids."""
        self.names_line = False
        """Whether a node is named after the script's line, so that the trace stands for no other line."""
        self.written: dict[int, Any] = {}
        """The tensors from outside that the function overwrites, by their ids."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer = current.trace
        try:
            current.trace = self
            yield
        finally:
            current.trace = outer

    def note_sources(self, sources: Iterable[Any]) -> None:
        """The tensors themselves are kept, since any of them may come to require a gradient later."""
        if not self.is_frozen or _autograd.is_disabled():
            return
        for source in sources:
            held = getattr(source, "_held", None)
            if is_torch(source) or (isinstance(held, _native.Handle) and not held.awaits_function):
                self.sources[id(source)] = source


class _Current(threading.local):
    trace: Trace | None = None


current = _Current()


def refuse_while_tracing(action: str) -> None:
    if current.trace is not None:
        raise GraphError(
            f"a graph function cannot {action}, since nothing runs on the device until it returns; "
            "do that outside it, and choose between values with telegpu.where()"
        )


class Session:
    def __init__(self, lease: _native.Lease, server: object) -> None:
        self.lease = lease
        self.device, self.device_name, _ = lease.describe()
        self._tape = lease.tape()
        # A private server lives as long as any of its tensors.
        self._server = server

    @property
    def tape(self) -> _native.Tape:
        """Where this thread's operations are recorded."""
        trace = current.trace
        return self._tape if trace is None else trace.tape

    def apply(
        self, op: str, operands: Sequence[Operand | None], label: str | None = None, /, **attributes: Any
    ) -> _native.Handle:
        """Records an operation that has one result."""
        is_given = tuple([operand is not None for operand in operands])
        return self.record(operation(op, is_given, attributes, 1, label), operands)[0]

    def record(self, parsed: _native.Operation, operands: Sequence[Operand | None]) -> list[_native.Handle]:
        return self.tape.apply(parsed, self._recorded(operands))

    def cast(self, held: _native.Handle, name: str) -> _native.Handle:
        return held if held.dtype == name else self.apply("Cast", [held], to=name)

    def copy(self, operand: Operand) -> _native.Handle:
        return self.apply("Identity", [operand])

    def reshaped(self, held: _native.Handle, shape: tuple[int, ...]) -> _native.Handle:
        """Gives a view if there is one, and else a copy."""
        return held.reshaped(shape) or self.apply("Reshape", [held], shape=shape, allowzero=True)

    def write(self, target: _native.Handle, source: Operand) -> None:
        """Overwrites the target with values of its type, which broadcast to it."""
        self.tape.write(target, self.to_queue(source))

    def update(self, target: _native.Handle, steps: Sequence[Step]) -> None:
        """Takes the target through the steps, and writes it back. No other thread's write can come between."""
        self.tape.update(target, [(parsed, self._recorded(operands)) for parsed, operands in steps])

    def upload(self, array: Array) -> _native.Handle:
        """Puts an array on the device. The array may be changed once this returns."""
        is_large = array.nbytes > _LARGEST_COPIED_BYTES
        return self.lease.upload(lend(array) if is_large else snapshot(array), is_large)

    def to_queue(self, operand: Operand) -> _native.Handle | _native.Host:
        """Prepares an operand for work that nobody waits for, so the caller may change an array at once."""
        if not isinstance(operand, np.ndarray):
            return operand
        is_bound = operand.size > _LARGEST_LITERAL and current.trace is not None and current.trace.is_frozen
        return self.upload(operand) if is_bound or operand.nbytes > _LARGEST_COPIED_BYTES else snapshot(operand)

    def to_run(self, operand: Operand) -> _native.Handle | _native.Host:
        """Prepares an operand for work that the caller waits for, so a large array can be sent from where it lies."""
        if isinstance(operand, np.ndarray) and operand.nbytes > _LARGEST_COPIED_BYTES:
            return lend(operand)
        return self.to_queue(operand)

    def _recorded(self, operands: Sequence[Operand | None]) -> list[_native.Handle | _native.Host | None]:
        return [self.to_queue(operand) if isinstance(operand, np.ndarray) else operand for operand in operands]
