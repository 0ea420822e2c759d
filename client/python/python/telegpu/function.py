"""Python functions as cached graphs."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from . import _native, _trees
from ._arrays import first_torch, in_kind, lend, receive
from ._cache import Cache
from ._session import Session
from ._trace import Operand, Trace, current, dtype_of, refuse_while_tracing
from .errors import GraphError, RequestError
from .inspection import Inspection
from .tensor import Tensor, is_array, operand_of

if TYPE_CHECKING:
    from .client import Client

R = TypeVar("R")
_CACHED_GRAPHS = 64


class _Traced(NamedTuple):
    graph: _native.Graph
    inputs: list[str]
    result: _trees.Tree

    def queue(self, session: Session, operands: Sequence[_native.Handle | _native.Host]) -> Any:
        handles = self.graph.queue(dict(zip(self.inputs, operands, strict=True)), None, 1)
        if self.result is None:
            return Tensor(session, handles[0])
        return _trees.unflatten(self.result, (Tensor(session, handle) for handle in handles))


class Function(Generic[R]):
    """A function of tensors that runs as one graph. `telegpu.graph` and `Client.graph` make one."""

    def __init__(self, function: Callable[..., R], client: Client | None = None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._client = function, client
        self._graphs: Cache[_Traced] = Cache(_CACHED_GRAPHS)

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        """With a `Tensor` among the arguments, or no array at all, it only queues the graph, and gives tensors.

        With arrays alone, it waits, and gives arrays.
        """
        if current.trace is not None:
            return self._inline(current.trace, args, kwargs)
        # The usual call, of tensors alone that have been seen before, skips the general way's microseconds.
        held = [value._held for value in args if type(value) is Tensor and type(value._held) is _native.Handle]
        if held and len(held) == len(args) and not kwargs:
            session = args[0]._session
            known = self._graphs.get((session, None, *[(each.dtype, each.shape) for each in held]))
            if known is not None and not known.graph.was_refused:
                return cast("R", known.queue(session, held))
        session, traced, leaves, operands, stays = self._prepare(args, kwargs)
        if stays:
            return cast("R", traced.queue(session, [session.to_queue(operand) for operand in operands]))
        received, _ = traced.graph.run(_lent(session, traced, operands), None, 1)
        arrays = (in_kind(receive(values), first_torch(leaves)) for _, values in received)
        return cast("R", _trees.unflatten(traced.result, arrays))

    def inspect(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Describes the graph for these arguments, without running it."""
        return self._inspect(args, kwargs, False)

    def profile(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """The same, with each node run and timed by itself. No tensor changes."""
        return self._inspect(args, kwargs, True)

    def clear_cache(self) -> None:
        """Frees its graphs. The next call traces the function again, and sees what it refers to afresh."""
        self._graphs.clear()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any], profile: bool) -> Inspection:
        refuse_while_tracing("inspect a graph")
        session, traced, _, operands, _ = self._prepare(args, kwargs)
        return Inspection(traced.graph.inspect(_lent(session, traced, operands), {}, profile))

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Session, _Traced, list[Any], list[Operand], bool]:
        tensors = leaves = [value for value in args if type(value) is Tensor]
        tree = None
        if kwargs or len(leaves) < len(args):
            tree, leaves = _trees.flatten((args, kwargs), is_array)
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if tensors:
            session = tensors[0]._session
        elif self._client is not None:
            session = self._client._session
        else:
            raise RequestError("no argument is on a device; pass a tensor, or decorate the function with @gpu.graph")
        operands = [operand_of(leaf) for leaf in leaves]
        key = session, tree, *[(dtype_of(operand), operand.shape) for operand in operands]
        try:
            traced = self._graphs.get(key)
        except TypeError as error:
            raise GraphError(
                f"arguments that are not arrays pick the graph, so they must be hashable: {error}"
            ) from None
        if traced is None or traced.graph.was_refused:
            traced = self._graphs.put(key, self._trace(session, args, kwargs, operands))
        return session, traced, leaves, operands, bool(tensors) or not leaves

    def _trace(self, session: Session, args: tuple[Any, ...], kwargs: dict[str, Any], given: list[Operand]) -> _Traced:
        trace, names = Trace(session), []
        for name, value in [*zip(self._parameters(len(args)), args, strict=False), *kwargs.items()]:
            names += [name] * len(_trees.flatten(value, is_array)[1])
        inputs = [trace.input(name, dtype_of(each), each.shape) for name, each in zip(names, given, strict=True)]
        stand_ins = (Tensor(session, value) for value in inputs)
        args, kwargs = _trees.unflatten(_trees.flatten((args, kwargs), is_array)[0], stand_ins)
        try:
            current.trace = trace
            result, results = _trees.flatten(self._function(*args, **kwargs), _is_result)
        finally:
            current.trace = None
        graph = trace.finish([trace.value_of(operand_of(each)) for each in results])
        return _Traced(graph, [value.name for value in inputs], result)

    def _inline(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        """Within another graph function, its nodes become part of that graph."""
        tree, leaves = _trees.flatten((args, kwargs), is_array)
        tensors = (
            leaf
            if isinstance(leaf, Tensor)
            else Tensor(trace.session, trace.record("Identity", [operand_of(leaf)], {}))
            for leaf in leaves
        )
        args, kwargs = _trees.unflatten(tree, tensors)
        return self._function(*args, **kwargs)

    def _parameters(self, count: int) -> list[str]:
        try:
            names = list(inspect.signature(self._function).parameters)
        except ValueError:
            names = []
        return names + ["input"] * count


def _is_result(value: object) -> bool:
    is_plain = value is None or isinstance(value, dict | bool | int | float | str) or type(value) in (tuple, list)
    if not (is_array(value) or is_plain or hasattr(value, "_make")):
        raise GraphError(f"the function returns a {type(value).__name__}; return tensors, in tuples, lists or dicts")
    return is_array(value)


def _lent(session: Session, traced: _Traced, operands: list[Operand]) -> dict[str, _native.Handle | _native.Host]:
    return {
        name: lend(operand) if isinstance(operand, np.ndarray) else session.to_queue(operand)
        for name, operand in zip(traced.inputs, operands, strict=True)
    }


def graph(function: Callable[..., R]) -> Function[R]:
    """Decorates a function of tensors, so that each call is one launch of a cached graph.

    The function itself runs once for each set of types and shapes, on tensors that have no values. Arguments may be
    nested in tuples, lists and dicts. Those that are not arrays, Python's numbers too, are part of the graph, so pass
    ``np.float32(x)`` for a number that changes. Tensors that the function refers to are bound, and it sees
    what is later assigned to them. ``+=`` and `Tensor.assign` update a tensor in place.
    """
    return Function(function)
