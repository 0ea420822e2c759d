"""Python functions as cached graphs."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast, overload

from . import _autograd, _native, _trees, _views
from ._arrays import in_kind, receive
from ._cache import Cache
from ._errors import Error, GraphError, RequestError
from ._inspection import Inspection
from ._recording import Arguments, Recording, split_result, split_tensors
from ._session import Session, current, refuse_while_tracing
from ._tensor import Tensor, is_array, operand_of, session_of
from ._trace import Trace
from ._values import Operand, TensorBase, dtype_of

R = TypeVar("R")
_CACHED_GRAPHS = 64


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tree: _trees.Tree
    leaves: list[Any]
    """The tensors and arrays among the arguments."""
    session: Session
    gives_tensors: bool


class _Frozen(NamedTuple):
    """What one run of a frozen function did, to be done again with other arguments."""

    graph: _native.Graph
    inputs: list[str]
    result: _trees.Tree
    written_arguments: list[int]
    written_tensors: list[TensorBase]
    views: list[TensorBase]
    """The would-be views that the function refers to. They lose their values when their bases are written."""
    is_pure: bool
    """The three lists above are empty, so a call has nothing to do but launch the graph."""
    sources: list[Any]
    """The tensors that the function refers to, PyTorch's included. Any of them may require a gradient at a call."""
    scalars: list[int]
    """The positions of the results that NumPy would give as scalars."""

    def queue(self, session: Session, operands: Sequence[Any], sources: Sequence[Any]) -> Any:
        handles = self.graph.queue(dict(zip(self.inputs, operands, strict=True)), None, 1)
        tensors = [Tensor(session, handle, sources) for handle in handles]
        for at in self.scalars:
            _views.mark_scalar(tensors[at])
        return tensors[0] if self.result is None else _trees.unflatten(self.result, iter(tensors))


class Function(Generic[R]):
    """A function of tensors that runs as one graph. `telegpu.graph` and `Client.graph` make one."""

    def __init__(
        self, function: Callable[..., R], default_session: Callable[[], Session] | None = None, frozen: bool = False
    ) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._default_session = default_session
        self._is_frozen = frozen
        self._graphs: Cache[_native.Graph] = Cache(_CACHED_GRAPHS)
        self._frozen: Cache[_Frozen] = Cache(_CACHED_GRAPHS)
        try:
            self._parameters = list(inspect.signature(function).parameters)
        except ValueError:
            self._parameters = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        """With a `Tensor` among the arguments, or no array at all, it only queues the graph, and gives tensors.

        With arrays alone, it waits, and gives arrays.
        """
        if current.trace is not None:
            return cast("R", self._inline(current.trace, args, kwargs))
        if not self._is_frozen:
            return cast("R", self._record_and_launch(self._describe(args, kwargs)))
        # The usual call, of tensors alone that have been seen before, skips the general way's microseconds.
        held = [value._held for value in args if type(value) is Tensor and type(value._held) is _native.Handle]
        if held and len(held) == len(args) and not kwargs:
            session = args[0]._session
            signature = [(each.dtype, each.shape) for each in held]
            known = self._frozen.get((session, None, _autograd.is_disabled(), *signature))
            if known is not None and known.is_pure and not known.graph.was_refused:
                return cast("R", known.queue(session, held, [*args, *_markers(known.sources)]))
        return cast("R", self._replay(self._describe(args, kwargs)))

    def inspect(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Describes the graph for these arguments. The function's Python runs, but no tensor is updated in place."""
        return self._inspect(args, kwargs, False)

    def profile(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Describes the graph as `inspect` does, with each node run and timed by itself."""
        return self._inspect(args, kwargs, True)

    def clear_cache(self) -> None:
        """Frees its graphs. A frozen function runs again at the next call, and sees what it refers to afresh."""
        self._graphs.clear()
        self._frozen.clear()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        tensors = leaves = [value for value in args if type(value) is Tensor]
        tree = None
        if kwargs or len(leaves) < len(args):
            tree, leaves = _trees.flatten((args, kwargs), is_array)
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if tensors:
            session = tensors[0]._session
        elif self._default_session is not None:
            session = self._default_session()
        else:
            raise RequestError("no argument is on a device; pass a tensor, or decorate the function with @gpu.graph")
        return _Call(args, kwargs, tree, leaves, session, bool(tensors) or not leaves)

    def _run_python(self, stand_in: Callable[[str, Any], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = self._parameters + ["input"] * len(args)
        return Arguments(stand_in, self._is_frozen).call(self._function, names, args, kwargs)

    def _inline(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Within another graph function, its nodes become part of that graph."""

        def stand_in(name: str, value: Any) -> Tensor:
            if isinstance(value, Tensor):
                return value
            return Tensor(session_of(()), trace.record("Identity", [operand_of(value)], {}), [value])

        return self._run_python(stand_in, args, kwargs)

    def _inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any], profile: bool) -> Inspection:
        refuse_while_tracing("inspect a graph")
        call = self._describe(args, kwargs)
        session = call.session
        if self._is_frozen:
            frozen, operands = self._freeze(call)
            inputs = dict(zip(frozen.inputs, map(session.to_run, operands), strict=True))
            return Inspection(frozen.graph.inspect(inputs, {}, profile))

        recording, result = self._record(call, updates=False)
        trace = recording.trace
        graph = self._graph_of(trace, [tensor._held for tensor in trace.live_tensors()])
        del result
        # What the function keeps, as in `self.w = self.w - x`, needs its values all the same.
        self._queue(recording, updates=False)
        return Inspection(graph.inspect(_inputs(recording, session.to_run), {}, profile))

    def _record(self, call: _Call, updates: bool = True) -> tuple[Recording, Any]:
        """Runs the function's Python. Unless it `updates`, the caller leaves out the writes to tensors from outside."""
        recording = Recording(call.session, Trace(call.session, is_frozen=False), copies_tensors=False)
        try:
            with recording.active():
                return recording, self._run_python(recording.stand_in, call.args, call.kwargs)
        except BaseException:
            # What it did before it raised takes effect, as it would without the decorator.
            with contextlib.suppress(Error):
                self._queue(recording, updates)
            raise
        finally:
            if not updates:
                recording.trace.restore_views()

    def _record_and_launch(self, call: _Call) -> Any:
        recording, result = self._record(call)
        if call.gives_tensors:
            self._queue(recording)
            return result

        trace = recording.trace
        try:
            tree, leaves = split_tensors(result)
        except GraphError:
            self._queue(recording)
            raise
        # Operands take the place of the results' tensors, so that a tensor stays alive only if the function kept it.
        operands = [operand_of(leaf) for leaf in leaves]
        sources = [*call.leaves, *_markers(leaves)]
        del result, leaves
        if not operands or trace.live_tensors():
            returned = [Tensor(call.session, trace.value_of(operand)) for operand in operands]
            self._queue(recording)
            arrays = [tensor.numpy() for tensor in returned]
        else:
            received, _ = self._graph_of(trace, operands).run(_inputs(recording, call.session.to_run), None, 1)
            arrays = [receive(values) for _, values in received]
        return _trees.unflatten(tree, (in_kind(array, sources) for array in arrays))

    def _queue(self, recording: Recording, updates: bool = True) -> None:
        """Launches what was recorded, and gives its values to each tensor of the trace that is still in use."""
        trace = recording.trace
        session = recording.session
        tensors = cast("list[Tensor]", trace.live_tensors())
        if not tensors and not (updates and trace.states):
            return
        graph = self._graph_of(trace, [tensor._held for tensor in tensors])
        inputs = _inputs(recording, session.to_queue)
        if not updates:
            for name in trace.states:
                inputs[name] = session.to_queue(session.apply("Identity", [cast("_native.Handle", inputs[name])]))
        for tensor, handle in zip(tensors, graph.queue(inputs, None, 1), strict=True):
            tensor._session = session
            tensor._held = handle

    def _graph_of(self, trace: Trace, results: Sequence[Operand]) -> _native.Graph:
        outputs = trace.outputs(results)
        key = trace.key(outputs)
        graph = self._graphs.get(key)
        if graph is None or graph.was_refused:
            graph = self._graphs.put(key, trace.create_graph(outputs))
        return graph

    def _replay(self, call: _Call) -> Any:
        session = call.session
        frozen, operands = self._freeze(call)
        written: list[Any] = [*frozen.written_tensors, *(call.leaves[at] for at in frozen.written_arguments)]
        for tensor in written:
            if not isinstance(tensor, Tensor):
                raise _views.host_state("an argument of the graph function")
            _views.check_writable(tensor)
        if any(_views.is_scalar(call.leaves[at]) for at in frozen.written_arguments):
            raise _views.scalar_state()
        _views.check_readable([*frozen.views, *call.leaves], written)
        sources = [*call.leaves, *_markers(frozen.sources)]
        if call.gives_tensors:
            result = frozen.queue(session, [session.to_queue(operand) for operand in operands], sources)
        else:
            received, _ = frozen.graph.run(
                dict(zip(frozen.inputs, map(session.to_run, operands), strict=True)), None, 1
            )
            result = _trees.unflatten(frozen.result, (in_kind(receive(values), sources) for _, values in received))
        for tensor in written:
            tensor._note_write(sources)
        return result

    def _freeze(self, call: _Call) -> tuple[_Frozen, list[Operand]]:
        """Finds or makes the graph for these types, shapes and plain values. It comes with the arguments' operands."""
        operands = [operand_of(leaf) for leaf in call.leaves]
        signature = [(dtype_of(operand), operand.shape) for operand in operands]
        # A run under `no_grad()` does not show what depends on a gradient, so it cannot stand for one outside it.
        key: Hashable = call.session, call.tree, _autograd.is_disabled(), *signature
        try:
            frozen = self._frozen.get(key)
        except TypeError as error:
            raise GraphError(
                f"a frozen function's arguments that are not arrays pick the graph, so they must be hashable: {error}"
            ) from None
        if frozen is None or frozen.graph.was_refused:
            frozen = self._frozen.put(key, self._trace_frozen(call))
        return frozen, operands

    def _trace_frozen(self, call: _Call) -> _Frozen:
        trace = Trace(call.session, is_frozen=True)
        recording = Recording(call.session, trace, copies_tensors=True)
        try:
            with recording.active():
                tree, leaves = split_result(self._run_python(recording.stand_in, call.args, call.kwargs))
        finally:
            trace.restore_views()
        outputs = trace.outputs([operand_of(leaf) for leaf in leaves])
        trace.note_sources(leaves)
        scalars = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and _views.is_scalar(leaf)]
        del leaves
        if trace.live_tensors():
            # A cycle of garbage may be all that holds them.
            gc.collect()
        if trace.live_tensors():
            raise GraphError(
                "a frozen function cannot keep a tensor that it makes, as in `self.w = self.w - x`, since its Python "
                "does not run again; update the tensor in place, return it, or leave out frozen=True"
            )
        inputs = list(recording.given)
        written = [at for at, name in enumerate(inputs) if name in trace.states]
        views = _views.captured_by(trace)
        is_pure = not (trace.states or views)
        sources = list(trace.sources.values())
        graph = trace.create_graph(outputs)
        return _Frozen(graph, inputs, tree, written, trace.written_tensors, views, is_pure, sources, scalars)


def _markers(results: list[Any]) -> list[Any]:
    """Stands for the results among the sources of other values, without keeping them alive."""
    return [_autograd.TRACKED] if _autograd.tracked(results) else []


def _inputs(
    recording: Recording, send: Callable[[Operand], _native.Handle | _native.Host]
) -> dict[str, _native.Handle | _native.Host]:
    return {name: send(operand) for name, operand in recording.given.items()} | recording.trace.supplied


@overload
def graph(function: Callable[..., R], *, frozen: bool = False) -> Function[R]: ...


@overload
def graph(*, frozen: bool = False) -> Callable[[Callable[..., R]], Function[R]]: ...


def graph(function: Callable[..., R] | None = None, *, frozen: bool = False) -> Any:
    """Decorates a function of tensors, so that each call is one launch of a cached graph.

    The function runs at each call, and its operations are written down rather than queued. It gives what it would give
    undecorated, but it cannot read a tensor's values. Numbers and arrays are inputs, so new values need no new graph.

    Args:
        frozen: Runs the function only once for each set of types, shapes and arguments that are not arrays. Whatever
            else it reads is fixed from then on, except for the values of tensors.
    """
    decorate = functools.partial(Function, frozen=frozen)
    return decorate if function is None else decorate(function)
