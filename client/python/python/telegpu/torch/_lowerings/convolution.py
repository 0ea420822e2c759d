"""Convolution and max pooling, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..._ops import op
from ..._tensor import Tensor
from .indexing import constant_pad, scatter
from .table import full, lowers, per_axis, widened

Ints = Sequence[int]


def _window(axes: int, strides: Ints, padding: Ints, dilations: Ints) -> dict[str, list[int]]:
    return {
        "strides": per_axis(strides, axes),
        "pads": per_axis(padding, axes) * 2,
        "dilations": per_axis(dilations, axes),
    }


@lowers("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    if x.dtype != weight.dtype:
        raise RuntimeError(f"Input type ({x.dtype}) and weight type ({weight.dtype}) should be the same")
    operands = [x, weight] if bias is None else [x, weight, bias]
    window = _window(x.ndim - 2, strides, padding, dilations)
    if not is_transposed:
        return op("Conv", *operands, group=groups, **window)
    return op("ConvTranspose", *operands, group=groups, output_padding=per_axis(output_padding, x.ndim - 2), **window)


@lowers("convolution_backward")
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Ints | None,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """It records all three gradients, and those that nobody wants are never computed."""
    window = _window(x.ndim - 2, strides, padding, dilations)
    of_bias = gradient.sum([0, *range(2, x.ndim)])
    if is_transposed:
        of_input = op("Conv", gradient, weight, group=groups, **window)[(..., *map(slice, x.shape[2:]))]
        return of_input, _of_weight(x, gradient, weight.shape, groups, **window), of_bias
    axes = zip(x.shape[2:], gradient.shape[2:], weight.shape[2:], *window.values(), strict=False)
    unread = [
        extent + 2 * pad - (steps - 1) * stride - (taps - 1) * dilation - 1
        for extent, steps, taps, stride, pad, dilation in axes
    ]
    of_input = op("ConvTranspose", gradient, weight, group=groups, output_padding=unread, **window)
    return of_input, _of_weight(gradient, x, weight.shape, groups, **window), of_bias


def _of_weight(
    gradient: Tensor, x: Tensor, shape: Ints, groups: int, strides: Ints, pads: Ints, dilations: Ints
) -> Tensor:
    """One product for each group, of the gradient with all windows of the input. The channels come last in both."""
    if not gradient.size:
        return full(shape, 0, x.dtype)
    spatial = range(2, x.ndim)
    margins = [pad for axis in reversed(spatial) for pad in [pads[axis - 2]] * 2]
    padded = constant_pad(x.transpose(0, *spatial, 1), [0, 0, *margins]).copy()
    steps = [math.prod(padded.shape[axis:]) for axis in range(1, x.ndim)]
    moves = [step * by for each in (strides, dilations) for step, by in zip(steps[1:], each, strict=True)]
    extents = [x.shape[0], *gradient.shape[2:], *shape[2:], x.shape[1]]
    windows = op("AsStrided", padded, shape=extents, strides=[steps[0], *moves, 1])
    places = gradient.size // gradient.shape[1]
    taps = math.prod(shape[2:])
    columns = windows.reshape(places, taps, groups, shape[1]).transpose(2, 0, 1, 3).reshape(groups, places, -1)
    rows = gradient.transpose(0, *spatial, 1).reshape(places, groups, -1).transpose(1, 2, 0)
    return (rows @ columns).reshape(shape[0], taps, shape[1]).transpose(0, 2, 1)


def _max_pool(axes: int) -> Callable[..., tuple[Tensor, Tensor]]:
    def pool(
        x: Tensor, taps: Ints, strides: Ints = (), padding: Ints = (0,), dilations: Ints = (1,), ceil_mode: bool = False
    ) -> tuple[Tensor, Tensor]:
        x = x if x.ndim == axes + 2 else x[None]
        window: dict[str, Any] = _window(axes, strides or taps, padding, dilations)
        window.update(kernel_shape=per_axis(taps, axes), ceil_mode=ceil_mode)
        # ONNX counts positions in the whole tensor, and PyTorch in each plane.
        plane = full((), math.prod(x.shape[2:]), "i64")
        return op("MaxPool", x, **window), op("Mod", op("MaxPoolIndices", x, **window), plane)

    return pool


def _max_pool_backward(axes: int) -> Callable[..., Tensor]:
    def backward(gradient: Tensor, x: Tensor, *others: Any) -> Tensor:
        planes = math.prod(x.shape[:-axes])
        rows = planes, math.prod(gradient.shape[-axes:])
        updates = widened(gradient).reshape(rows)
        zeros = full([planes, math.prod(x.shape[-axes:])], 0, updates.dtype)
        return scatter(zeros, 1, others[-1].reshape(rows), updates, reduce="add")

    return backward


for _axes in (2, 3):
    lowers(f"max_pool{_axes}d_with_indices")(_max_pool(_axes))
    lowers(f"max_pool{_axes}d_with_indices_backward adaptive_max_pool{_axes}d_backward")(_max_pool_backward(_axes))
