"""Operators that move elements, or pick them by indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import _ops
from ..._lines import callers_line
from ..._ops import op, where
from ..._session import operation
from ..._tensor import Tensor
from .._device import FROM_ZERO
from .table import along, counting, full, is_bool, is_float, lowers, widened, with_axis

_REDUCTIONS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _checked(name: str, x: Tensor, index: Tensor, *others: Tensor, axis: int = 0, **attributes: Any) -> Tensor:
    """Applies an operation that fails on a bad index. The engine would count a negative one from the end."""
    index = index._cast("i64")
    operands = [x, where(index < 0, index - x.shape[axis], index), *others]
    if name != "ScatterND":
        attributes["axis"] = axis
    label = callers_line() + FROM_ZERO
    return Tensor(x._session, x._session.apply(name, [each._held for each in operands], label, **attributes))


@lowers("cat")
def cat(parts: Sequence[Tensor], dim: int = 0, *, like: Any) -> Tensor:
    filled = [part._cast(like.dtype) for part in parts if part.size]
    return _ops.concatenate(filled, dim) if filled else full(like.shape, 0, like.dtype)


@lowers("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = [dim % max(x.ndim, 1) for dim in dims]
    return x[(*(slice(None, None, -1 if axis in flipped else 1) for axis in range(x.ndim)), ...)]


@lowers("arange.start_step")
def arange(start: float, end: float, step: float = 1, *, like: Any, **options: Any) -> Tensor:
    counts = counting(like.numel())
    return start + counts._cast("f64") * step if like.is_floating_point() else int(start) + counts * int(step)


@lowers("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _checked("Gather", with_axis(x), index, axis=dim)


lowers("embedding")(lambda table, index, *options: index_select(table, 0, index))


@lowers("embedding_dense_backward")
def embedding_backward(gradient: Tensor, index: Tensor, rows: int, padding: int, scales: bool) -> Tensor:
    index = index.reshape(index.size, 1)._cast("i64")
    updates = widened(gradient).reshape(index.size, gradient.shape[-1])
    if scales:
        counts = _checked("ScatterND", full([rows], 0, "f32"), index, full([index.size], 1, "f32"), reduction="add")
        updates = updates / counts[index]
    updates = where(index == padding, 0, updates) if padding >= 0 else updates
    return _checked("ScatterND", full([rows, updates.shape[1]], 0, updates.dtype), index, updates, reduction="add")


@lowers("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not index.size:
        return full(index.shape, 0, x.dtype)
    x = with_axis(x)
    index = with_axis(index)
    dim %= x.ndim
    position = index_select(counting(x.shape[dim]), 0, index) * math.prod(x.shape[dim + 1 :])
    for axis, extent in enumerate(index.shape):
        if axis != dim and extent > 1:
            position = position + along(counting(extent) * math.prod(x.shape[axis + 1 :]), axis, x.ndim)
    return op("Gather", x.reshape(-1), position)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce", takes_numbers=True)
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, *, reduce: str | None = None) -> Tensor:
    if not index.size:
        return x
    x = with_axis(x)
    index = with_axis(index)
    source = source._cast(x.dtype)
    updates = source[tuple(map(slice, index.shape))] if source.shape else _ops.broadcast_to(source, index.shape)
    if is_bool(x) and reduce is not None:
        return scatter(x._cast("i32"), dim, index, updates, reduce=reduce)
    reduction = "none" if reduce is None else _REDUCTIONS[reduce]
    return _checked("ScatterElements", x, index, updates, axis=dim, reduction=reduction)


lowers("scatter_add")(lambda x, dim, index, source: scatter(x, dim, index, source, reduce="add"))


@lowers("scatter_reduce.two")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool = True) -> Tensor:
    if not include_self:
        # Any of the values that an element gets is as good as nothing for a maximum or a minimum.
        start = source if how in ("amax", "amin") else full((), int(how == "prod"), x.dtype)
        x = scatter(x, dim, index, start)
    result = scatter(x, dim, index, source, reduce=how)
    if how != "mean":
        return result
    counts = scatter(full(x.shape, int(include_self), "i32"), dim, index, full((), 1, "i32"), reduce="add")
    quotient = (result if is_float(x) else result._cast("f64")) / _ops.maximum(counts, 1)._cast(widened(x).dtype)
    return quotient if is_float(x) else _ops.floor(quotient)


@lowers("index_reduce")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool = True) -> Tensor:
    source = with_axis(source)
    spread = _ops.broadcast_to(along(index, dim % source.ndim, source.ndim), source.shape)
    return scatter_reduce(x, dim, spread, source, how, include_self)


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


lowers("index.Tensor _unsafe_index.Tensor")(lambda x, indices: x[_key(indices)])
lowers("take")(lambda x, index: x.reshape(-1)[index])


@lowers("_index_put_impl_", takes_numbers=True)
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool = False, *_: Any) -> Tensor:
    result = x._cast("i32").copy() if adds and is_bool(x) else x.copy()
    subscript = result._subscript(_key(indices))
    held = values._cast(result.dtype)._held
    subscript.add(held) if adds else subscript.write(held)
    return result


@lowers("put")
def put(x: Tensor, index: Tensor, source: Tensor, adds: bool = False) -> Tensor:
    return index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), adds)


@lowers("nonzero_static")
def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not x.size or not x.shape:
        return full([size, x.ndim], fill_value, "i64")
    session = x._session
    padded, count = (
        Tensor(session, each) for each in session.record(operation("PaddedNonZero", (True,), {}, 2), [x._held])
    )
    return where(counting(size) < count, constant_pad(padded, [0, size - x.size]), fill_value).T


@lowers("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, like: Any) -> Tensor:
    if not source.size:
        return x
    mask = _ops.broadcast_to(mask, like.shape)
    turns = where(mask, mask.cumsum().reshape(like.shape) - 1, 0)
    return where(mask, _checked("Gather", source.reshape(-1), turns), x)


@lowers("constant_pad_nd")
def constant_pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    for axis, before, behind in zip(reversed(range(x.ndim)), pads[::2], pads[1::2], strict=False):
        margins = [
            full([*x.shape[:axis], max(pad, 0), *x.shape[axis + 1 :]], value, x.dtype) for pad in (before, behind)
        ]
        if before > 0 or behind > 0:
            x = _ops.concatenate([margins[0], x, margins[1]], axis)
        x = x[(*[slice(None)] * axis, slice(max(-before, 0), x.shape[axis] + min(behind, 0)))]
    return x


@lowers("repeat")
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.reshape([1] * (len(repeats) - x.ndim) + list(x.shape))
    return op("Tile", x, np.array(repeats, np.int64)) if repeats else x
