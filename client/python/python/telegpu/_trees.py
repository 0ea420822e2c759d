"""Arrays inside tuples, lists and dicts."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

from ._errors import GraphError

# None for a leaf. Else a container's type, its keys and its items' shapes, or a plain value's type, None and itself.
# A dict's type comes in a tuple, with the arguments that make an empty one.
Tree: TypeAlias = tuple[Any, tuple[Hashable, ...] | None, Any] | None


def is_container(value: Any) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    return isinstance(value, dict) or type(value) in (tuple, list) or is_named_tuple


def rebuilt(container: Any, items: list[Any]) -> Any:
    """A container of the same type and keys, with other items."""
    if not isinstance(container, dict):
        return getattr(container, "_make", type(container))(items)
    result = copy.copy(container)
    for key, item in zip(container, items, strict=True):
        result[key] = item
    return result


def flatten(value: Any, is_leaf: Callable[[Any], bool]) -> tuple[Tree, list[Any]]:
    """The leaves, and the rest. That is hashable if its plain values are, and tells 1 from 1.0 and from True."""
    leaves: list[Any] = []
    return _take(value, is_leaf, leaves), leaves


def _take(value: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Tree:
    if is_leaf(value):
        leaves.append(value)
        return None
    kind = type(value)
    if isinstance(value, dict):
        maker = (kind, value.default_factory) if isinstance(value, collections.defaultdict) else (kind,)
        return maker, tuple(value), tuple([_take(item, is_leaf, leaves) for item in value.values()])
    if is_container(value):
        return kind, (), tuple([_take(item, is_leaf, leaves) for item in value])
    # As numbers, 0.0 would equal -0.0, and NaN not even itself.
    return kind, None, value.hex() if kind is float else value


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, keys, content = tree
    if keys is None:
        return float.fromhex(content) if kind is float else content
    items = [unflatten(item, leaves) for item in content]
    if not isinstance(kind, tuple):
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    result = _empty_dict(*kind)
    for key, item in zip(keys, items, strict=True):
        result[key] = item
    return result


def _empty_dict(kind: type, *arguments: Any) -> Any:
    try:
        return kind(*arguments)
    except TypeError as error:
        raise GraphError(f"a {kind.__name__} cannot be made again around other values; use a plain dict") from error
