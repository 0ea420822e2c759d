"""Functions of tensors. Arrays and numbers may stand for all operands but one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import _dtypes, _indexing
from ._arrays import as_array
from .errors import RequestError, ShapeError
from .tensor import NUMPY_FUNCTIONS, Tensor, combine, matmul, operand_of, promoted, session_of


def op(name: str, *operands: Any, **attributes: Any) -> Tensor:
    """Any operation of docs/operations.md by its ONNX name, with no promotion of types.

    ``None`` leaves an optional operand out. An operand that decides a shape must be an array, not a `Tensor`.
    """
    session = session_of(operands)
    given = [None if operand is None else operand_of(operand) for operand in operands]
    return Tensor(session, session.apply(name, given, **{key: _plain(value) for key, value in attributes.items()}))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str) else _dtypes.name_of(value)


def exp(x: Tensor) -> Tensor:
    """e to the power of each element."""
    return combine("Exp", x, in_floats=True)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return combine("Log", x, in_floats=True)


def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return combine("Sqrt", x, in_floats=True)


def sin(x: Tensor) -> Tensor:
    """The sine, of radians."""
    return combine("Sin", x, in_floats=True)


def cos(x: Tensor) -> Tensor:
    """The cosine, of radians."""
    return combine("Cos", x, in_floats=True)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return combine("Tanh", x, in_floats=True)


def erf(x: Tensor) -> Tensor:
    """The error function."""
    return combine("Erf", x, in_floats=True)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return combine("Sigmoid", x, in_floats=True)


def floor(x: Tensor) -> Tensor:
    """Rounded down."""
    return combine("Floor", x, in_floats=True)


def ceil(x: Tensor) -> Tensor:
    """Rounded up."""
    return combine("Ceil", x, in_floats=True)


def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return combine("Relu", x)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """With ``approximate="tanh"``, the tanh form."""
    return combine("Gelu", x, in_floats=True, approximate=approximate)


def maximum(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The larger of each pair of elements."""
    return combine("Max", a, b)


def minimum(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The lesser of each pair of elements."""
    return combine("Min", a, b)


def clip(x: Tensor, least: ArrayLike | None = None, most: ArrayLike | None = None) -> Tensor:
    """Held between two bounds, either of which may be left out."""
    raised = x if least is None else maximum(x, least)
    return minimum(raised, most) if most is not None else raised.copy() if raised is x else raised


def where(condition: ArrayLike, chosen: ArrayLike, otherwise: ArrayLike) -> Tensor:
    """`chosen` where the condition holds, else `otherwise`."""
    session = session_of((condition, chosen, otherwise))
    mask = condition if isinstance(condition, Tensor) else as_array(condition)
    mask = mask if mask.dtype == np.bool_ else mask != 0
    return Tensor(session, session.apply("Where", [operand_of(mask), *promoted([chosen, otherwise])]))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Along one axis."""
    return combine("Softmax", x, in_floats=True, axis=_indexing.axis_in(axis, len(x.shape)))


def layer_norm(
    x: Tensor, scale: ArrayLike, bias: ArrayLike | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    """Normalises over the axes from `axis` on, to a mean of 0 and a variance of 1, then scales and shifts."""
    operands = (x, scale) if bias is None else (x, scale, bias)
    return combine("LayerNormalization", *operands, axis=axis, epsilon=epsilon)


def rms_norm(x: Tensor, scale: ArrayLike, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    """Divides by the root mean square over the axes from `axis` on, then scales."""
    return combine("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)


def attention(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Scaled dot-product attention, of batch × heads × tokens × width.

    A mask is true where a query may see a key, or else is added to the scores.
    """
    session = session_of((queries, keys, values, mask))
    operands = promoted([queries, keys, values]) + ([] if mask is None else [operand_of(mask)])
    scaling = {} if scale is None else {"scale": float(scale)}
    return Tensor(session, session.apply("Attention", operands, is_causal=causal, **scaling))


def concatenate(parts: Sequence[ArrayLike], axis: int = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    return combine("Concat", *parts, axis=_plain(axis))


def stack(parts: Sequence[ArrayLike], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return concatenate([np.expand_dims(part, axis) for part in parts], axis)


def split(x: Tensor, parts: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Into so many equal parts, or at these positions, as ``numpy.split`` does."""
    axis = _indexing.axis_in(axis, x.ndim)
    extent = x.shape[axis]
    if isinstance(parts, int | np.integer):
        if parts < 1 or extent % parts:
            raise ShapeError(f"{extent} elements do not split into {parts} equal parts; give the positions")
        parts = [extent // parts * part for part in range(1, parts)]
    return [x[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise([0, *parts, extent])]


def broadcast_to(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """Repeated to fill a shape."""
    result = combine("Expand", x, shape=(extents := _indexing.whole_numbers(shape)))
    if result.shape != extents:
        raise ShapeError(f"a tensor of shape {x.shape} does not broadcast to {extents}")
    return result


def _dot(a: ArrayLike, b: ArrayLike) -> Tensor:
    if not {np.ndim(a), np.ndim(b)} <= {1, 2}:
        raise RequestError("on the device, numpy.dot takes only vectors and matrices; use @ or *")
    return matmul(a, b)


NUMPY_FUNCTIONS.update(
    {
        np.add: lambda a, b: combine("Add", a, b),
        np.subtract: lambda a, b: combine("Sub", a, b),
        np.multiply: lambda a, b: combine("Mul", a, b),
        np.divide: lambda a, b: combine("Div", a, b, in_floats=True),
        np.power: lambda a, b: combine("Pow", a, b),
        np.less: lambda a, b: combine("Less", a, b),
        np.less_equal: lambda a, b: combine("LessOrEqual", a, b),
        np.greater: lambda a, b: combine("Greater", a, b),
        np.greater_equal: lambda a, b: combine("GreaterOrEqual", a, b),
        np.equal: lambda a, b: combine("Equal", a, b),
        np.not_equal: lambda a, b: ~combine("Equal", a, b),
        np.bitwise_and: lambda a, b: combine("And", a, b),
        np.bitwise_or: lambda a, b: combine("Or", a, b),
        np.negative: Tensor.__neg__,
        np.absolute: Tensor.__abs__,
        np.square: lambda x: x * x,
        np.dot: _dot,
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.expand_dims: lambda x, axis: op("Unsqueeze", x, axes=axis),
    }
)
for _function in (exp, log, sqrt, sin, cos, tanh, floor, ceil, maximum, minimum, matmul, clip, where):
    NUMPY_FUNCTIONS[getattr(np, _function.__name__)] = _function
for _name in ("concatenate", "stack", "split", "broadcast_to"):
    NUMPY_FUNCTIONS[getattr(np, _name)] = globals()[_name]
for _name in ("sum", "mean", "max", "min", "argmax", "argmin", "cumsum", "reshape", "transpose", "swapaxes", "copy"):
    NUMPY_FUNCTIONS[getattr(np, _name)] = getattr(Tensor, _name)
