"""Operators whose results depend on values in a way that no graph can follow. Each of them waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._session import operation
from ._decompositions import COMPOSITES, into
from ._device import device, download
from ._storage import Geometry, held_of

Indices = Sequence[Tensor | None]


@into(COMPOSITES, "_local_scalar_dense")
def item(x: Tensor) -> Any:
    return download(held_of(x)).item()


@into(COMPOSITES, "equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return bool(a.shape == b.shape and (a == b).all())


@into(COMPOSITES, "_assert_async _assert_async.msg")
def check(condition: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    if not condition:
        raise RuntimeError(message)


@into(COMPOSITES, "nonzero")
def nonzero(x: Tensor) -> Tensor:
    session = device().session
    padded, counted = session.record(operation("PaddedNonZero", (True,), {}, 2), [held_of(torch.atleast_1d(x))])
    count = download(counted).item()
    found = padded.sliced([(0, 0, x.ndim, 1), (1, 0, count, 1)])
    return Geometry(torch.int64, (count, x.ndim), (1, max(count, 1))).holding(session.copy(found))


@into(COMPOSITES, "masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@into(COMPOSITES, "repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        if (repeats < 0).any():
            raise RuntimeError("repeats can not be negative")
        output_size = int(repeats.sum())
    places = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


@into(COMPOSITES, "bincount")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    count = max(int(x.max()) + 1 if x.numel() else 0, minlength)
    return weights.new_zeros(count).scatter_add(0, x.long(), weights)


@into(COMPOSITES, "unique_consecutive")
def runs(x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None) -> Any:
    rows = x.reshape(-1, 1) if dim is None else x.movedim(dim, 0).unsqueeze(-1).flatten(1)
    is_first = torch.ones(len(rows), dtype=torch.bool, device=x.device)
    is_first[1:] = (rows[1:] != rows[:-1]).any(1)
    starts = is_first.nonzero()[:, 0]
    values = x.reshape(-1)[starts] if dim is None else x.index_select(dim, starts)
    inverse = is_first.cumsum(0) - 1
    counts = starts.diff(append=starts.new_full([1], len(rows)))
    return values, inverse.view(x.shape) if dim is None else inverse, counts


@into(COMPOSITES, "_unique2")
def unique(x: Tensor, is_sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    ordered, order = x.reshape(-1).sort()
    values, inverse, counts = runs(ordered)
    return values, inverse.scatter(0, order, inverse).view(x.shape), counts


@into(COMPOSITES, "unique_dim")
def unique_rows(x: Tensor, dim: int, *options: bool) -> Any:
    """Stable sorts, from the last column to the first, put the rows in order."""
    order = torch.arange(x.shape[dim], device=x.device)
    for column in reversed(x.movedim(dim, 0).unsqueeze(-1).flatten(1).unbind(1)):
        order = order[column[order].argsort(stable=True)]
    values, inverse, counts = runs(x.index_select(dim, order), dim=dim)
    return values, inverse.scatter(0, order, inverse), counts


into(COMPOSITES, "_unique")(lambda *args, **options: unique(*args, **options)[:2])


@into(COMPOSITES, "histc")
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if low == high and x.numel():
        low = float(x.min())
        high = float(x.max())
    if low == high:
        low -= 1
        high += 1
    is_inside = (x >= low) & (x <= high)
    places = torch.where(is_inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return places.new_zeros(bins).scatter_add(0, places.reshape(-1), is_inside.long().reshape(-1)).to(x.dtype)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(x: Tensor, indices: Indices) -> list[Tensor | None]:
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            plain.append(index)
        elif index.shape != x.shape[len(plain) : len(plain) + index.ndim]:
            raise IndexError(f"the mask has the shape {list(index.shape)}, which does not fit {list(x.shape)}")
        else:
            plain += index.nonzero().unbind(1)
    return plain


def index_with_masks(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, indices: kernel(x, _without_masks(x, indices))


def put_with_masks(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def put(x: Tensor, indices: Indices, values: Tensor, adds: bool = False, unsafe: bool = False) -> Tensor:
        given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
        axis, mask = given[0]
        # One value for all that a mask picks needs no count of them, and so no wait.
        fills = len(given) == 1 and _is_mask(mask) and values.numel() == 1 and not adds
        if fills and mask.shape == x.shape[axis : axis + mask.ndim]:
            spread = mask.to(x.device, torch.bool).reshape([*mask.shape, *[1] * (x.ndim - axis - mask.ndim)])
            return x.masked_fill_(spread, values.reshape(()))
        return kernel(x, _without_masks(x, indices), values, adds)

    return put
