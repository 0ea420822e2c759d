"""NumPy's own functions that stay on the device, with NumPy's names for their parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _indexing, _ops
from ._arrays import as_array
from ._errors import DTypeError, RequestError, ShapeError
from ._tensor import NUMPY_FUNCTIONS, Tensor, arithmetic, matmul, promoted, session_of

# With these values, an option that the device lacks asks for nothing.
_DEFAULTS: dict[str, tuple[object, ...]] = {
    "out": (None,),
    "dtype": (None,),
    "where": (True,),
    "order": ("C",),
    "copy": (None,),
    "subok": (False, True),
    "casting": ("same_kind",),
}


def _register(function: Any, positional: str, implementation: Callable[..., Any]) -> None:
    """`positional` lists NumPy's parameters in their order. The implementation takes those that it knows by name."""
    names = positional.split()
    known = inspect.signature(implementation).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        for name in given.keys() - known.keys():
            value = given.pop(name)
            if not any(type(value) is type(default) and value == default for default in _DEFAULTS.get(name, ())):
                raise DTypeError(
                    f"on the device, numpy.{function.__name__} does not take this {name}; "
                    "leave it out, or call numpy() first"
                )
        return implementation(**given)

    NUMPY_FUNCTIONS[function] = call


def _truth(value: Any) -> Any:
    return value.astype(np.bool_) if isinstance(value, Tensor) else as_array(value) != 0


def _dot(a: Any, b: Any) -> Tensor:
    if not {np.ndim(a), np.ndim(b)} <= {1, 2}:
        raise RequestError("on the device, numpy.dot takes only vectors and matrices; use @ or *")
    return matmul(a, b)


def _where(condition: Any, x: Any = None, y: Any = None) -> Tensor:
    if x is None or y is None:
        raise DTypeError("on the device, numpy.where needs both values to choose from; for indices, call numpy() first")
    return _ops.where(condition, x, y)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None) -> Tensor:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise RequestError("the bounds are given both as a_min and a_max, and as min and max; keep one pair")
    return _ops.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _reshape(a: Tensor, shape: Any = None, newshape: Any = None) -> Tensor:
    """Before NumPy 2.1, the parameter's name is ``newshape``."""
    return a.reshape(newshape if shape is None else shape)


def _expand_dims(a: Tensor, axis: Any) -> Tensor:
    given = _indexing.whole_numbers(axis)
    rank = a.ndim + len(given)
    added = {_indexing.axis_in(each, rank) for each in given}
    if len(added) < len(given):
        raise ShapeError(f"the axes {given} name one axis twice")
    extents = iter(a.shape)
    return a.reshape([1 if each in added else next(extents) for each in range(rank)])


def _concatenate(arrays: Any, axis: int | None = 0) -> Tensor:
    if axis is not None:
        return _ops.concatenate(arrays, axis)
    parts = list(arrays)
    session = session_of(parts)
    # Python's numbers take the other parts' type, which they would not once they were flattened into arrays.
    operands = promoted(session, parts)
    typed = [each if isinstance(each, np.ndarray) else Tensor(session, each, parts) for each in operands]
    return _ops.concatenate([part.reshape(-1) for part in typed])


NUMPY_FUNCTIONS.update(
    {
        np.add: lambda a, b: arithmetic("Add", a, b),
        np.subtract: lambda a, b: arithmetic("Sub", a, b),
        np.multiply: lambda a, b: arithmetic("Mul", a, b),
        np.divide: lambda a, b: arithmetic("Div", a, b),
        np.power: lambda a, b: arithmetic("Pow", a, b),
        np.less: lambda a, b: arithmetic("Less", a, b),
        np.less_equal: lambda a, b: arithmetic("LessOrEqual", a, b),
        np.greater: lambda a, b: arithmetic("Greater", a, b),
        np.greater_equal: lambda a, b: arithmetic("GreaterOrEqual", a, b),
        np.equal: lambda a, b: arithmetic("Equal", a, b),
        np.not_equal: lambda a, b: ~arithmetic("Equal", a, b),
        np.bitwise_and: lambda a, b: arithmetic("And", a, b),
        np.bitwise_or: lambda a, b: arithmetic("Or", a, b),
        np.logical_and: lambda a, b: arithmetic("And", _truth(a), _truth(b)),
        np.logical_or: lambda a, b: arithmetic("Or", _truth(a), _truth(b)),
        np.logical_not: lambda x: ~_truth(x),
        np.invert: Tensor.__invert__,
        np.positive: Tensor.__pos__,
        np.negative: Tensor.__neg__,
        np.absolute: Tensor.__abs__,
        np.square: lambda x: +x.astype(np.int8) if x.dtype == np.bool_ else x * x,
        np.matmul: matmul,
        np.maximum: _ops.maximum,
        np.minimum: _ops.minimum,
        np.exp: _ops.exp,
        np.log: _ops.log,
        np.sqrt: _ops.sqrt,
        np.sin: _ops.sin,
        np.cos: _ops.cos,
        np.tanh: _ops.tanh,
        np.floor: _ops.floor,
        np.ceil: _ops.ceil,
    }
)

_SUM = "a axis dtype out keepdims initial where"
_MEAN = "a axis dtype out keepdims"
_EXTREME = "a axis out keepdims initial where"
_register(np.sum, _SUM, lambda a, axis=None, dtype=None, keepdims=False: a.sum(axis, dtype, keepdims=keepdims))
_register(np.mean, _MEAN, lambda a, axis=None, dtype=None, keepdims=False: a.mean(axis, dtype, keepdims=keepdims))
for _function in (np.max, np.amax):
    _register(_function, _EXTREME, lambda a, axis=None, keepdims=False: a.max(axis, keepdims=keepdims))
for _function in (np.min, np.amin):
    _register(_function, _EXTREME, lambda a, axis=None, keepdims=False: a.min(axis, keepdims=keepdims))
_register(np.argmax, "a axis out", lambda a, axis=None, keepdims=False: a.argmax(axis, keepdims=keepdims))
_register(np.argmin, "a axis out", lambda a, axis=None, keepdims=False: a.argmin(axis, keepdims=keepdims))
_register(np.cumsum, "a axis dtype out", lambda a, axis=None, dtype=None: a.cumsum(axis, dtype))
_register(np.dot, "a b out", _dot)
_register(np.where, "condition x y", _where)
_register(np.clip, "a a_min a_max out", _clip)
_register(np.reshape, "a shape order", _reshape)
_register(np.transpose, "a axes", lambda a, axes=None: a.transpose(axes))
_register(np.swapaxes, "a axis1 axis2", lambda a, axis1, axis2: a.swapaxes(axis1, axis2))
_register(np.expand_dims, "a axis", _expand_dims)
_register(np.broadcast_to, "array shape subok", lambda array, shape: _ops.broadcast_to(array, shape))
_register(np.concatenate, "arrays axis out", _concatenate)
_register(np.stack, "arrays axis out", lambda arrays, axis=0: _ops.stack(arrays, axis))
_register(
    np.split,
    "ary indices_or_sections axis",
    lambda ary, indices_or_sections, axis=0: _ops.split(ary, indices_or_sections, axis),
)
# A tensor has no layout that a caller could see, so any order will do for a copy.
_register(np.copy, "a order subok", lambda a, order=None: a._derived("Identity"))
_register(np.astype, "x dtype", lambda x, dtype: x.astype(dtype))
_register(np.shape, "a", lambda a: a.shape)
_register(np.ndim, "a", lambda a: a.ndim)
_register(np.size, "a axis", lambda a, axis=None: a.size if axis is None else a.shape[_indexing.axis_in(axis, a.ndim)])
