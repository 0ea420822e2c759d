"""Runs one of PyTorch's operators.

An operator is traced once for each signature, into a macro. Later calls only copy the macro to the tape, so neither
PyTorch's shape inference nor its decompositions run again.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from .. import _native
from .._arrays import as_array
from .._session import Trace
from .._tensor import Tensor
from ._device import device
from ._lowerings import Lowering, conformed, on_meta
from ._missing import MissingOperator, run_missing
from ._storage import Geometry, held_of, name_of, value_of, watches

_NUMBERS = (bool, int, float)
_VARIABLE_TYPES = ("number", "Optional[number]", "List[number]", "Tensor", "Optional[Tensor]", "float")
# Only these take tensors with axes from the CPU, as their indices.
_TAKES_HOST_INDICES = ("aten::index", "aten::_unsafe_index", "aten::_index_put_impl_")


class _Tracing(threading.local):
    def __init__(self) -> None:
        self.keys: set[bytes] = set()


_tracing = _Tracing()


class Kernel:
    """An operator, with a lowering to the engine's operations, or else a decomposition into other operators.

    For an operator that works in place, that is the one of `functional`, and gives the first argument's new value.
    """

    def __init__(self, op: Any, functional: Any, implementation: Lowering | Callable[..., Any]) -> None:
        self._op = op
        self._functional = functional
        self._implementation = implementation
        parameters = op._schema.arguments
        self._is_in_place = any(result.alias_info for result in op._schema.returns)
        self._writes_a_list = op._schema.name.endswith("_") and not op._schema.returns
        takes_numbers = isinstance(implementation, Lowering) and implementation.takes_numbers
        # These become inputs of the graph, so that a new learning rate makes neither a macro nor a graph.
        self._variables = {
            name: str(each.type)
            for at, each in enumerate(parameters)
            if takes_numbers and str(each.type) in _VARIABLE_TYPES
            for name in (at, each.name)
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        on = device()
        for watch in watches:
            watch.note((args, kwargs))
        try:
            results = on.macros.run(on.session.tape, self, self._variables, torch.get_default_dtype(), args, kwargs)
        except MissingOperator as error:
            return run_missing(self._op, args, kwargs, error)
        if self._is_in_place:
            return args[0]
        if self._writes_a_list:
            # For a single tensor, PyTorch itself notes the write, by which autograd finds a stale value.
            torch.autograd.graph.increment_version(args[0])
        return results

    def trace(self, key: bytes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _native.Macro:
        """Makes the macro for a signature that is new."""
        self._check_devices(args, kwargs)
        trace = Trace(device().session, is_frozen=True)
        with _once(key, self._op), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            metas = tree_map(on_meta, (args, kwargs))
            expected = self._infer(self._op, metas)
            like = expected if self._op is self._functional else self._infer(self._functional, metas)
            if self._is_in_place and not torch.can_cast(like.dtype, args[0].dtype):
                raise RuntimeError(f"result type {like.dtype} can't be cast to the output type {args[0].dtype}")
            leaves, structure = tree_flatten(expected)
            results = [None if leaf is None else Geometry.of(leaf).packed() for leaf in leaves]
            with trace.active():
                self._record(trace, args, kwargs, like, results)
        axes = [each and list(zip(each.shape, each.strides, strict=True)) for each in results]
        nest = _nesting(expected, structure)
        return _native.Macro(trace.tape.freeze(), [] if self._is_in_place else axes, nest, trace.names_line)

    def _infer(self, op: Any, metas: tuple[Any, Any]) -> Any:
        """PyTorch checks the arguments, and gives the results' types, shapes and strides."""
        if not op._schema.returns:
            return None
        try:
            return op(*metas[0], **metas[1])
        except NotImplementedError as error:
            if self._is_in_place and "Meta" in str(error):
                return metas[0][0]
            raise MissingOperator(op) from error

    def _record(self, trace: Trace, args: Any, kwargs: Any, like: Any, results: list[Geometry | None]) -> None:
        implementation = self._implementation
        is_lowered = isinstance(implementation, Lowering)
        is_double = any(getattr(each, "dtype", None) is torch.float64 for each in tree_leaves((args, kwargs, like)))

        def stand_in(name: Any, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                held = trace.tape.parameter("input", name_of(value.dtype), value.shape)
                if is_lowered:
                    return Tensor(trace.session, held)
                return Geometry.of(torch.empty(value.shape, dtype=value.dtype, device="meta")).holding(held)
            if type(value) in (list, tuple):
                return [stand_in(name, item) for item in value]
            if name in self._variables and type(value) in _NUMBERS:
                is_wide = is_double or self._variables[name] == "float"
                dtype = "i64" if type(value) is not float else "f64" if is_wide else "f32"
                return Tensor(trace.session, trace.tape.parameter("number", dtype, ()))
            return value

        given = [stand_in(at, value) for at, value in enumerate(args)]
        named = {name: stand_in(name, value) for name, value in kwargs.items()}
        if isinstance(implementation, Lowering):
            context = {"like": like, "given": args}
            wanted = inspect.signature(implementation.function).parameters
            outcome = implementation.function(*given, **named, **{k: v for k, v in context.items() if k in wanted})
        else:
            outcome = implementation(*given, **named)
        if outcome is NotImplemented:
            raise MissingOperator(self._op)
        pairs = zip(tree_leaves(outcome), results, strict=True)
        values = [(_value(each), result) for each, result in pairs if result is not None]
        if self._is_in_place:
            target = given[0]._held if is_lowered else held_of(given[0])
            trace.session.write(target, conformed(*values[0])._held)
        else:
            trace.tape.results([conformed(value, result).transpose(result.order)._held for value, result in values])

    def _check_devices(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        on_host = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.is_cpu]
        if self._op._schema.name in _TAKES_HOST_INDICES:
            on_host = [each for each in on_host if not any(each is index for index in args[1])]
        if any(each.ndim or (self._is_in_place and each is args[0]) for each in on_host):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self._op} got some on telegpu:0 and some on cpu; "
                'move them with to("telegpu")'
            )


def _nesting(results: Any, structure: Any) -> Callable[[list[Any]], Any] | None:
    if results is None or isinstance(results, torch.Tensor):
        return None
    if all(each is None or isinstance(each, torch.Tensor) for each in results):
        return list if isinstance(results, list) else tuple
    return functools.partial(tree_unflatten, treespec=structure)


@contextlib.contextmanager
def _once(key: bytes, op: Any) -> Iterator[None]:
    """PyTorch decomposes some operators into a primitive that it then computes with the same operator."""
    if key in _tracing.keys:
        raise MissingOperator(op)
    try:
        _tracing.keys.add(key)
        yield
    finally:
        _tracing.keys.discard(key)


def _value(outcome: Any) -> Tensor:
    """A result that an implementation leaves out is one that nothing reads, such as a workspace."""
    if outcome is None:
        return Tensor(device().session, device().session.copy(as_array(0)))
    return outcome if isinstance(outcome, Tensor) else value_of(outcome)
