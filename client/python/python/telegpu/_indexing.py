"""NumPy's ways to give axes and shapes."""

from __future__ import annotations

import math
import operator
from typing import Any

from ._errors import OutOfRangeError, ShapeError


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


def extents_of(given: Any) -> tuple[int, ...]:
    extents = whole_numbers(given)
    if not all(0 <= extent < 1 << 63 for extent in extents):
        raise ShapeError(f"the shape {extents} has an extent that is negative or too large")
    return extents


def new_shape(old: tuple[int, ...], given: Any) -> tuple[int, ...]:
    """The shape that ``reshape`` is asked for, in which one extent may be -1."""
    wanted = whole_numbers(given)
    known = math.prod([extent for extent in wanted if extent != -1])
    shape = wanted
    if wanted.count(-1) == 1 and known:
        shape = tuple([math.prod(old) // known if extent == -1 else extent for extent in wanted])
    if -1 in shape or math.prod(shape) != math.prod(old):
        raise ShapeError(f"{old} cannot be reshaped to {wanted}; the count of elements must stay, and decide any -1")
    return extents_of(shape)


def regroups(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether the shapes differ in more than their axes of one element."""
    return [extent for extent in old if extent != 1] != [extent for extent in new if extent != 1]
