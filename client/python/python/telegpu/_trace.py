"""Writes down a function's operations as a graph, instead of running them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from . import _dtypes, _native
from ._arrays import Array, snapshot
from .errors import GraphError

if TYPE_CHECKING:
    from ._session import Session

# The most that may decide a shape. Larger constants are uploaded, so that they do not weigh on the graph.
_LARGEST_LITERAL = 128


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An input or a node of a graph that is being traced."""

    owner: object
    name: str
    dtype: str
    shape: tuple[int, ...]
    literal: _native.Host | None = None


Resident: TypeAlias = _native.Handle | Value
Operand: TypeAlias = Resident | Array


class _Current(threading.local):
    trace: Trace | None = None


current = _Current()


def refuse_while_tracing(action: str) -> None:
    if current.trace is not None:
        raise GraphError(
            f"a graph function cannot {action}, since it runs only once, to be written down; "
            "do that outside it, and choose between values with telegpu.where()"
        )


def escaped() -> GraphError:
    return GraphError("this tensor was made inside a graph function, and has no values; return it from the function")


class Trace:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._identity = object()
        self._inputs: dict[str, Value] = {}
        self._nodes: list[tuple[str, str, list[str], list[str], dict[str, Any]]] = []
        self._names: set[str] = set()
        self._bound: dict[_native.Handle, Value] = {}
        # For each input, the node that last overwrote it, and those that have read it since.
        self._writer: dict[str, str] = {}
        self._readers: dict[str, list[str]] = {}

    def input(self, name: str, dtype: str, shape: tuple[int, ...]) -> Value:
        value = Value(self._identity, self._fresh(name), dtype, shape)
        self._inputs[value.name], self._readers[value.name] = value, []
        return value

    def is_input(self, operand: Resident) -> bool:
        return not isinstance(operand, Value) or self._inputs.get(operand.name) is operand

    def record(self, op: str, operands: Sequence[Operand | None], attributes: dict[str, Any]) -> Value:
        values = [None if operand is None else self.value_of(operand) for operand in operands]
        name, inputs = self._fresh(op.lower()), [value.name if value else "" for value in values]
        known = {value.name: (value.name, value.dtype, value.shape, value.literal) for value in values if value}
        dtype, shape = _native.result_of(list(known.values()), (name, op, inputs, [], attributes))
        written = [inputs[position] for position in ((0,) if op == "Assign" else attributes.get("writes", ()))]
        self._nodes.append((name, op, inputs, self._order(name, inputs, written), attributes))
        return Value(self._identity, name, dtype, shape, attributes["value"] if op == "Constant" else None)

    def _order(self, node: str, inputs: list[str], written: list[str]) -> list[str]:
        """The nodes to wait for, so that state is read and written in the function's order."""
        states = [name for name in dict.fromkeys(inputs) if name in self._inputs]
        after = [self._writer[name] for name in states if name in self._writer]
        for name in states:
            if name in written:
                after += self._readers[name]
                self._writer[name], self._readers[name] = node, []
            else:
                self._readers[name].append(node)
        return list(dict.fromkeys(after))

    def value_of(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            if operand.owner is not self._identity:
                raise escaped()
            return operand
        if isinstance(operand, np.ndarray):
            if operand.size <= _LARGEST_LITERAL:
                return self.record("Constant", [], {"value": snapshot(operand)})
            operand = self.session.upload(operand)
        if operand not in self._bound:
            self._bound[operand] = self.input("captured", operand.dtype, operand.shape)
        return self._bound[operand]

    def finish(self, results: Sequence[Resident]) -> _native.Graph:
        outputs: list[str] = []
        for result in results:
            value = self.value_of(result)
            is_taken = value.name in self._inputs or value.name in outputs
            outputs.append((self.record("Identity", [value], {}) if is_taken else value).name)
        if not outputs and not self._writer:
            raise GraphError("the function returns no tensor and changes none; return its result")
        inputs = [(value.name, value.dtype, value.shape) for value in self._inputs.values()]
        bound = {value.name: handle for handle, value in self._bound.items()}
        return self.session.lease.create_graph(inputs, self._nodes, outputs, bound)

    def _fresh(self, wanted: str) -> str:
        name, number = wanted, len(self._names)
        while name in self._names:
            name, number = f"{wanted}_{number}", number + 1
        self._names.add(name)
        return name


def dtype_of(operand: Operand) -> str:
    return _dtypes.NAMES[operand.dtype] if isinstance(operand, np.ndarray) else operand.dtype
