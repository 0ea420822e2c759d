"""Finds what a module's ``forward`` changes besides its result. The device runs only the graph, and would drop that."""

from __future__ import annotations

import collections
import contextlib
import pickle
import random
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from . import _snapshot
from ._arrays import is_torch
from ._errors import GraphError

_UNSET = object()


@contextlib.contextmanager
def refused(root: object) -> Iterator[None]:
    """Raises if the block changes anything that the root leads to, or draws a random number on the host.

    It undoes the changes, since they may hold a recording's tensors, which have no values.
    """
    objects = [value for value, _ in _snapshot.walk(root)]
    places = [_Place(owner, names, _read(owner, names)) for value in objects for owner, names in _owners(value)]
    arrays = [(value, value.copy()) for value in objects if isinstance(value, np.ndarray) and value.flags.writeable]
    tensors = [(value, _stamp(value)) for value in objects if is_torch(value) and (value.is_cpu or value.is_cuda)]
    draws = _random_states(objects)
    try:
        yield
    finally:
        changes = [change for place in places for change in place.undo()]
        for array, before in arrays:
            if array.tobytes() != before.tobytes():
                changes.append("a NumPy array")
                array[...] = before
    if any(_stamp(tensor) != before for tensor, before in tensors):
        changes.append("a tensor in place")
    if changes:
        raise changes_state(changes[0])
    if _random_states(objects) != draws:
        raise GraphError(
            "the module draws a random number on this machine when it runs, and the device would repeat the first "
            "draw; draw on an argument's device, as torch.rand_like(x) does, or pass the values in as a tensor"
        )


def _stamp(tensor: Any) -> tuple[int, int] | None:
    """It changes when the tensor gets other memory, as by ``tensor.data = ...``, or when it is written."""
    try:
        return tensor.untyped_storage()._cdata, tensor._version
    except (RuntimeError, ValueError):
        # A sparse or lazy tensor has no storage, and one from inference mode has no version.
        return None


def changes_state(what: str) -> GraphError:
    return GraphError(
        f"the module changes {what} when it runs, and the device would not; pass that state in and return it, "
        "call eval() if it is for training, or run the module once in PyTorch if it only fills a cache"
    )


class _Place(NamedTuple):
    """The variables or the items of one object, as they were."""

    owner: Any
    names: list[str] | None
    """Of a Python module's variables, only those count that the code names."""
    before: dict[Any, Any]

    def undo(self) -> list[str]:
        """Puts the old values back, and describes those that had changed."""
        owner = self.owner
        after = _read(owner, self.names)
        keys = [
            key for key in self.before | after if not _is_same(self.before.get(key, _UNSET), after.get(key, _UNSET))
        ]
        if not keys:
            return []
        if isinstance(owner, list | set | collections.deque):
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(self.before.values())
            return [f"a {type(owner).__name__}"]
        for key in keys:
            _write(owner, key, self.before.get(key, _UNSET))
        if isinstance(owner, types.CellType):
            return ["a nonlocal variable"]
        if isinstance(owner, dict):
            return [repr(key) for key in keys]
        return [repr(key) for key in keys if key not in _derived_weights(owner)]


def _owners(value: Any) -> list[tuple[Any, list[str] | None]]:
    """The objects in which this one keeps values that can be replaced."""
    if isinstance(value, types.FunctionType):
        if _snapshot.is_from_library(value):
            return []
        names = _snapshot.names_in(value.__code__)
        scopes = [value.__globals__, *map(vars, _snapshot.modules_of(value))]
        return [(scope, names) for scope in scopes] + [(cell, None) for cell in value.__closure__ or ()]
    is_fixed = is_torch(value) or isinstance(value, tuple) or _snapshot.parts_of(value) is None
    return [] if is_fixed else [(value, None)]


def _read(owner: Any, names: list[str] | None) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return dict(owner.items()) if names is None else {name: owner[name] for name in names if name in owner}
    if isinstance(owner, list | set | collections.deque):
        return dict(enumerate(owner))
    if isinstance(owner, types.CellType):
        try:
            return {"cell_contents": owner.cell_contents}
        except ValueError:
            return {}
    return _snapshot.attributes_of(owner)


def _write(owner: Any, key: Any, value: Any) -> None:
    """It goes around an object's own ``__setattr__``, which for a module would file a tensor somewhere else."""
    base: Any = type if isinstance(owner, type) else object
    if isinstance(owner, dict) and value is _UNSET:
        del owner[key]
    elif isinstance(owner, dict):
        owner[key] = value
    elif value is _UNSET:
        base.__delattr__(owner, key)
    else:
        base.__setattr__(owner, key, value)


def _is_same(before: Any, after: Any) -> bool:
    """To store an equal number or shape again changes nothing."""
    if before is after or type(before) is not type(after):
        return before is after
    if isinstance(before, tuple):
        return len(before) == len(after) and all(map(_is_same, before, after))
    return isinstance(before, int | float | str | np.generic) and repr(before) == repr(after)


def _derived_weights(owner: Any) -> list[str | None]:
    """PyTorch's pruning and weight norms compute these attributes anew before each call, so they are no state."""
    hooks = _snapshot.attributes_of(owner).get("_forward_pre_hooks", {}).values()
    own = [hook for hook in hooks if type(hook).__module__.startswith("torch.nn.utils.")]
    return [getattr(hook, "name", None) or getattr(hook, "_tensor_name", None) for hook in own]


def _random_states(objects: list[Any]) -> list[bytes]:
    kinds = random.Random, np.random.Generator, np.random.RandomState
    own = [value for value in objects if isinstance(value, kinds) and not isinstance(value, random.SystemRandom)]
    torch = sys.modules["torch"]
    generators = [torch.default_generator, *(value for value in objects if isinstance(value, torch.Generator))]
    generators += torch.cuda.default_generators
    own += [each.get_state().numpy() for each in generators]
    return [pickle.dumps(state) for state in (random.getstate(), np.random.get_state(legacy=False), *own)]
