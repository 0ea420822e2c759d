"""ONNX models and graph files on the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from . import _dtypes, _native
from ._arrays import Array, Operand, as_array, in_kind, receive
from ._errors import RequestError, _host_state
from ._inspection import Inspection
from ._session import Session, refuse_while_tracing
from ._tensor import Tensor
from ._writes import overwritten

T = TypeVar("T")
_Sent: TypeAlias = _native.Handle | _native.Host


class Spec(NamedTuple):
    """A type and a shape. A dimension that is not a number takes any extent."""

    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


class Outputs(dict[str, Any]):
    """Arrays by name. `device_time` is in seconds."""

    __slots__ = ("device_time",)
    device_time: float


def by_name(names: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise RequestError(f"{len(args)} inputs were given, and these are all: {', '.join(map(repr, names))}")
    given = dict(zip(names, args, strict=False))
    for name in given.keys() & named.keys():
        raise RequestError(f"input {name!r} is given both by position and by name; keep one")
    return {**given, **named}


def input_array(name: str, value: Any, dtypes: Mapping[str, str]) -> Array:
    try:
        return as_array(value, dtypes.get(name))
    except RequestError as error:
        raise type(error)(f"input {name!r}: {error}") from None


def outputs_of(reply: tuple[list[tuple[str, Any]], float], inputs: Mapping[str, Any]) -> Outputs:
    outputs = Outputs()
    received, outputs.device_time = reply
    if received:
        outputs.update({name: in_kind(receive(values), inputs.values()) for name, values in received})
    return outputs


class Graph:
    """A graph with its weights, from `Client.load`. It is freed when nothing refers to it.

    Arrays are converted to the types that it declares, if that does no more than round them.

    Attributes:
        inputs: What each launch supplies, in order.
        outputs: The names of its results.
    """

    def __init__(self, session: Session, native: _native.Graph) -> None:
        self._session = session
        self._native = native
        self._dtypes = {name: dtype for name, dtype, _ in native.inputs}
        self.inputs = {name: Spec(_dtypes.NUMPY[dtype], tuple(shape)) for name, dtype, shape in native.inputs}
        self.outputs = native.outputs
        self._states = native.states

    def __call__(self, /, *args: Any, **named: Any) -> dict[str, Any]:
        """Takes inputs by position or name. With a `Tensor` among them it does as `queue`, and else as `run`."""
        inputs = by_name(list(self.inputs), args, named)
        return self.queue(inputs) if any(isinstance(value, Tensor) for value in inputs.values()) else self.run(inputs)

    def run(self, inputs: Mapping[str, Any], *, out: Mapping[str, Tensor] | None = None, repeat: int = 1) -> Outputs:
        """Launches the graph `repeat` times, and waits. Ctrl-C withdraws the runs that have not begun.

        The outputs that `out` names overwrite those tensors. The others come back, as PyTorch tensors if an input is one.
        """
        return outputs_of(self._launch(self._native.run, self._session.to_run, inputs, out, repeat), inputs)

    def queue(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Tensor] | None = None, repeat: int = 1
    ) -> dict[str, Tensor]:
        """Launches the graph without waiting. The outputs that `out` does not name stay on the device, in new tensors."""
        session = self._session
        handles = self._launch(self._native.queue, session.to_queue, inputs, out, repeat)
        names = [name for name in self.outputs if name not in (out or ())]
        return {name: Tensor(session, handle, inputs.values()) for name, handle in zip(names, handles, strict=True)}

    def inspect(
        self, inputs: Mapping[str, Any] | None = None, *, dims: Mapping[str, int] | None = None, profile: bool = False
    ) -> Inspection:
        """Describes it for these inputs. A dimension that neither they nor `dims` decide is 1.

        With `profile`, each node is also run and timed. No tensor changes.
        """
        operands = self._operands(inputs or {}, self._session.to_run)
        return Inspection(self._native.inspect(operands, dict(dims or {}), profile))

    def __repr__(self) -> str:
        return f"<telegpu.Graph ({', '.join(self.inputs)}) -> ({', '.join(self.outputs)}) on {self._session.device}>"

    def _launch(
        self,
        launch: Callable[[dict[str, _Sent], dict[str, _native.Handle] | None, int], T],
        send: Callable[[Operand], _Sent],
        inputs: Mapping[str, Any],
        out: Mapping[str, Tensor] | None,
        repeat: int,
    ) -> T:
        operands = self._operands(inputs, send)
        if not out and not self._states:
            return launch(operands, None, _count(repeat))
        targets = dict(out or {})
        if not all(isinstance(target, Tensor) for target in targets.values()):
            raise RequestError("out maps outputs' names to tensors on the device; make them with gpu.zeros()")
        states = [name for name in self._states if name in inputs]
        for name in states:
            if not isinstance(inputs[name], Tensor):
                raise _host_state(f"input {name!r}")
        with overwritten([*(inputs[name] for name in states), *targets.values()], inputs.values()) as wholes:
            operands.update(zip(states, wholes, strict=False))
            return launch(operands, dict(zip(targets, wholes[len(states) :], strict=True)) or None, _count(repeat))

    def _operands(self, inputs: Mapping[str, Any], send: Callable[[Operand], _Sent]) -> dict[str, _Sent]:
        refuse_while_tracing("launch another graph")
        return {
            name: value._held if isinstance(value, Tensor) else send(input_array(name, value, self._dtypes))
            for name, value in inputs.items()
        }


def _count(repeat: int) -> int:
    if not hasattr(repeat, "__index__") or not 0 < repeat < 1 << 32:
        raise RequestError(f"repeat is {repeat!r}; it must be a whole number from 1 to {(1 << 32) - 1}")
    return repeat
