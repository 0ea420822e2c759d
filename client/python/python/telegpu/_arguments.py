"""The arguments and the results of a graph function's Python."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _dtypes, _trees
from ._errors import GraphError, _host_state
from ._tensor import Tensor, is_array

array_argument_write = functools.partial(_host_state, "an argument of the graph function")


class Arguments:
    """A call's arguments as the function gets them, with a tensor in place of each array.

    Tensors, and containers without arrays, are the caller's own objects, so that the function can change them.
    Unless the function is frozen, so are the values for which a tensor would not act as they do: NumPy's scalars,
    and arrays of int8, whose matrix product is i32 on the device.
    They become inputs where they meet a tensor.
    """

    def __init__(self, stand_in: Callable[[str, Any], Tensor], is_frozen: bool) -> None:
        self._stand_in = stand_in
        self._is_frozen = is_frozen
        self._copies: list[tuple[Any, list[Any]]] = []
        self._arrays: list[Tensor] = []

    def call(self, function: Callable[..., Any], names: Sequence[str], args: Sequence[Any], kwargs: Any) -> Any:
        """`names` has the name of each positional argument, for the graph's inputs."""
        try:
            positional = [self._replaced(name, value) for name, value in zip(names, args, strict=False)]
            named = {name: self._replaced(name, value) for name, value in kwargs.items()}
            result = function(*positional, **named)
            if not all(_are_same(_contents(copy), before) for copy, before in self._copies):
                raise GraphError(
                    "the function changes a list or dict of its arguments, of which it got a copy, since that holds "
                    "arrays or the function is frozen; return the new values, or update tensors in place"
                )
            return result
        finally:
            # An array that the function returns or keeps is an ordinary tensor from here on.
            for tensor in self._arrays:
                tensor._refusal = None
                tensor._is_scalar = False
            self._arrays.clear()
            self._copies.clear()

    def _replaced(self, name: str, value: Any) -> Any:
        if is_array(value):
            if not self._is_frozen and _stays_on_host(value):
                return value
            tensor = self._stand_in(name, value)
            if not isinstance(value, Tensor):
                tensor._refusal = array_argument_write
                tensor._is_scalar = isinstance(value, np.generic)
                self._arrays.append(tensor)
            return tensor
        if not _trees.is_container(value):
            return value
        given = list(value.values() if isinstance(value, dict) else value)
        items = [self._replaced(name, item) for item in given]
        if _are_same(items, given):
            return value
        copy = _trees.rebuilt(value, items)
        self._copies.append((copy, _contents(copy)))
        return copy


def _stays_on_host(value: Any) -> bool:
    return not isinstance(value, Tensor) and (isinstance(value, np.generic) or _dtypes.given_name(value) == "int8")


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


@dataclasses.dataclass(frozen=True)
class Kept:
    """A part of a function's result that each call gives back as it is."""

    value: Any


def split_result(result: Any) -> tuple[_trees.Tree, list[Any]]:
    """The tensors and arrays in a result that has to be built again around other values, and the rest of it."""
    return _trees.flatten(result, _is_result)


def split_tensors(result: Any) -> tuple[_trees.Tree, list[Tensor]]:
    """Splits a result as `split_result` does, but arrays stay in the rest, since they have their values already."""
    return _trees.flatten(result, lambda value: _is_result(value) and isinstance(value, Tensor))


def _is_result(value: object) -> bool:
    is_plain = value is None or isinstance(value, bool | int | float | str | Kept) or _trees.is_container(value)
    if not (is_array(value) or is_plain):
        raise GraphError(f"the function returns a {type(value).__name__}; return tensors, in tuples, lists or dicts")
    return is_array(value)
