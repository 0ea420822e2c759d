"""A copy of everything that a PyTorch module's result may depend on, to tell later whether any of it has changed.

Version counters and addresses miss a fused optimiser's step and a write through ``.data``, so values are compared.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ._arrays import is_torch

_PLAIN = (type(None), bool, int, str, bytes)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")), "<frozen ")
# Python adds these to a class by itself, as when an instance is first copied.
_BOOKKEEPING = ("__slotnames__", "__annotations__", "__dict__", "__weakref__", "_abc_impl")


class Snapshot:
    """A copy of what `facts_of` has found."""

    def __init__(self, facts: list[Any]) -> None:
        self._facts = [_copy(fact) for fact in facts]

    def matches(self, facts: list[Any]) -> bool:
        return len(facts) == len(self._facts) and all(map(_is_same, self._facts, facts))


def facts_of(root: object) -> list[Any]:
    """Tensors, arrays, and tuples that can be compared, in an order that depends only on what is found."""
    return [fact for _, fact in walk(root)]


def walk(root: object) -> Iterator[tuple[Any, Any]]:
    """Follows attributes and containers. In the program's own code, it follows the variables that functions name too.

    It yields each object with its fact. One that it has met before comes as None.
    """
    # The dictionary keeps each object alive, so that no other can get its id.
    seen: dict[int, tuple[int, object]] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in _PLAIN:
            yield value, (kind, value)
        elif isinstance(value, float | complex | np.generic):
            # As numbers, 0.0 would equal -0.0, and NaN not even itself.
            yield value, (kind, repr(value))
        elif id(value) in seen:
            yield None, ("again", seen[id(value)][0])
        else:
            # Whether two equal tuples are one object makes no difference to anything.
            if kind is not tuple:
                seen[id(value)] = len(seen), value
            if is_torch(value) or isinstance(value, np.ndarray) and not value.dtype.hasobject:
                yield value, value
            elif (parts := parts_of(value)) is None:
                yield value, (kind, _Identity(value))
            else:
                yield value, (kind, len(parts))
                pending += parts


def parts_of(value: Any) -> list[Any] | None:
    """What an object consists of, or None if only its identity counts."""
    if isinstance(value, dict):
        return [*value, *value.values(), *getattr(value, "__dict__", {}).values()]
    if isinstance(value, _SEQUENCES):
        return list(value)
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        if _is_framework(value):
            return None
        return [*value.__bases__, *attributes_of(value).values()]
    # A logger leads to all other loggers, and this package's own objects change whenever they are used.
    if isinstance(value, types.ModuleType | logging.Logger | int | str) or _package(type(value)) == __package__:
        return None
    attributes = attributes_of(value)
    return [type(value), *attributes, *attributes.values()] if attributes or not _is_framework(type(value)) else None


def attributes_of(value: Any) -> dict[str, Any]:
    """The attributes that the object holds itself, in its dictionary or its slots."""
    if isinstance(value, type):
        return {name: item for name, item in vars(value).items() if name not in _BOOKKEEPING}
    attributes = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            slots = [name for name, member in vars(base).items() if isinstance(member, types.MemberDescriptorType)]
            attributes.update({name: getattr(value, name, None) for name in slots})
    return attributes


def _function_parts(function: types.FunctionType) -> list[Any] | None:
    if is_from_library(function):
        # A library's decorator may wrap the program's own function.
        wrapped = getattr(function, "__wrapped__", None)
        return None if wrapped is None else [function.__code__, wrapped]
    names = names_in(function.__code__)
    settings = [vars(module)[name] for module in modules_of(function) for name in names if name in vars(module)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *_variables(function), *settings]


def is_from_library(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_LIBRARIES)


def _variables(function: types.FunctionType) -> list[Any]:
    variables = [function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__]
    for cell in function.__closure__ or ():
        # A cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            variables.append(cell.cell_contents)
    return variables


def modules_of(function: types.FunctionType) -> list[types.ModuleType]:
    """The program's other modules that it names, from which it may read a setting as ``config.RATE``."""
    return [each for each in _variables(function) if isinstance(each, types.ModuleType) and not _is_library(each)]


def names_in(code: types.CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in names_in(constant))
    return [*code.co_names, *inner]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_framework(kind: type) -> bool:
    """Whether the class is Python's or PyTorch's. One from code that was run by ``exec`` claims to be a built-in."""
    if kind.__module__ == "builtins":
        return not any(isinstance(item, types.FunctionType) for item in vars(kind).values())
    return _package(kind) in sys.stdlib_module_names or _package(kind) in ("torch", "numpy")


def _is_library(module: types.ModuleType) -> bool:
    return str(vars(module).get("__file__")).startswith(_LIBRARIES)


class _Identity:
    """Equals only what wraps the same object, whatever that object's own ``==`` does."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def _copy(fact: Any) -> Any:
    if isinstance(fact, np.ndarray):
        return fact.copy()
    if is_torch(fact):
        bits = _bits(fact)
        return _Weight(_kind(fact), None if bits is None else bits.clone())
    return fact


class _Weight(NamedTuple):
    """A PyTorch tensor's type, shape and place, and a copy of its bits."""

    kind: tuple[object, ...] | None
    bits: Any


def _kind(tensor: Any) -> tuple[object, ...] | None:
    import torch

    return None if torch.nn.parameter.is_lazy(tensor) else (tensor.dtype, tuple(tensor.shape), tensor.device)


def _bits(tensor: Any) -> Any:
    """Bits are compared rather than numbers, since NaN does not equal itself. It is None if there are no values."""
    import torch

    if _kind(tensor) is None or tensor.is_meta or type(tensor.detach()) is not torch.Tensor:
        return None
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = dense.resolve_conj().resolve_neg().contiguous().view(-1)
    bits = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    # Wide words are compared several times faster than bytes.
    return bits.view(torch.int64) if bits.numel() % 8 == 0 and bits.storage_offset() % 8 == 0 else bits


def _is_same(kept: Any, found: Any) -> bool:
    if type(kept) is tuple:
        return type(found) is tuple and kept == found
    if isinstance(kept, np.ndarray):
        is_alike = isinstance(found, np.ndarray) and (kept.dtype, kept.shape) == (found.dtype, found.shape)
        return is_alike and kept.tobytes() == found.tobytes()
    if not isinstance(kept, _Weight) or not is_torch(found) or kept.kind != _kind(found):
        return False
    bits = _bits(found)
    if bits is None or kept.bits is None:
        return bits is kept.bits
    return bits.dtype == kept.bits.dtype and bool(bits.equal(kept.bits))
