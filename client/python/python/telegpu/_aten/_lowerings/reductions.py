"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ... import _ops
from ..._ops import op, where
from ..._tensor import Tensor
from .elementwise import is_nan
from .indexing import gather
from .table import counting, full, is_bool, is_float, lowers, widened, with_axis

Dims = Sequence[int] | int | None


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """No axes mean all of them."""
    given = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [axis % x.ndim for axis in given] if x.shape else []


def _numeric(x: Tensor) -> Tensor:
    return x._cast("uint8") if is_bool(x) else x


@lowers("sum sum.dim_IntList")
def total(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None, like: Any) -> Tensor:
    return x._cast(like.dtype).sum(_axes(x, dims))


@lowers("mean mean.dim")
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None, like: Any) -> Tensor:
    return x._cast(like.dtype).mean(_axes(x, dims))


@lowers("prod prod.dim_int")
def product(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None, like: Any) -> Tensor:
    return _numeric(x._cast(like.dtype))._reduce("ReduceProd", _axes(x, dims), False)


lowers("amax max")(lambda x, dims=None, keepdim=False: x.max(_axes(x, dims)))
lowers("amin min")(lambda x, dims=None, keepdim=False: x.min(_axes(x, dims)))
lowers("argmax")(lambda x, dim=None, keepdim=False: with_axis(x).argmax(dim))
lowers("argmin")(lambda x, dim=None, keepdim=False: with_axis(x).argmin(dim))
lowers("max.dim")(lambda x, dim, keepdim=False: (with_axis(x).max(dim), with_axis(x).argmax(dim)))
lowers("min.dim")(lambda x, dim, keepdim=False: (with_axis(x).min(dim), with_axis(x).argmin(dim)))


@lowers("any any.dim any.dims")
def any_of(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return x._cast("bool")._reduce("ReduceMax", [] if dims == [] else _axes(x, dims), False)


@lowers("all all.dim all.dims")
def all_of(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return ~any_of(~x._cast("bool"), dims)


@lowers("var_mean.correction")
def var_mean(x: Tensor, dims: Dims = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    x = widened(x)
    axes = _axes(x, dims)
    centre = x.mean(axes, keepdims=True)
    freedom = max(math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction), 0)
    return ((x - centre) ** 2).sum(axes) / freedom, centre


lowers("var.correction")(lambda *args, **options: var_mean(*args, **options)[0])


def _scan(name: str) -> Callable[..., Tensor]:
    return lambda x, dim, *, dtype=None, like: op(name, with_axis(x._cast(like.dtype)), axis=dim)


lowers("cumsum")(_scan("CumSum"))
lowers("cumprod")(_scan("CumProd"))
# Its gradient takes the difference of two such sums, and so needs their last bit.
lowers("logcumsumexp _logcumsumexp")(lambda x, dim: op("LogCumSumExp", with_axis(x._cast("f64")), axis=dim))


def _running_best(x: Tensor, dim: int, is_as_good: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Each round doubles the span that an element has been compared with."""
    x = with_axis(x).swapaxes(dim, -1)
    positions = _ops.broadcast_to(counting(x.shape[-1]), x.shape)
    span = 1
    while span < x.shape[-1]:
        earlier, places = (_ops.concatenate([each[..., :span], each[..., :-span]], -1) for each in (x, positions))
        stays = is_as_good(x, earlier) | is_nan(x)
        x = where(stays, x, earlier)
        positions = where(stays, positions, places)
        span *= 2
    return x.swapaxes(dim, -1), positions.swapaxes(dim, -1)


lowers("cummax")(lambda x, dim: _running_best(x, dim, lambda a, b: a >= b))
lowers("cummin")(lambda x, dim: _running_best(x, dim, lambda a, b: a <= b))


@lowers("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool, like: Any) -> Tensor:
    return _ops.softmax(with_axis(x._cast(like.dtype)), dim)


@lowers("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> tuple[Tensor, Tensor]:
    return _ops.topk(_numeric(with_axis(x)), k, dim, largest=largest)


@lowers("sort.stable")
def sort(x: Tensor, *, stable: bool | None = None, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return topk(x, with_axis(x).shape[dim], dim, descending)


def _ranked(x: Tensor, dim: int, rank: Tensor) -> tuple[Tensor, Tensor]:
    values, positions = sort(x, dim=dim)
    return gather(values, dim, rank), gather(positions, dim, rank)


@lowers("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    shape = list(with_axis(x).shape)
    shape[dim] = 1
    return _ranked(x, dim, full(shape, k - 1, "i64"))


def _median(skips_nan: bool) -> Callable[..., Any]:
    def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return median(x.reshape(-1), 0)[0] if x.size else full((), math.nan if is_float(x) else 0, x.dtype)
        x = with_axis(x)
        # NaN sorts behind all numbers.
        numbers = (~is_nan(x)).sum(dim, keepdims=True)
        middle = op("Div", _ops.maximum(numbers - 1, 0), full((), 2, "i64"))
        return _ranked(x, dim, middle if skips_nan else where(numbers < x.shape[dim], numbers, middle))

    return median


lowers("median median.dim")(_median(skips_nan=False))
lowers("nanmedian nanmedian.dim")(_median(skips_nan=True))


@lowers("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """In sorted order, the longest run of equal values ends where an element is furthest from its run's start."""
    values, positions = sort(with_axis(x).swapaxes(dim, -1))
    last = (counting(values.shape[-1]) - searchsorted(values, values)).argmax(-1, keepdims=True)
    return gather(values, -1, last).swapaxes(dim, -1), gather(positions, -1, last).swapaxes(dim, -1)


@lowers("searchsorted.Tensor")
def searchsorted(
    bounds: Tensor, x: Tensor, *, right: bool = False, side: str | None = None, sorter: Tensor | None = None, **_: Any
) -> Tensor:
    """It bisects, with the same number of steps for each element."""
    bounds = bounds if sorter is None else gather(bounds, -1, sorter)
    x = x.reshape(-1) if bounds.ndim == 1 else x
    count = bounds.shape[-1]
    found = full(x.shape, 0, "i64")
    for bit in reversed(range(count.bit_length())):
        tried = _ops.minimum(found + (1 << bit), count)
        bound = gather(bounds, -1, tried - 1)
        found = where((bound > x) if right or side == "right" else (bound >= x), found, tried)
    return found


lowers("bucketize.Tensor")(lambda x, bounds, **options: searchsorted(bounds, x, **options))
