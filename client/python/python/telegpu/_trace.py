"""Writes down a function's operations as a graph, instead of running them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _autograd, _native
from ._arrays import Array, is_torch, snapshot
from ._cache import Cache
from ._errors import GraphError, RequestError
from ._uploader import Uploader
from ._values import Holders, Operand, Resident, Stale, TensorBase, Value, dtype_of, has_no_values

# The most elements that may decide a shape.
_LARGEST_LITERAL = 128

Node: TypeAlias = tuple[str, str, list[str], list[str], dict[str, Any]]


# A function is recorded at each call, and asking for a result's type and shape costs more than the rest of that.
_results: Cache[list[tuple[str, tuple[int, ...]]]] = Cache(4096)


def literal_of(array: Array) -> _native.Host | None:
    """The values of an array that is small enough to decide a shape."""
    return snapshot(array) if array.size <= _LARGEST_LITERAL else None


def result_names(node: Node) -> list[str]:
    """The names under which a node's results are read."""
    return list(node[4].get("outputs", node[:1]))


def with_results(attributes: dict[str, Any], name: str, count: int) -> dict[str, Any]:
    """The attributes of a node of that name, with a name for each result if it has several."""
    return attributes if count == 1 else {**attributes, "outputs": tuple(f"{name}.{part}" for part in range(count))}


def written_positions(op: str, attributes: dict[str, Any]) -> Sequence[int]:
    """The operands that an operation overwrites."""
    positions = (0,) if op in ("Assign", "SpareState") else attributes.get("writes", ())
    return (positions,) if isinstance(positions, int) else positions


class Trace:
    """One run of a function. Each tensor, array and number that it meets becomes an input of the graph.

    A frozen trace is launched again without the function, so there they are constants and bindings instead.
    """

    def __init__(self, uploader: Uploader, is_frozen: bool) -> None:
        self._uploader = uploader
        self.supplied: dict[str, _native.Handle | _native.Host] = {}
        """The values of the inputs, other than of those that were declared with `input`."""
        self.written_tensors: list[TensorBase] = []
        """The tensors from outside that the function overwrites."""
        self.scalar_arguments: set[Resident] = set()
        """What the arguments hold that NumPy would give as scalars."""
        self.sources: dict[int, Any] = {}
        """For a frozen trace, the tensors from outside through which a gradient would flow, by their ids."""
        self._is_frozen = is_frozen
        self._holders: Holders = []
        self._inputs: dict[str, Value] = {}
        self._nodes: list[Node] = []
        self._names: set[str] = set()
        self._captured: dict[_native.Handle, Value] = {}
        self._stale: list[tuple[weakref.ref[TensorBase], _native.Handle]] = []
        # For each input, the node that last overwrote it, and those that have read it since.
        self._writer: dict[str, str] = {}
        self._readers: dict[str, list[str]] = {}

    @property
    def states(self) -> list[str]:
        """The inputs that are overwritten."""
        return list(self._writer)

    def input(self, name: str, dtype: str, shape: tuple[int, ...]) -> Value:
        value = Value(self._holders, self._fresh(name), dtype, shape)
        self._inputs[value.name] = value
        self._readers[value.name] = []
        return value

    def capture(self, handle: _native.Handle, name: str = "captured") -> Value:
        if handle not in self._captured:
            value = self._captured[handle] = self.input(name, handle.dtype, handle.shape)
            self.supplied[value.name] = handle
        return self._captured[handle]

    def has_captured(self, held: Resident) -> bool:
        return held in self._captured

    def is_input(self, operand: Resident) -> bool:
        return not isinstance(operand, Value) or self._inputs.get(operand.name) is operand

    def record(self, op: str, operands: Sequence[Operand | None], attributes: dict[str, Any]) -> Value:
        return self.record_all(op, 1, operands, attributes, None)[0]

    def record_all(
        self, op: str, count: int, operands: Sequence[Operand | None], attributes: dict[str, Any], label: str | None
    ) -> list[Value]:
        """Records an operation that has `count` results."""
        values = [None if operand is None else self.value_of(operand) for operand in operands]
        name = self._fresh(label or op.lower())
        inputs = [value.name if value else "" for value in values]
        kinds = _results_of((name, op, inputs, [], attributes), count, values)
        written = [inputs[position] for position in written_positions(op, attributes)]
        node = name, op, inputs, self._order(name, inputs, written), with_results(attributes, name, count)
        self._nodes.append(node)
        return [Value(self._holders, result, *kind) for result, kind in zip(result_names(node), kinds, strict=True)]

    def _order(self, node: str, inputs: list[str], written: list[str]) -> list[str]:
        """The nodes to wait for, so that state is read and written in the function's order."""
        states = [name for name in dict.fromkeys(inputs) if name in self._inputs]
        after = [self._writer[name] for name in states if name in self._writer]
        for name in states:
            if name in written:
                after += self._readers[name]
                self._writer[name] = node
                self._readers[name] = []
            else:
                self._readers[name].append(node)
        return list(dict.fromkeys(after))

    def value_of(self, operand: Operand) -> Value:
        if isinstance(operand, np.ndarray):
            return self._array(operand)
        if isinstance(operand, _native.Handle):
            return self.capture(operand)
        if isinstance(operand, Stale) or operand.holders is not self._holders:
            raise has_no_values(operand)
        return operand

    def _array(self, array: Array) -> Value:
        """The values are taken at once, since the function may change the array before it returns."""
        dtype = dtype_of(array)
        literal = literal_of(array)
        if not self._is_frozen:
            value = self.input("constant", dtype, array.shape)
            self.supplied[value.name] = literal or self._uploader.to_queue(array)
        elif literal is None:
            value = self.capture(self._uploader.upload(array))
        else:
            return self.constant(array)
        value.literal = literal
        return value

    def constant(self, array: Array) -> Value:
        """Writes a small array into the graph, so that other values make another graph."""
        value = Value(self._holders, self._fresh("constant"), dtype_of(array), array.shape)
        value.literal = snapshot(array)
        self._nodes.append((value.name, "Constant", [], [], {"value": value.literal}))
        return value

    def note_sources(self, sources: Iterable[Any]) -> None:
        """The tensors themselves are kept, since any of them may come to require a gradient later."""
        if not self._is_frozen or _autograd.is_disabled():
            return
        for source in sources:
            if is_torch(source) or isinstance(getattr(source, "_held", None), _native.Handle):
                self.sources[id(source)] = source

    def note_write(self, tensor: TensorBase) -> None:
        if isinstance(tensor._held, _native.Handle):
            self.written_tensors.append(tensor)

    def note_stale(self, view: TensorBase) -> None:
        if isinstance(view._held, _native.Handle):
            self._stale.append((weakref.ref(view), view._held))

    def restore_views(self) -> None:
        """Gives the views from outside their values back, for a trace whose writes are not carried out."""
        for reference, handle in self._stale:
            if (view := reference()) is not None:
                view._held = handle

    def live_tensors(self) -> list[TensorBase]:
        """The tensors that were made in the trace, and that something still refers to."""
        tensors = [reference() for reference in self._holders]
        return [tensor for tensor in tensors if tensor is not None and isinstance(tensor._held, Value)]

    def outputs(self, results: Sequence[Operand]) -> list[str]:
        """Names a node of its own for each result."""
        names: dict[str, None] = {}
        for result in results:
            value = self.value_of(result)
            if value.name in self._inputs or value.name in names:
                value = self.record("Identity", [value], {})
            names[value.name] = None
        return list(names)

    def key(self, outputs: list[str]) -> Hashable:
        """The key is equal for traces that make the same graph. It is text, since 1 equals 1.0 and 0.0 equals -0.0."""
        return self._uploader, repr((self._declarations(), self._nodes, outputs))

    def create_graph(self, outputs: list[str]) -> _native.Graph:
        if not outputs and not self._writer:
            raise GraphError("the function returns no tensor and changes none; return its result")
        bound = {value.name: handle for handle, value in self._captured.items()} if self._is_frozen else {}
        return self._uploader.lease.create_graph(self._declarations(), self._nodes, outputs, bound)

    def _declarations(self) -> list[tuple[str, str, tuple[int, ...]]]:
        return [(value.name, value.dtype, value.shape) for value in self._inputs.values()]

    def _fresh(self, wanted: str) -> str:
        name = wanted
        number = len(self._names)
        while name in self._names:
            name = f"{wanted}_{number}"
            number += 1
        self._names.add(name)
        return name


def _results_of(node: Node, count: int, operands: list[Value | None]) -> list[tuple[str, tuple[int, ...]]]:
    """The type and shape of each of a node's results, by the server's own rules."""
    name, op, inputs, _, attributes = node
    key = op, tuple([value and (value.dtype, value.shape) for value in operands]), repr(attributes)
    results = _results.get(key)
    if results is not None:
        return results
    node = name, op, inputs, [], with_results(attributes, name, count)
    names = result_names(node)
    distinct = [value for value in dict.fromkeys(operands) if value]
    try:
        return _results.put(key, _native.results_of([(v.name, v.dtype, v.shape, None) for v in distinct], node, names))
    except RequestError:
        if not any(value.literal for value in distinct):
            raise
    # An operand's values may decide the shape, and then the result is not one to keep.
    return _native.results_of([(v.name, v.dtype, v.shape, v.literal) for v in distinct], node, names)
