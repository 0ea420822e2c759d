"""Functions of tensors. Arrays and numbers may stand for all operands but one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import _dtypes, _indexing
from ._arrays import as_array, dtype_of, is_torch
from ._errors import ShapeError, _broadcast_write, _host_state
from ._session import operation
from ._tensor import Tensor, arithmetic, combine, computed, operand_of, promoted, session_of
from ._writes import overwritten

# The attributes that name a type.
_TYPES = ("to", "dtype", "output_dtype")


def op(name: str, *operands: Any, **attributes: Any) -> Tensor:
    """Any operation of docs/reference/operations.md that has one result, by its ONNX name, with no promotion of types.

    ``None`` leaves an optional operand out. An operand that decides a shape must be an array, not a `Tensor`.
    """
    session = session_of(operands)
    given = [None if operand is None else operand_of(operand) for operand in operands]
    for key in attributes.keys() & _TYPES:
        _dtypes.refuse_ambiguous(attributes[key])
    plain = {key: _plain(value) for key, value in attributes.items()}
    parsed = operation(name, tuple(operand is not None for operand in given), plain)
    written = [operands[position] for position in parsed.written]
    if not all(isinstance(operand, Tensor) for operand in written):
        raise _host_state(f"the operand that {name} overwrites")
    with overwritten(written, operands) as wholes:
        for position, whole in zip(parsed.written, wholes, strict=True):
            given[position] = whole
        return Tensor(session, session.record(parsed, given)[0], operands)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(_plain, value))
    return value if isinstance(value, int | float | str) else _dtypes.name_of(value)


def _is_whole(x: Any) -> bool:
    return dtype_of(operand_of(x)) in _dtypes.INTEGERS


def _in_floats(x: Any) -> Any:
    """A function that NumPy lacks computes integers in f64."""
    return combine("Cast", x, to="f64") if _is_whole(x) else x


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
    return combine("Erf", _in_floats(x))


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return combine("Sigmoid", _in_floats(x))


def floor(x: Tensor) -> Tensor:
    """Rounds each element down. Integers stay as they are."""
    return combine("Identity" if _is_whole(x) else "Floor", x)


def ceil(x: Tensor) -> Tensor:
    """Rounds each element up. Integers stay as they are."""
    return combine("Identity" if _is_whole(x) else "Ceil", x)


def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return combine("Relu", x)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """The Gaussian error linear unit. With ``approximate="tanh"``, it takes the tanh form."""
    return combine("Gelu", _in_floats(x), approximate=approximate)


def maximum(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The larger of each pair of elements."""
    return arithmetic("Max", a, b)


def minimum(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The lesser of each pair of elements."""
    return arithmetic("Min", a, b)


def clip(x: Tensor, least: ArrayLike | None = None, most: ArrayLike | None = None) -> Tensor:
    """Limits each element to lie between two bounds, either of which may be left out."""
    given = [x, *(bound for bound in (least, most) if bound is not None)]
    session = session_of(given)
    operands = iter(promoted(session, given))
    values = next(operands)
    bounds = [None if bound is None else next(operands) for bound in (least, most)]
    return computed(session, session.apply("Clip", [values, *bounds]), given)


def where(condition: ArrayLike, chosen: ArrayLike, otherwise: ArrayLike) -> Tensor:
    """`chosen` where the condition holds, else `otherwise`."""
    session = session_of((condition, chosen, otherwise))
    mask = condition if isinstance(condition, Tensor) else as_array(condition)
    mask = mask if mask.dtype == np.bool_ else mask != 0
    choices = chosen, otherwise
    return Tensor(session, session.apply("Where", [operand_of(mask), *promoted(session, choices)]), choices)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The softmax along one axis."""
    return combine("Softmax", _in_floats(x), axis=_indexing.axis_in(axis, len(x.shape)))


def topk(x: Tensor, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or least values along an axis, in order, and their positions, as ``torch.topk`` gives them."""
    session = session_of([x])
    attributes = {"k": operator.index(k), "axis": _indexing.axis_in(axis, len(x.shape)), "largest": bool(largest)}
    values, positions = session.record(operation("TopK", (True,), attributes, 2), [operand_of(x)])
    return Tensor(session, values, [x]), Tensor(session, positions, [])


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
    given = queries, keys, values, mask
    session = session_of(given)
    operands = promoted(session, [queries, keys, values]) + ([] if mask is None else [operand_of(mask)])
    scaling = {} if scale is None else {"scale": float(scale)}
    return Tensor(session, session.apply("Attention", operands, is_causal=causal, **scaling), given)


def packed_attention(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    lengths: ArrayLike,
    *,
    max_length: int,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attention of batch × heads × tokens × width, within each of several sequences that lie one behind the other.

    `lengths` has the number of tokens of each sequence, and none may be more than `max_length`.
    """
    given = queries, keys, values, lengths
    session = session_of(given)
    operands = [*promoted(session, [queries, keys, values]), operand_of(lengths)]
    scaling = {} if scale is None else {"scale": float(scale)}
    result = session.apply("PackedAttention", operands, max_length=_plain(max_length), is_causal=causal, **scaling)
    return Tensor(session, result, given)


def concatenate(parts: Sequence[ArrayLike], axis: int = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    return combine("Concat", *parts, axis=_plain(axis))


def stack(parts: Sequence[ArrayLike], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return concatenate([_with_axis(part, axis) for part in parts], axis)


def _with_axis(part: Any, axis: int) -> Any:
    """A PyTorch tensor stays one, since NumPy takes neither its gradient nor all of its types."""
    return part.unsqueeze(_indexing.axis_in(axis, part.ndim + 1)) if is_torch(part) else np.expand_dims(part, axis)


def split(x: Tensor, parts: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Splits a tensor into so many equal parts, or at these positions, as ``numpy.split`` does."""
    axis = _indexing.axis_in(axis, x.ndim)
    extent = x.shape[axis]
    if isinstance(parts, int | np.integer):
        if parts < 1 or extent % parts:
            raise ShapeError(f"{extent} elements do not split into {parts} equal parts; give the positions")
        parts = [extent // parts * part for part in range(1, parts)]
    return [x[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise([0, *parts, extent])]


def broadcast_to(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """Repeats a tensor to fill a shape. The result is a view that cannot be written."""
    extents = _indexing.extents_of(shape)
    tensor = x if isinstance(x, Tensor) else combine("Identity", x)
    view = tensor._view(lambda held: held.broadcast(extents))
    view._refusal = _broadcast_write
    return view
