"""Arrays inside tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

# None for a leaf. Else a container's type, its keys and its items' shapes, or a plain value's type, None and itself.
Tree: TypeAlias = tuple[type, tuple[Hashable, ...] | None, Any] | None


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
        return dict, tuple(value), tuple([_take(item, is_leaf, leaves) for item in value.values()])
    if kind in (tuple, list) or isinstance(value, tuple) and hasattr(value, "_make"):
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
    return dict(zip(keys, items, strict=True)) if kind is dict else getattr(kind, "_make", kind)(items)
