"""Operators that work on each element by itself."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ... import _ops
from ..._ops import op, where
from ..._tensor import Tensor
from .table import F, full, is_bool, is_float, lowers, requiring, widened


def elementwise(names: str, widens: bool = True, compares: bool = False) -> Callable[[F], F]:
    """The function gets all tensors and numbers in the type of the result, or in their common one if it `compares`.

    Unless it `widens`, 16-bit tensors stay as they are, which lets the planner move the work into a product.
    """

    def register(function: F) -> F:
        def lowering(*args: Any, like: Any, given: Any, **kwargs: Any) -> Any:
            dtype = torch.result_type(*given[:2]) if compares else like.dtype
            has_numbers = any(isinstance(each, Tensor) and not each.shape for each in [*args, *kwargs.values()])
            # A number is rounded to the tensor's type for a comparison, and is used in f32 for arithmetic.
            if (widens or has_numbers) and not compares and dtype in (torch.float16, torch.bfloat16):
                dtype = torch.float32

            def convert(value: Any) -> Any:
                return value._cast(dtype) if isinstance(value, Tensor) else value

            return function(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})

        lowers(names, takes_numbers=True)(lowering)
        return function

    return register


def _plain(name: str) -> Callable[..., Tensor]:
    return lambda *operands: op(name, *operands)


for _name in [
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "Cos",
    "Cosh",
    "Sin",
    "Sinh",
    "Tan",
    "Tanh",
    "Exp",
    "Expm1",
    "Log",
    "Log1p",
    "Sqrt",
    "Erf",
    "Sigmoid",
]:
    elementwise(_name.lower(), widens=False)(_plain(_name))
for _name in ["Reciprocal", "Neg", "Relu"]:
    elementwise(_name.lower(), widens=False)(_plain(_name))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    elementwise(f"{_name}.Tensor {_name}.Scalar", compares=True)(getattr(operator, _name))

elementwise("abs", widens=False)(abs)
elementwise("mul.Tensor mul.Scalar", widens=False)(operator.mul)
elementwise("maximum", widens=False)(_ops.maximum)
elementwise("minimum", widens=False)(_ops.minimum)
elementwise("bitwise_not")(operator.invert)
elementwise("bitwise_and.Tensor bitwise_and.Scalar")(operator.and_)
elementwise("bitwise_or.Tensor bitwise_or.Scalar")(operator.or_)
elementwise("bitwise_xor.Tensor bitwise_xor.Scalar")(lambda a, b: a != b if is_bool(a) else op("BitwiseXor", a, b))
elementwise("floor")(_ops.floor)
elementwise("ceil")(_ops.ceil)
elementwise("round")(lambda x: op("Round", x) if is_float(x) else x)
elementwise("round.decimals")(lambda x, decimals: op("Round", x * 10.0**decimals) / 10.0**decimals)
elementwise("rsqrt")(lambda x: 1 / _ops.sqrt(x))
elementwise("log2")(lambda x: _ops.log(x) / math.log(2))
elementwise("log10")(lambda x: _ops.log(x) / math.log(10))
elementwise("exp2")(lambda x: 2.0**x)
elementwise("gelu", widens=False)(_ops.gelu)
elementwise("silu")(lambda x: x * _ops.sigmoid(x))
elementwise("fmod.Tensor fmod.Scalar")(lambda a, b: op("Mod", a, b, fmod=True))
elementwise("fmax")(lambda a, b: where((a > b) | (b != b), a, b))  # noqa: PLR0124
elementwise("fmin")(lambda a, b: where((a < b) | (b != b), a, b))  # noqa: PLR0124
elementwise("addcmul")(lambda x, a, b, value=None: x + (a if value is None else value * a) * b)
elementwise("addcdiv")(lambda x, a, b, value=None: x + (a if value is None else value * a) / b)
elementwise("pow.Tensor_Tensor pow.Scalar")(_plain("Pow"))
lowers("fill.Scalar fill.Tensor fill_.Scalar fill_.Tensor", takes_numbers=True)(lambda x, value: value)
lowers("zero_")(lambda x: full((), 0, x.dtype))
lowers("clone _to_copy")(lambda x, **options: x)
lowers("logical_not")(lambda x: ~x._cast("bool"))
lowers("logical_and")(lambda a, b: a._cast("bool") & b._cast("bool"))
lowers("logical_or")(lambda a, b: a._cast("bool") | b._cast("bool"))
lowers("logical_xor")(lambda a, b: a._cast("bool") != b._cast("bool"))


@lowers("isnan")
def is_nan(x: Tensor) -> Tensor:
    return x != x  # noqa: PLR0124


lowers("angle")(lambda x: where(x < 0, math.pi, where(is_nan(x), math.nan, 0.0)))


@elementwise("add.Tensor add.Scalar", widens=False)
def add(a: Tensor, b: Tensor, alpha: Tensor | None = None) -> Tensor:
    return a + (b if alpha is None else alpha * b)


@elementwise("sub.Tensor sub.Scalar", widens=False)
def sub(a: Tensor, b: Tensor, alpha: Tensor | None = None) -> Tensor:
    return a - (b if alpha is None else alpha * b)


@elementwise("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", widens=False)
def div(a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(widened(a), widened(b))
    quotient = op("Div", a, b)
    return quotient if rounding_mode is None else trunc(quotient)


@elementwise("floor_divide floor_divide.Scalar")
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """It divides what the remainder leaves, since a rounded quotient may lie on the wrong side of a whole number."""
    rest = op("Mod", a, b, fmod=True)
    quotient = op("Div", a - rest, b) - ((rest != 0) & ((rest < 0) != (b < 0))).astype(a.dtype)
    return where(b == 0, a / b, op("Round", quotient)) if is_float(a) else quotient


@elementwise("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = op("Mod", a, b, fmod=True)
    return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@elementwise("trunc")
def trunc(x: Tensor) -> Tensor:
    return where(x < 0, _ops.ceil(x), _ops.floor(x))


@elementwise("sign sgn")
def sign(x: Tensor) -> Tensor:
    return x if is_bool(x) else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@lowers("signbit")
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


elementwise("copysign.Tensor copysign.Scalar")(lambda x, sign: where(signbit(sign), -abs(x), abs(x)))


@elementwise("atan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    slope = where(abs(y) == abs(x), (y != 0).astype(y.dtype), abs(y / x))
    angle = where(signbit(x), math.pi - op("Atan", slope), op("Atan", slope))
    return where(signbit(y), -angle, angle)


@elementwise("hypot")
def hypot(a: Tensor, b: Tensor) -> Tensor:
    """It scales by the longer side, whose square may overflow."""
    longer = _ops.maximum(abs(a), abs(b))
    ratio = where(longer == 0, 0, _ops.minimum(abs(a), abs(b)) / longer)
    return where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, longer * _ops.sqrt(1 + ratio * ratio))


@elementwise("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar")
def shift_left(x: Tensor, count: Tensor) -> Tensor:
    return where((count < 0) | (count >= 8 * x.dtype.itemsize), 0, x * op("Pow", full((), 2, x.dtype), count))


@elementwise("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar")
def shift_right(x: Tensor, count: Tensor) -> Tensor:
    shifted = floor_divide(x, op("Pow", full((), 2, x.dtype), count))
    bits = int(np.iinfo(x.dtype).max).bit_length()
    return where((count < 0) | (count >= bits), 0 - (x < 0).astype(x.dtype), shifted)


@lowers("pow.Tensor_Scalar")
def power(x: Tensor, exponent: float, like: Any) -> Tensor:
    x = widened(x._cast(like.dtype))
    return 1 / x**-exponent if exponent in (-0.5, -1, -2) else x if exponent == 1 else x**exponent


@lowers("clamp clamp.Tensor clamp_min clamp_min.Tensor", takes_numbers=True)
def clamp(x: Tensor, least: Tensor | None = None, most: Tensor | None = None, *, like: Any) -> Tensor:
    """A bound may lie outside the range of a narrow integer type."""
    dtype = like.dtype if like.is_floating_point() else torch.int64
    x = x._cast(dtype)
    x = x if least is None else _ops.maximum(x, least._cast(dtype))
    return x if most is None else _ops.minimum(x, most._cast(dtype))


lowers("clamp_max clamp_max.Tensor", takes_numbers=True)(lambda x, most, like: clamp(x, None, most, like=like))


@elementwise("lerp.Scalar lerp.Tensor")
def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """It goes from the nearer end, so that both ends are exact."""
    span = end - start
    return where(abs(weight) < 0.5, start + weight * span, end - span * (1 - weight))


@lowers("where.self", takes_numbers=True)
def choose(condition: Tensor, chosen: Tensor, otherwise: Tensor, like: Any) -> Tensor:
    return where(condition, chosen._cast(like.dtype), otherwise._cast(like.dtype))


@lowers("masked_fill.Scalar masked_fill.Tensor", takes_numbers=True)
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return where(mask, value._cast(x.dtype), x)


@lowers("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient reads the second result."""
    small = _ops.exp(-abs(widened(x)))
    return _ops.minimum(widened(x), 0) - op("Log1p", small), small


@lowers("binary_cross_entropy")
def binary_cross_entropy(chance: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1) -> Tensor:
    """PyTorch's own decomposition would wait for the device to check the range."""
    is_valid = (_ops.minimum(chance, target) >= 0) & (_ops.maximum(chance, target) <= 1)
    chance = requiring(is_valid, widened(chance), "all inputs and targets must lie between 0 and 1")
    losses = (target - 1) * _ops.maximum(op("Log1p", -chance), -100) - target * _ops.maximum(_ops.log(chance), -100)
    losses = losses if weight is None else losses * weight
    return (losses, losses.mean(), losses.sum())[reduction]


@lowers("threshold_backward")
def threshold_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return where(x <= threshold, 0, gradient)
