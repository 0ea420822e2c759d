"""NumPy's subscripts. Numbers and slices give a view, from which arrays of indices and masks then pick."""

from __future__ import annotations

import math
import operator
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _dtypes, _indexing
from ._arrays import Operand, as_array, dtype_of, receive
from ._errors import DTypeError, OutOfRangeError, ShapeError
from ._lines import callers_line
from ._native import Handle
from ._session import Session, operation, refuse_while_tracing, step

_Item: TypeAlias = int | slice | EllipsisType | Operand | None


class _Pick(NamedTuple):
    """An array of indices or a mask, and the extents of the axes that it picks from."""

    operand: Operand
    extents: tuple[int, ...]

    @property
    def is_mask(self) -> bool:
        return dtype_of(self.operand) == "bool"


class Subscript:
    """What a key selects of a tensor.

    Attributes:
        view: What its numbers and slices leave. The axes to pick from stand side by side, where NumPy puts the picks.
        is_view: Whether it has neither arrays nor masks.
        is_element: Whether it is numbers alone, for which NumPy gives a scalar rather than a view.
    """

    def __init__(self, session: Session, held: Handle, key: tuple[Any, ...]) -> None:
        self._session = session
        self._picks: list[_Pick] = []
        items = [_item(each) for each in key]
        dots = sum([item is Ellipsis for item in items])
        self.view, picked = self._cut(held, items if dots else [*items, ...], dots)
        self.is_view = not self._picks
        self.is_element = not dots and not self.view.shape
        if self.is_view:
            return
        # Beside an array, a number picks too. Picks that anything else stands between come first in the result.
        places = [at for at, item in enumerate(items) if isinstance(item, int | Handle | np.ndarray)]
        place = picked[0] if places[-1] - places[0] < len(places) else 0
        others = [axis for axis in range(len(self.view.shape)) if axis not in picked]
        self.view = self.view.permuted([*others[:place], *picked, *others[place:]])
        self._before = self.view.shape[:place]
        self._extents = self.view.shape[place : place + len(picked)]
        self._after = self.view.shape[place + len(picked) :]

    def gather(self) -> Handle:
        """Copies the picked elements."""
        merged = self._session.reshaped(self.view, (*self._before, math.prod(self._extents), *self._after))
        return self._session.apply("Gather", [merged, self._positions()], callers_line(), axis=len(self._before))

    def write(self, values: Operand) -> None:
        """Overwrites the selected elements with values of their type."""
        if self.is_view:
            self._session.write(self.view, self._fitted(values, self.view.shape) if values.shape else values)
            return
        # A value that is the same for all that a mask picks needs no count of them, and so no wait.
        is_even = len(values.shape) <= len(self._after) or values.shape[-1 - len(self._after)] == 1
        if is_even and len(self._picks) == 1 and self._picks[0].is_mask:
            self._fill(self._picks[0].operand, values)
        else:
            self._scatter(values, "none")

    def add(self, values: Operand) -> None:
        """Adds values to the picked elements, as often as each is picked."""
        self._scatter(values, "add")

    def _cut(self, held: Handle, items: list[_Item], dots: int) -> tuple[Handle, list[int]]:
        """Takes the view, and notes the picks. It also gives the view's axes that they pick from."""
        extents = held.shape
        missing = len(extents) - sum(map(_axes_taken, items))
        if missing < 0 or dots > 1:
            raise OutOfRangeError(f"too many indices for a tensor of {len(extents)} dimensions")
        cuts: list[tuple[int, int, int, int]] = []
        shape: list[int] = []
        picked: list[int] = []
        axis = 0
        for item in items:
            covered = extents[axis : axis + (missing if item is Ellipsis else _axes_taken(item))]
            if isinstance(item, slice):
                taken = range(covered[0])[item]
                cuts.append((axis, taken.start if taken else 0, len(taken), taken.step if len(taken) > 1 else 1))
                shape.append(len(taken))
            elif isinstance(item, int):
                _check_index(item, covered[0])
                cuts.append((axis, item % covered[0], 1, 1))
            elif isinstance(item, Handle | np.ndarray):
                pick = self._pick(item, covered)
                self._picks.append(pick)
                picked += range(len(shape), len(shape) + len(pick.extents))
                shape += pick.extents
            else:
                shape += (1,) if item is None else covered
            axis += len(covered)
        # To add or drop axes of one element never takes a copy.
        return self._session.reshaped(held.sliced(cuts), tuple(shape)), picked

    def _pick(self, operand: Operand, extents: tuple[int, ...]) -> _Pick:
        if dtype_of(operand) != "bool":
            return _Pick(operand, extents)
        if operand.shape != extents:
            raise OutOfRangeError(f"the mask has the shape {operand.shape}, and the axes that it covers have {extents}")
        # A mask of no dimensions picks from a new axis.
        return _Pick(operand, extents) if extents else _Pick(self._reshaped(operand, (1,)), (1,))

    def _positions(self) -> Operand:
        """Gives the position of each picked element, as if the axes to pick from were one."""
        apply = self._session.apply
        indices = [self._nonzero(pick.operand) if pick.is_mask else pick.operand for pick in self._picks]
        extents = [math.prod(pick.extents) for pick in self._picks]
        try:
            shape = np.broadcast_shapes(*(index.shape for index in indices))
        except ValueError:
            shapes = " and ".join(str(index.shape) for index in indices)
            raise OutOfRangeError(f"arrays of indices must broadcast together, and these are {shapes}") from None
        for index, extent in zip(indices, extents, strict=True):
            if isinstance(index, np.ndarray) and 0 not in shape:
                _check_index(index.min(), extent)
                _check_index(index.max(), extent)
        if len(indices) == 1:
            return indices[0] if dtype_of(indices[0]) in ("i32", "i64") else self._as_i64(indices[0])

        position: Operand = _number(0)
        for index, extent in zip(indices, extents, strict=True):
            # Picking from the counting numbers checks an index against its own axis, and wraps a negative one.
            counting = apply("Range", [_number(0), _number(extent), _number(1)])
            checked = apply("Gather", [counting, self._as_i64(index)], callers_line())
            position = apply("Add", [apply("Mul", [position, _number(extent)]), checked])
        return position

    def _nonzero(self, mask: Operand) -> Operand:
        if isinstance(mask, np.ndarray):
            return np.flatnonzero(mask)
        refuse_while_tracing("count the elements that a mask picks")
        flat = self._reshaped(mask, (math.prod(mask.shape),))
        padded, counted = self._session.record(operation("PaddedNonZero", (True,), {}, 2), [flat])
        count = receive(self._session.lease.download([counted])[0]).item()
        return self._session.reshaped(padded.sliced([(1, 0, count, 1)]), (count,))

    def _fill(self, mask: Operand, values: Operand) -> None:
        if values.shape:
            shape = self._fitted(values, (*self._before, 1, *self._after)).shape
            place = len(self._before)
            values = self._reshaped(values, (*shape[:place], *[1] * len(self._extents), *shape[place + 1 :]))
        mask = self._reshaped(mask, (*self._extents, *[1] * len(self._after)))
        self._session.update(self.view, [step("Where", [mask, values, None])])

    def _scatter(self, values: Operand, reduction: str) -> None:
        session = self._session
        line = callers_line()
        positions = self._positions()
        shape = (*self._before, *positions.shape, *self._after)
        values = self._fitted(values, shape)
        if 0 in shape:
            return
        place = len(self._before)
        count = math.prod(positions.shape)
        varies = math.prod(values.shape[place : place + len(positions.shape)]) > 1
        row = (*self._before, *self._after)
        spread = (values if isinstance(values, Handle) else session.copy(values)).broadcast(shape)
        rows = session.reshaped(_moved_first(spread, place, len(positions.shape)), (count, *row))
        positions = self._reshaped(positions, (count,))
        total = math.prod(self._extents)
        if varies and reduction == "none" and not all(pick.is_mask for pick in self._picks):
            # A GPU writes in any order. So where an index repeats, each write gets the last value, which NumPy keeps.
            turns = session.apply("Range", [_number(0), _number(count), _number(1)])
            zeros = session.apply("Expand", [_number(0)], shape=(total,))
            last = session.apply("ScatterElements", [zeros, positions, turns], line, reduction="max")
            rows = session.apply("Gather", [rows, session.apply("Gather", [last, positions], line)])
        target = _moved_first(self.view, place, len(self._extents))
        steps = [
            step("Reshape", [None], shape=(total, *row), allowzero=True),
            step("ScatterND", [None, self._reshaped(positions, (count, 1)), rows], line, reduction=reduction),
            step("Reshape", [None], shape=target.shape, allowzero=True),
        ]
        session.update(target, steps)

    def _fitted(self, values: Operand, shape: tuple[int, ...]) -> Operand:
        """Gives the values as many axes as the shape has. As in NumPy, they may have further axes of one element."""
        padded = (1,) * (len(shape) - len(values.shape)) + values.shape
        surplus = len(padded) - len(shape)
        if not _indexing.broadcasts(padded, (1,) * surplus + shape):
            raise ShapeError(f"values of shape {values.shape} do not fit in a part of shape {shape}")
        return self._reshaped(values, padded[surplus:])

    def _reshaped(self, operand: Operand, shape: tuple[int, ...]) -> Operand:
        return self._session.reshaped(operand, shape) if isinstance(operand, Handle) else operand.reshape(shape)

    def _as_i64(self, index: Operand) -> Operand:
        return self._session.cast(index, "i64") if isinstance(index, Handle) else index.astype(np.int64)


def _item(given: Any) -> _Item:
    if given is None or given is Ellipsis or type(given) in (int, slice):
        return given  # type: ignore[no-any-return]
    is_number = hasattr(given, "__index__") and not hasattr(given, "ndim") and not isinstance(given, bool)
    if is_number or isinstance(given, np.integer):
        return operator.index(given)
    operand = given if isinstance(given, Handle) else as_array(given)
    # An empty list has no type of its own, and NumPy's default for it is a float.
    if isinstance(given, list | tuple | range) and 0 in operand.shape:
        return np.zeros(operand.shape, np.int64)
    if dtype_of(operand) not in _dtypes.INTEGERS:
        raise DTypeError(
            f"indices are integers, and masks are booleans; convert this {dtype_of(operand)} with astype()"
        )
    return operand


def _axes_taken(item: _Item) -> int:
    if isinstance(item, Handle | np.ndarray) and dtype_of(item) == "bool":
        return len(item.shape)
    return int(item is not None and item is not Ellipsis)


def _check_index(index: int, extent: int) -> None:
    if not -extent <= int(index) < extent:
        raise OutOfRangeError(f"index {index} is outside an axis that has {extent} elements")


def _number(value: int) -> Operand:
    return np.array(value, np.int64)


def _moved_first(held: Handle, start: int, count: int) -> Handle:
    return held.permuted([*range(start, start + count), *range(start), *range(start + count, len(held.shape))])
