"""Convolution, with its gradients."""

from __future__ import annotations

from collections.abc import Sequence

from ..._ops import op
from ..._tensor import Tensor
from .indexing import constant_pad
from .table import checked, lowers, per_axis

Ints = Sequence[int]


def window_of(axes: int, strides: Ints, padding: Ints, dilations: Ints) -> dict[str, list[int]]:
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
    window = window_of(x.ndim - 2, strides, padding, dilations)
    if not is_transposed:
        return checked(op("Conv", *operands, group=groups, **window))
    extras = per_axis(output_padding, x.ndim - 2)
    return checked(op("ConvTranspose", *operands, group=groups, output_padding=extras, **window))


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
    window = window_of(x.ndim - 2, strides, padding, dilations)
    of_bias = gradient.sum([0, *range(2, x.ndim)])
    of_weight = {**window, "group": groups, "kernel_shape": weight.shape[2:]}
    if is_transposed:
        # With an output padding of a whole stride or more, the result has steps that no input stands for.
        whole = op("Conv", gradient, weight, group=groups, **window)
        extras = [pad for axis in reversed(range(2, x.ndim)) for pad in (0, whole.shape[axis] - x.shape[axis])]
        of_input = whole[(..., *map(slice, x.shape[2:]))]
        return of_input, op("ConvWeightGradient", gradient, constant_pad(x, extras), **of_weight), of_bias
    axes = zip(x.shape[2:], gradient.shape[2:], weight.shape[2:], *window.values(), strict=False)
    unread = [
        extent + 2 * pad - (steps - 1) * stride - (taps - 1) * dilation - 1
        for extent, steps, taps, stride, pad, dilation in axes
    ]
    of_input = op("ConvTranspose", gradient, weight, group=groups, output_padding=unread, **window)
    return of_input, op("ConvWeightGradient", x, gradient, **of_weight), of_bias
