"""Tensors that would be views in NumPy.

Every tensor has memory of its own, so a slice, a transpose or a reshape is a copy. That gives NumPy's results as long
as neither side is written. This module refuses the writes and the reads that would give other results.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TypeVar

from ._errors import RequestError
from ._session import current
from ._trace import Trace
from ._values import Aliasing, Stale, TensorBase, has_no_values

T = TypeVar("T", bound=TensorBase)

# A trace knows only handles, so a frozen function looks here for the views that it has bound. The keys are their ids.
_all_views: weakref.WeakValueDictionary[int, TensorBase] = weakref.WeakValueDictionary()


def mark_view(view: T, base: TensorBase) -> T:
    if 0 in view._held.shape:
        return view
    shared = base._aliasing = base._aliasing or Aliasing()
    bases = [each for each in shared.bases if each() is not None]
    view._aliasing = Aliasing(shared.views, [*bases, weakref.ref(base)], shared.part)
    shared.views[id(view)] = view
    _all_views[id(view)] = view
    return view


def mark_element(element: T, base: TensorBase) -> T:
    """NumPy copies a single element too, so it keeps its value. Yet a write to it is meant for the base."""
    element._aliasing = Aliasing(bases=[weakref.ref(base)], is_scalar=True)
    return element


def mark_scalar(result: T) -> T:
    """Marks the result of a computation, for which NumPy gives a scalar if it has no dimensions."""
    if not result._held.shape:
        result._aliasing = Aliasing(is_scalar=True)
    return result


def is_scalar(tensor: TensorBase) -> bool:
    return tensor._aliasing is not None and tensor._aliasing.is_scalar


def mark_disjoint(parts: Sequence[TensorBase]) -> None:
    split = object()
    for number, part in enumerate(parts):
        if part._aliasing:
            part._aliasing.part = split, number


def check_writable(tensor: TensorBase) -> None:
    aliasing = tensor._aliasing
    if aliasing is None:
        return
    if aliasing.is_host_array:
        raise host_state("an argument of the graph function")
    if any(base() is not None for base in aliasing.bases):
        raise RequestError(
            "this tensor is a subscript, transpose or reshape of another, and the device has no views, so a write "
            "would not reach that one; assign to the whole tensor, as with telegpu.where(), or write to a copy()"
        )


def host_state(what: str) -> RequestError:
    return RequestError(
        f"{what} is an array, and only a tensor on the device can be state that is updated in place; "
        "upload it with gpu.tensor() first"
    )


def scalar_state() -> RequestError:
    return RequestError(
        "an argument of the graph function is a computed number, which like a NumPy scalar cannot be updated in place; "
        "make state with gpu.tensor(value), or write `a = a + b` for a new value"
    )


def captured_by(trace: Trace) -> list[TensorBase]:
    """The views from outside that a trace reads."""
    views = [reference() for reference in _all_views.valuerefs()]
    return [view for view in views if view is not None and trace.has_captured(view._held)]


def check_readable(read: Sequence[object], written: Sequence[TensorBase]) -> None:
    """A frozen function's Python does not run again, so it cannot tell whether a read comes before a write."""
    changed = {id(view) for tensor in written for view in _changed_by(tensor)}
    for value in read:
        held = getattr(value, "_held", None)
        if isinstance(held, Stale):
            raise has_no_values(held)
        if id(value) in changed:
            raise RequestError(
                "the frozen function writes a tensor and reads a subscript, transpose or reshape of it, and the "
                "device has no views; take that inside the function, or give it a copy() for the old values"
            )


def note_write(tensor: TensorBase) -> None:
    """Takes the values from the views that NumPy would have changed, so that reading one raises."""
    trace = current.trace
    if trace is not None:
        trace.note_write(tensor)
    for view in _changed_by(tensor):
        if trace is not None:
            trace.note_stale(view)
        view._held = Stale(view._held.dtype, view._held.shape)


def _changed_by(tensor: TensorBase) -> list[TensorBase]:
    """The views that still have values, and that NumPy would change in a write to the tensor."""
    aliasing = tensor._aliasing
    if aliasing is None:
        return []
    views = [reference() for reference in aliasing.views.valuerefs()]
    others = [view for view in views if view is not None and view is not tensor and not isinstance(view._held, Stale)]
    return [view for view in others if not _are_disjoint(aliasing, view._aliasing)]


def _are_disjoint(first: Aliasing, second: Aliasing | None) -> bool:
    if first.part is None or second is None or second.part is None:
        return False
    return first.part[0] is second.part[0] and first.part[1] != second.part[1]
