"""Average pooling, interpolation and padding with the edge, and their gradients.

Along each axis, all of them are a sparse matrix that only the shapes decide. The gradient is its transpose. Both are
applied as a gather and a sum, which needs no atomics.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._arrays import Array
from ..._ops import op, where
from ..._tensor import Tensor
from .table import full, is_float, lowers, per_axis, widened

Ints = Sequence[int]


class _Taps(NamedTuple):
    """For each element of the result along one axis, a row of positions in the input, and their weights."""

    positions: Array
    weights: Array

    def transposed(self, extent: int) -> _Taps:
        rows, columns = np.nonzero(self.weights)
        order = np.argsort(self.positions[rows, columns], kind="stable")
        rows = rows[order]
        columns = columns[order]
        sources = self.positions[rows, columns]
        turns = np.arange(len(sources)) - np.searchsorted(sources, sources)
        shape = extent, turns.max(initial=0) + 1
        result = _Taps(np.zeros(shape, np.int64), np.zeros(shape))
        result.positions[sources, turns] = rows
        result.weights[sources, turns] = self.weights[rows, columns]
        return result


def _applied(x: Tensor, all_taps: Sequence[_Taps]) -> Tensor:
    for axis, taps in enumerate(all_taps, x.ndim - len(all_taps)):
        picked = x[(*[slice(None)] * axis, taps.positions)]
        if taps.weights.shape[1] > 1 or (taps.weights != 1).any():
            picked = widened(picked) if is_float(picked) else picked._cast("f64")
            weights = taps.weights.astype(picked.dtype).reshape(*taps.weights.shape, *[1] * (x.ndim - 1 - axis))
            # A tap that only fills its row must not pass on an infinity.
            picked = (picked * weights if weights.all() else where(weights != 0, picked * weights, 0)).sum(axis + 1)
        x = picked.reshape(*x.shape[:axis], len(taps.positions), *x.shape[axis + 1 :])
    return x


def _register(forward: str, backward: str, axes: int, skipped: int, make: Callable[..., _Taps]) -> None:
    """`make` takes an axis, its two extents, and the operator's settings. The gradient has `skipped` others first."""

    def taps(before: Ints, after: Ints, settings: Sequence[Any]) -> list[_Taps]:
        return [make(axis, before[axis - axes], after[axis - axes], *settings) for axis in range(axes)]

    @lowers(forward)
    def apply(x: Tensor, *settings: Any, like: Any) -> Tensor:
        if not like.numel():
            return full(like.shape, 0, like.dtype)
        result = _applied(x, taps(x.shape, like.shape, settings[skipped - 1 :]))
        # An image of bytes is rounded, while an average of other integers is cut off.
        return op("Round", result) if like.dtype is torch.uint8 and is_float(result) else result

    @lowers(backward)
    def apply_transposed(gradient: Tensor, *settings: Any, like: Any) -> Tensor:
        if not like.numel():
            return full(like.shape, 0, like.dtype)
        pairs = zip(taps(like.shape, gradient.shape, settings[skipped:]), like.shape[-axes:], strict=True)
        return _applied(gradient, [each.transposed(extent) for each, extent in pairs])


def _means(starts: Array, ends: Array, divisors: Any) -> _Taps:
    positions = starts[:, None] + np.arange((ends - starts).max())
    return _Taps(np.minimum(positions, ends[:, None] - 1), (positions < ends[:, None]) / np.reshape(divisors, (-1, 1)))


def _average(
    axis: int,
    before: int,
    after: int,
    taps: Ints,
    strides: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> _Taps:
    width, stride, pad = (per_axis(each, axis + 1)[axis] for each in (taps, strides or taps, padding))
    starts = np.arange(after) * stride - pad
    ends = np.minimum(starts + width, before + pad)
    inner_starts = np.maximum(starts, 0)
    inner_ends = np.minimum(ends, before)
    counts = ends - starts if counts_padding else inner_ends - inner_starts
    return _means(inner_starts, inner_ends, counts if divisor is None else divisor if axis == 0 else 1)


def _adaptive(axis: int, before: int, after: int, *size: Any) -> _Taps:
    starts = np.arange(after) * before // after
    ends = -(np.arange(1, after + 1) * -before // after)
    return _means(starts, ends, ends - starts)


def _edge(axis: int, before: int, after: int, padding: Ints) -> _Taps:
    positions = np.arange(after) - padding[-2 - 2 * axis]
    return _Taps(positions.clip(0, before - 1)[:, None], np.ones((after, 1)))


def _step(axis: int, before: int, after: int, scales: Sequence[float | None]) -> float:
    scale = scales[axis] if axis < len(scales) else None
    return 1 / scale if scale else before / after


def _nearest(shift: float) -> Callable[..., _Taps]:
    def make(axis: int, before: int, after: int, *scales: float | None) -> _Taps:
        # PyTorch rounds this product to f32, which decides the ties.
        places = (np.arange(after, dtype=np.float32) + shift) * np.float32(_step(axis, before, after, scales))
        return _Taps(np.minimum(places.astype(np.int64), before - 1)[:, None], np.ones((after, 1)))

    return make


def _cubic(distances: Array, steepness: float) -> Array:
    """Keys's kernel."""
    near = ((steepness + 2) * distances - steepness - 3) * distances**2 + 1
    far = steepness * (((distances - 5) * distances + 8) * distances - 4)
    return np.where(distances <= 1, near, np.where(distances < 2, far, 0))


def _interpolation(reach: int) -> Callable[..., _Taps]:
    """A reach of 1 is linear, and one of 2 is cubic."""

    def make(axis: int, before: int, after: int, aligns_corners: bool, *scales: float | None) -> _Taps:
        if aligns_corners:
            places = np.arange(after) * ((before - 1) / max(after - 1, 1))
        else:
            places = (np.arange(after) + 0.5) * _step(axis, before, after, scales) - 0.5
        positions = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
        distances = abs(positions - places[:, None])
        return _Taps(positions.clip(0, before - 1), 1 - distances if reach == 1 else _cubic(distances, -0.75))

    return make


def _antialiased(reach: int) -> Callable[..., _Taps]:
    """In shrinking, the kernel widens by the same factor. Taps outside the input are left out."""

    def make(axis: int, before: int, after: int, aligns_corners: bool, *scales: float | None) -> _Taps:
        step = (before - 1) / (after - 1) if aligns_corners and after > 1 else 0
        step = step if aligns_corners else _step(axis, before, after, scales)
        width = max(step, 1)
        centres = (np.arange(after)[:, None] + 0.5) * step
        positions = np.floor(centres - reach * width + 0.5).astype(np.int64) + np.arange(
            math.ceil(2 * reach * width) + 1
        )
        distances = abs(positions + 0.5 - centres) / width
        weights = np.maximum(1 - distances, 0) if reach == 1 else _cubic(distances, -0.5)
        weights *= (positions >= 0) & (positions < before)
        return _Taps(positions.clip(0, before - 1), weights / weights.sum(1, keepdims=True))

    return make


@lowers("grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool) -> Tensor:
    settings = {
        "mode": ("linear", "nearest", "cubic")[mode],
        "padding_mode": ("zeros", "border", "reflection")[padding],
    }
    return op("GridSample", x, grid, align_corners=aligns_corners, **settings)


def _adaptive_max(axes: int) -> Callable[..., tuple[Tensor, Tensor]]:
    def pool(x: Tensor, size: Ints, like: Any) -> tuple[Tensor, Tensor]:
        plane = x.shape[-axes:]
        windows = [_adaptive(0, *pair).positions for pair in zip(plane, like[0].shape[-axes:], strict=True)]
        # The axes of the result come first, and those within a window behind them.
        spread = [
            np.expand_dims(each, [other for other in range(2 * axes) if other % axes != axis])
            for axis, each in enumerate(windows)
        ]
        positions = np.ravel_multi_index(spread, plane).reshape(math.prod(map(len, windows)), -1)
        values = x.reshape(math.prod(x.shape[:-axes]), math.prod(plane))[:, positions]
        starts = np.arange(0, positions.size, positions.shape[1])
        return values.max(2), op("Gather", positions.reshape(-1), values.argmax(2) + starts)

    return pool


for _axes in (2, 3):
    lowers(f"adaptive_max_pool{_axes}d")(_adaptive_max(_axes))
    _register(f"avg_pool{_axes}d", f"avg_pool{_axes}d_backward", _axes, 1, _average)
    _register(f"_adaptive_avg_pool{_axes}d", f"_adaptive_avg_pool{_axes}d_backward", _axes, 1, _adaptive)
for _axes, _linear in enumerate(["linear1d", "bilinear2d", "trilinear3d"], 1):
    _register(f"replication_pad{_axes}d", f"replication_pad{_axes}d_backward", _axes, 1, _edge)
    _register(f"upsample_nearest{_axes}d", f"upsample_nearest{_axes}d_backward", _axes, 2, _nearest(0))
    _register(f"_upsample_nearest_exact{_axes}d", f"_upsample_nearest_exact{_axes}d_backward", _axes, 2, _nearest(0.5))
    _register(f"upsample_{_linear}", f"upsample_{_linear}_backward", _axes, 2, _interpolation(1))
_register("upsample_bicubic2d", "upsample_bicubic2d_backward", 2, 2, _interpolation(2))
_register("_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward", 2, 2, _antialiased(1))
_register("_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward", 2, 2, _antialiased(2))
