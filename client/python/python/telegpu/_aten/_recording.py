"""A function of PyTorch's tensors that has run once, and can be recorded again as one operation."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from .._errors import GraphError
from .._inspection import Inspection
from .._native import Handle
from .._session import Trace, current
from ._device import device
from ._storage import Geometry, contents_of, held_of, is_on_device, name_of, new_storage

# Such a recording changes settings of the whole process, which two threads would not put back in order.
_announcing = threading.RLock()


class _Result(NamedTuple):
    geometry: Geometry
    position: int
    """Of its storage, among the new ones or among the arguments."""
    is_argument: bool
    is_alone: bool = False
    """Whether it is packed in a new storage that no other result shares."""


@contextlib.contextmanager
def announced() -> Iterator[None]:
    """Tells libraries that values cannot be read, as CUDA does while it captures.

    They then leave out shortcuts, such as dropping a mask that hides nothing. PyTorch itself would go on to ask for streams.
    """

    def is_capturing() -> bool:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return current.trace is not None and caller.partition(".")[0] != "torch"

    with _announcing:
        original = torch.cuda.is_current_stream_capturing
        try:
            torch.cuda.is_current_stream_capturing = is_capturing
            yield
        finally:
            torch.cuda.is_current_stream_capturing = original


def signature_of(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """All that a recording depends on."""
    return tuple(map(_signature, leaves))


def _signature(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.shape, leaf.stride()
    # As numbers, 0.0 would equal -0.0.
    return type(leaf), leaf.hex() if type(leaf) is float else leaf


class Recording:
    """The arguments are tensors on the device, which may be others at each replay, and values that may not."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._device = device()
        self._positions = [at for at, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
        self._orders = [Geometry.of(arguments[at]).order for at in self._positions]
        trace = Trace(self._device.session, is_frozen=True)
        with trace.active():
            self._run(trace, function, arguments)
        self._function = trace.tape.freeze()

    def operands(self, arguments: Sequence[Any]) -> list[Handle]:
        pairs = zip(self._positions, self._orders, strict=True)
        return [held_of(arguments[at]).permuted(order) for at, order in pairs]

    def check(self, operands: list[Handle]) -> None:
        self._function.check(operands)

    def inspect(self, arguments: Sequence[Any], profile: bool) -> Inspection:
        return Inspection(self._function.inspect(self.operands(arguments), profile))

    def replay(self, arguments: Sequence[Any], operands: list[Handle]) -> Any:
        made = self._device.session.tape.inline(self._function, operands)
        shared = {position: new_storage(made[position]) for position in self._shared}

        def built(result: Any) -> Any:
            if not isinstance(result, _Result):
                return result
            if result.is_alone:
                return result.geometry.holding(made[result.position])
            if not result.is_argument:
                return result.geometry.over(shared[result.position])
            base = arguments[result.position]
            offset = result.geometry.offset + base.storage_offset()
            return result.geometry._replace(offset=offset).over(base.untyped_storage())

        return tree_unflatten(list(map(built, self._results)), self._structure)

    def _run(self, trace: Trace, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Its variables go when it returns, so that the recording keeps only what the function has kept."""
        stand_ins = list(arguments)
        places: dict[Handle, tuple[int, bool]] = {}
        for at, order in zip(self._positions, self._orders, strict=True):
            geometry = Geometry.of(arguments[at])
            held = trace.tape.parameter("input", name_of(geometry.dtype), [geometry.shape[axis] for axis in order])
            stand_ins[at] = geometry.packed().holding(held)
            # Only then does a view of the stand-in have the strides of the same view of the argument.
            if geometry.packed().strides == geometry.strides:
                places[held] = at, True
        leaves, self._structure = tree_flatten(function(*stand_ins))
        self._results: list[Any] = []
        made: list[Handle] = []
        uses = Counter(contents_of(leaf.untyped_storage()) for leaf in leaves if is_on_device(leaf))
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) and not is_on_device(leaf):
                raise GraphError("the function returns a tensor that is not on the device, which would never change")
            whole = contents_of(leaf.untyped_storage()) if is_on_device(leaf) else None
            if whole is None or not whole.awaits_function:
                self._results.append(leaf)
                continue
            if whole not in places:
                places[whole] = len(made), False
                made.append(whole)
            position, is_argument = places[whole]
            geometry = Geometry.of(leaf)
            is_all = geometry == geometry.packed() and leaf.numel() == math.prod(whole.shape)
            self._results.append(
                _Result(geometry, position, is_argument, is_all and uses[whole] == 1 and not is_argument)
            )
        trace.tape.results(made)
        results = [each for each in self._results if isinstance(each, _Result)]
        self._shared = {each.position for each in results if not each.is_alone and not each.is_argument}
