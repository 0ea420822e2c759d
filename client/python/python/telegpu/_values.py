"""What a tensor can hold: a handle to the device's memory, a value of a graph that is being traced, or nothing."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from . import _dtypes, _native
from ._arrays import Array
from ._errors import GraphError, RequestError

Holders: TypeAlias = "list[weakref.ref[TensorBase]]"


@dataclass(eq=False, slots=True)
class Value:
    """An input or a node of a graph that is being traced."""

    holders: Holders
    """Every tensor that was made in the trace. The list also tells one trace's values from another's."""
    name: str
    dtype: str
    shape: tuple[int, ...]
    literal: _native.Host | None = None


@dataclass(eq=False, slots=True)
class Stale:
    """What is left of a would-be view once its base has been written."""

    dtype: str
    shape: tuple[int, ...]


Resident: TypeAlias = _native.Handle | Value | Stale
Operand: TypeAlias = Resident | Array


@dataclass(slots=True)
class Aliasing:
    """How one tensor would share memory with others."""

    views: weakref.WeakValueDictionary[int, TensorBase] = field(default_factory=weakref.WeakValueDictionary)
    """All views of the same memory, by their ids. They and their base hold this one dictionary."""
    bases: list[weakref.ref[TensorBase]] = field(default_factory=list)
    """The tensors that this one was taken from, directly or not."""
    part: tuple[object, int] | None = None
    """A split, and the part of it in which this tensor lies."""
    is_scalar: bool = False
    """NumPy would give an immutable scalar here, so ``+=`` makes a new tensor."""
    is_host_array: bool = False
    """It stands for an array that was passed to a graph function."""


class TensorBase:
    """The state of a `Tensor` that tracing and the rules for views read and change, without its operations."""

    __slots__ = ("__weakref__", "_aliasing", "_held")

    _held: Resident
    _aliasing: Aliasing | None


def has_no_values(held: Value | Stale) -> RequestError:
    if isinstance(held, Stale):
        return RequestError(
            "this tensor is a subscript, transpose or reshape of one that has been written since, and the device has "
            "no views; take it again for the new values, or take a copy() before the write for the old ones"
        )
    return GraphError("this tensor was made inside a graph function whose graph has not run, so it has no values")


def dtype_of(operand: Operand) -> str:
    return _dtypes.NAMES[operand.dtype] if isinstance(operand, np.ndarray) else operand.dtype
