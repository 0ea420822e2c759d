"""Max pooling, with its gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._ops import op, where
from ..._tensor import Tensor
from .convolution import Ints, window_of
from .indexing import scatter
from .table import along, counting, full, lowers, per_axis, widened

# If an element lies in more windows than this, it is quicker to scatter from the windows than to look into each.
_MOST_WINDOWS = 9


def _max_pool(axes: int) -> Callable[..., tuple[Tensor, Tensor]]:
    def pool(
        x: Tensor, taps: Ints, strides: Ints = (), padding: Ints = (0,), dilations: Ints = (1,), ceil_mode: bool = False
    ) -> tuple[Tensor, Tensor]:
        x = x if x.ndim == axes + 2 else x[None]
        window: dict[str, Any] = window_of(axes, strides or taps, padding, dilations)
        window.update(kernel_shape=per_axis(taps, axes), ceil_mode=ceil_mode)
        # ONNX counts positions in the whole tensor, and PyTorch in each plane.
        plane = full((), math.prod(x.shape[2:]), "i64")
        return op("MaxPool", x, **window), op("Mod", op("MaxPoolIndices", x, **window), plane)

    return pool


def _scattered(axes: int, gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    planes = math.prod(x.shape[:-axes])
    rows = planes, math.prod(gradient.shape[-axes:])
    updates = widened(gradient).reshape(rows)
    zeros = full([planes, math.prod(x.shape[-axes:])], 0, updates.dtype)
    return scatter(zeros, 1, indices.reshape(rows), updates, reduce="add")


def _gathered(gradient: Tensor, x: Tensor, indices: Tensor, strides: Ints, padding: Ints, overlaps: Ints) -> Tensor:
    """Each element adds up the windows that have chosen it, which needs no atomics and keeps the channels last.

    Each axis is cut into runs of one stride, since the elements of a run lie in the same windows.
    """
    axes = len(strides)
    outer = x.shape[:-axes]
    lengths = x.shape[-axes:]
    runs = [-(-(length + pad) // stride) for length, pad, stride in zip(lengths, padding, strides, strict=True)]
    positions = full((), 0, "i64")
    for axis, (count, stride) in enumerate(zip(runs, strides, strict=True)):
        own = along(counting(count), 2 * axis, 2 * axes) * stride + along(counting(stride), 2 * axis + 1, 2 * axes)
        positions = positions * lengths[axis] + (own - padding[axis])
    behind = [max(count - steps, 0) for count, steps in zip(runs, gradient.shape[-axes:], strict=True)]
    margins = np.array([*[0] * len(outer), *(each - 1 for each in overlaps), *[0] * len(outer), *behind])
    cuts = [extent for pair in zip(runs, strides, strict=True) for extent in pair]

    def in_windows(values: Tensor) -> Tensor:
        padded = op("Pad", values, margins)
        steps = [math.prod(padded.shape[axis + 1 :]) for axis in range(padded.ndim)]
        spatial = steps[-axes:]
        moves = [*steps[:-axes], *(move for step in spatial for move in (step, 0)), *spatial]
        return op("AsStrided", padded, shape=[*outer, *cuts, *overlaps], strides=moves)

    is_chosen = in_windows(indices._cast("i32")) == positions._cast("i32").reshape(cuts + [1] * axes)
    total = where(is_chosen, in_windows(gradient), 0).sum(list(range(-axes, 0)))
    whole = total.reshape([*outer, *(count * stride for count, stride in zip(runs, strides, strict=True))])
    return whole[(..., *(slice(pad, pad + length) for pad, length in zip(padding, lengths, strict=True)))]


def _max_pool_backward(axes: int) -> Callable[..., Tensor]:
    def backward(
        gradient: Tensor, x: Tensor, taps: Ints, strides: Ints, padding: Ints, dilations: Ints, _: bool, indices: Tensor
    ) -> Tensor:
        taps, strides, padding, dilations = (
            per_axis(each, axes) for each in (taps, strides or taps, padding, dilations)
        )
        overlaps = [(taps[axis] - 1) * dilations[axis] // strides[axis] + 1 for axis in range(axes)]
        # Volumes would need more axes than a tensor may have.
        if axes > 2 or math.prod(overlaps) > _MOST_WINDOWS or math.prod(x.shape[-axes:]) >= 1 << 30:
            return _scattered(axes, gradient, x, indices)
        return _gathered(gradient, x, indices, strides, padding, overlaps)

    return backward


for _axes in (2, 3):
    lowers(f"max_pool{_axes}d_with_indices")(_max_pool(_axes))
    lowers(f"max_pool{_axes}d_with_indices_backward")(_max_pool_backward(_axes))
    lowers(f"adaptive_max_pool{_axes}d_backward")(functools.partial(_scattered, _axes))
