"""Python functions as cached graphs."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast, overload

from . import _autograd, _native, _trees
from ._arguments import Arguments, array_argument_write, split_result, split_tensors
from ._arrays import Operand, dtype_of, in_kind, receive
from ._cache import Cache
from ._errors import Error, GraphError, RequestError, _scalar_state
from ._inspection import Inspection
from ._session import Session, Trace, current, refuse_while_tracing
from ._tensor import Tensor, is_array, operand_of

R = TypeVar("R")
_CACHED_SIGNATURES = 64


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tree: _trees.Tree
    leaves: list[Any]
    """The tensors and arrays among the arguments."""
    session: Session
    gives_tensors: bool

    def send(self, operand: Operand) -> _native.Handle | _native.Host:
        return self.session.to_queue(operand) if self.gives_tensors else self.session.to_run(operand)

    def fetch(self, tree: _trees.Tree, results: Sequence[_native.Handle], sources: Sequence[Any]) -> Any:
        """Waits for the launch even if it has no results, since the arrays are sent from where they lie."""
        lease = self.session.lease
        if not results:
            lease.synchronize()
        return _trees.unflatten(tree, (in_kind(receive(values), sources) for values in lease.download(results)))


class _Frozen(NamedTuple):
    """What one run of a frozen function did, to be done again with other arguments."""

    function: _native.Frozen
    result: _trees.Tree
    written_arguments: list[int]
    written_tensors: list[Tensor]
    sources: list[Any]
    """The tensors that the function refers to, PyTorch's included. Any of them may require a gradient at a call."""
    scalars: list[bool]
    """For each result, whether NumPy would give it as a scalar."""

    def tensors(self, session: Session, results: list[_native.Handle], sources: Sequence[Any]) -> Any:
        if self.result is None:
            return Tensor(session, results[0], sources, self.scalars[0])
        pairs = zip(results, self.scalars, strict=True)
        return _trees.unflatten(self.result, (Tensor(session, held, sources, is_scalar) for held, is_scalar in pairs))


class Function(Generic[R]):
    """A function of tensors that runs as one graph. `telegpu.graph` and `Client.graph` make one."""

    def __init__(
        self, function: Callable[..., R], default_session: Callable[[], Session] | None = None, frozen: bool = False
    ) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._default_session = default_session
        self._is_frozen = frozen
        self._frozen: Cache[_Frozen] = Cache(_CACHED_SIGNATURES)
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
        held = [value._held for value in args if type(value) is Tensor]
        if held and len(held) == len(args) and not kwargs:
            session = args[0]._session
            signature = [(each.dtype, each.shape, each.is_contiguous) for each in held]
            known = self._frozen.get((session, None, _autograd.is_disabled(), *signature))
            if known is not None and not known.written_arguments and not known.written_tensors:
                return cast("R", known.tensors(session, known.function.launch(held), [*args, *_markers(known.sources)]))
        return cast("R", self._replay(self._describe(args, kwargs)))

    def inspect(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Describes the graph for these arguments. The function's Python runs, but no tensor is updated in place."""
        return self._inspect(args, kwargs, False)

    def profile(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Describes the graph as `inspect` does, with each node run and timed by itself."""
        return self._inspect(args, kwargs, True)

    def clear_cache(self) -> None:
        """Makes a frozen function let go of what it refers to. It runs again at the next call, and sees that afresh."""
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
            return Tensor(trace.session, trace.session.copy(operand_of(value)), [value])

        return self._run_python(stand_in, args, kwargs)

    def _inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any], profile: bool) -> Inspection:
        refuse_while_tracing("inspect a graph")
        call = self._describe(args, kwargs)
        if self._is_frozen:
            frozen, operands = self._freeze(call)
            return Inspection(frozen.function.inspect(list(map(call.send, operands)), profile))
        trace = Trace(call.session, is_frozen=False)
        with _keeping_effects(call, trace, updates=False):
            result = self._record(call, trace)
        recorded = trace.tape.finish()
        del result
        # What the function keeps, as in `self.w = self.w - x`, needs its values all the same.
        recorded.launch(False)
        return Inspection(recorded.inspect(profile))

    def _record(self, call: _Call, trace: Trace) -> Any:
        def stand_in(name: str, value: Any) -> Tensor:
            held = trace.tape.argument(name, call.send(operand_of(value)))
            if not isinstance(value, Tensor):
                return Tensor(call.session, held, [value])
            if value._is_scalar:
                trace.scalar_arguments.add(value._held)
            return value

        return self._run_python(stand_in, call.args, call.kwargs)

    def _record_and_launch(self, call: _Call) -> Any:
        trace = Trace(call.session, is_frozen=False)
        with _keeping_effects(call, trace, updates=True):
            result = self._record(call, trace)
            if not call.gives_tensors:
                tree, leaves = split_tensors(result)
                # A view is copied here, since that would otherwise take a launch of its own.
                wholes = [leaf._held if leaf._held.is_whole else call.session.copy(leaf._held) for leaf in leaves]
                sources = [*call.leaves, *_markers(leaves)]
                del result, leaves
        trace.tape.finish().launch(True)
        return result if call.gives_tensors else call.fetch(tree, wholes, sources)

    def _replay(self, call: _Call) -> Any:
        frozen, operands = self._freeze(call)
        written = [call.leaves[at] for at in frozen.written_arguments]
        for tensor in written:
            if not isinstance(tensor, Tensor):
                raise array_argument_write()
            if tensor._is_scalar:
                raise _scalar_state()
            tensor._prepare_write()
        sources = [*call.leaves, *_markers(frozen.sources)]
        results = frozen.function.launch(list(map(call.send, operands)))
        for tensor in [*written, *frozen.written_tensors]:
            tensor._note_write(sources)
        if call.gives_tensors:
            return frozen.tensors(call.session, results, sources)
        return call.fetch(frozen.result, results, sources)

    def _freeze(self, call: _Call) -> tuple[_Frozen, list[Operand]]:
        """Finds or makes the graph for these types, shapes and plain values. It comes with the arguments' operands."""
        operands = [operand_of(leaf) for leaf in call.leaves]
        signature = [(dtype_of(operand), operand.shape, _is_contiguous(operand)) for operand in operands]
        # A run under `no_grad()` does not show what depends on a gradient, so it cannot stand for one outside it.
        key: Hashable = call.session, call.tree, _autograd.is_disabled(), *signature
        try:
            frozen = self._frozen.get(key)
        except TypeError as error:
            raise GraphError(
                f"a frozen function's arguments that are not arrays pick the graph, so they must be hashable: {error}"
            ) from None
        if frozen is None:
            frozen = self._frozen.put(key, self._trace_frozen(call))
        return frozen, operands

    def _trace_frozen(self, call: _Call) -> _Frozen:
        session = call.session
        trace = Trace(session, is_frozen=True)

        def stand_in(name: str, value: Any) -> Tensor:
            operand = operand_of(value)
            held = trace.tape.parameter(name, dtype_of(operand), operand.shape)
            if not _is_contiguous(operand):
                trace.rearranged.add(held)
            # It has no sources, since each call looks at its own arguments for a gradient.
            return Tensor(session, held)

        with trace.active():
            tree, leaves = split_result(self._run_python(stand_in, call.args, call.kwargs))
            trace.tape.results([session.to_queue(operand_of(leaf)) for leaf in leaves])
        trace.note_sources(leaves)
        trace.rearranged.clear()
        scalars = [isinstance(leaf, Tensor) and leaf._is_scalar for leaf in leaves]
        del leaves
        if trace.tape.has_live_arrays():
            # A cycle of garbage may be all that holds them.
            gc.collect()
        if trace.tape.has_live_arrays():
            raise GraphError(
                "a frozen function cannot keep a tensor that it makes, as in `self.w = self.w - x`, since its Python "
                "does not run again; update the tensor in place, return it, or leave out frozen=True"
            )
        function = trace.tape.freeze()
        written = list(trace.written.values())
        return _Frozen(function, tree, function.written, written, list(trace.sources.values()), scalars)


@contextlib.contextmanager
def _keeping_effects(call: _Call, trace: Trace, updates: bool) -> Iterator[None]:
    """Records the block. If that raises, what it did before takes effect, as it would without the decorator."""
    try:
        with trace.active():
            yield
    except BaseException:
        with contextlib.suppress(Error):
            trace.tape.finish().launch(updates)
            if not call.gives_tensors:
                call.session.lease.synchronize()
        raise


def _is_contiguous(operand: Operand) -> bool:
    """An array counts as contiguous, since no write can reach it."""
    return not isinstance(operand, _native.Handle) or operand.is_contiguous


def _markers(results: list[Any]) -> list[Any]:
    """Stands for the results among the sources of other values, without keeping them alive."""
    return [_autograd.TRACKED] if _autograd.tracked(results) else []


@overload
def graph(function: Callable[..., R], *, frozen: bool = False) -> Function[R]: ...


@overload
def graph(*, frozen: bool = False) -> Callable[[Callable[..., R]], Function[R]]: ...


def graph(function: Callable[..., R] | None = None, *, frozen: bool = False) -> Any:
    """Decorates a function of tensors, so that each call is one launch of a cached graph.

    The function runs at each call, and its operations are recorded apart from all others. It gives what it would give
    undecorated, but it cannot read a tensor's values. Numbers and arrays are inputs, so new values need no new graph.

    Args:
        frozen: Runs the function only once for each set of types, shapes and arguments that are not arrays. Whatever
            else it reads is fixed from then on, except for the values of tensors.
    """
    decorate = functools.partial(Function, frozen=frozen)
    return decorate if function is None else decorate(function)
