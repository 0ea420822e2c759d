"""A PyTorch module's result, taken apart while it is traced, and built again around the device's outputs."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

from . import _snapshot
from ._arrays import is_torch
from ._errors import GraphError

# It takes as many outputs as its part of the result has tensors.
Builder: TypeAlias = Callable[[Iterator[Any]], Any]


def take_apart(result: Any, tensors: list[Any], is_traced: Callable[[Any], bool]) -> Builder:
    """Appends the result's tensors to the list, in the order in which the builder takes their values."""
    from torch.utils._pytree import tree_flatten, tree_unflatten

    leaves, structure = tree_flatten(result)
    builders = [_take_leaf(leaf, tensors, is_traced) for leaf in leaves]
    return lambda outputs: tree_unflatten([build(outputs) for build in builders], structure)


def _take_leaf(leaf: Any, tensors: list[Any], is_traced: Callable[[Any], bool]) -> Builder:
    if is_torch(leaf):
        tensors.append(leaf)
        return next
    kind = type(leaf)
    is_record = dataclasses.is_dataclass(kind) or kind is types.SimpleNamespace
    if is_record and not isinstance(leaf, dict):
        build = take_apart(_snapshot.attributes_of(leaf), tensors, is_traced)
        return lambda outputs: _record(kind, build(outputs))
    # There is no telling what an iterator holds.
    lacks_values = any(is_traced(part) or isinstance(part, Iterator) for part, _ in _snapshot.walk(leaf))
    value = Unavailable(kind.__name__) if lacks_values else leaf
    return lambda outputs: value


def _record(kind: Any, attributes: dict[str, Any]) -> Any:
    """Its ``__init__`` does not run again, since the attributes already hold what that did."""
    record = kind.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(record, name, value)
    return record


class Unavailable:
    """Stands for a part of a result whose tensors did not come back, so that the other parts can be used."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<a {self._kind} that stayed on the device>"

    def __getattr__(self, name: str) -> NoReturn:
        # Libraries probe any object for special names, as `copy` and `dataclasses` do.
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise GraphError(
            f"the module returned a {self._kind}, whose tensors cannot be brought back from the device; "
            "return them in tuples, lists, dicts or dataclasses, or for a Transformers cache pass use_cache=False"
        )

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = _refuse
