"""NumPy's axes, shapes and subscripts, in the terms of ONNX's operators."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._errors import OutOfRangeError, RequestError


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise OutOfRangeError(f"there is no axis {axis} in a tensor of {rank} dimensions")
    return int(axis) % rank


def whole_numbers(given: Any) -> tuple[int, ...]:
    """Makes a tuple from one number, from several, or from one sequence of them in a tuple."""
    if isinstance(given, tuple) and len(given) == 1:
        given = given[0]
    is_sequence = hasattr(given, "__iter__") and getattr(given, "ndim", 1) > 0
    return tuple(map(operator.index, given if is_sequence else [given]))


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent in (1, wanted) for extent, wanted in pairs)


@dataclass
class Subscript:
    """A `Slice`, then a `Reshape`, then perhaps a `Gather`."""

    cuts: list[tuple[int, int, int, int]] = field(default_factory=list)
    """Each cut is an axis, a start, an end and a step."""
    shape: list[int] = field(default_factory=list)
    gather: tuple[int, Any] | None = None
    is_element: bool = False
    """Numbers alone pick one element, for which NumPy gives a scalar rather than a view."""

    def cut(self, axis: int, picked: range, extent: int) -> None:
        if not picked:
            self.cuts.append((axis, 0, 0, 1))
        elif picked != range(extent):
            step = picked.step if len(picked) > 1 else 1
            end = picked[-1] + (1 if step > 0 else -1)
            # To ONNX, an end of -1 is the last element.
            self.cuts.append((axis, picked.start, end if end >= 0 else -extent - 1, step))


def _is_number(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def parse(key: Any, shape: tuple[int, ...]) -> Subscript:
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [at for at, item in enumerate(items) if item is Ellipsis]
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(dots) > 1:
        raise OutOfRangeError(f"too many indices for a tensor of {len(shape)} dimensions")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * missing

    subscript = Subscript()
    axes = enumerate(shape)
    for item in items:
        if item is None:
            subscript.shape.append(1)
            continue
        axis, extent = next(axes)
        if isinstance(item, slice):
            subscript.cut(axis, picked := range(*item.indices(extent)), extent)
            subscript.shape.append(len(picked))
        elif _is_number(item):
            if not -extent <= (index := operator.index(item)) < extent:
                raise OutOfRangeError(f"index {index} is outside axis {axis}, which has {extent} elements")
            subscript.cut(axis, range(index % extent, index % extent + 1), extent)
        elif subscript.gather or any(map(_is_number, items)):
            raise RequestError("an array of indices goes only with slices; index in two steps")
        else:
            subscript.gather = len(subscript.shape), item
            subscript.shape.append(extent)
    subscript.is_element = not subscript.shape and not dots
    return subscript
