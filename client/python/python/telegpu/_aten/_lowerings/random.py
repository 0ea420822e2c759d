"""Random numbers. They follow the same distributions as PyTorch's, and are other numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ... import _ops
from ..._ops import op
from ..._tensor import Tensor
from .._device import device
from .reductions import searchsorted, sort
from .table import full, is_float, lowers, requiring, widened


def next_key() -> Tensor:
    """Gives the key for one draw, and advances the device's state."""
    on = device()
    state = Tensor(on.session, on.random_state)
    key = state.copy()
    state += 1
    return key


def _drawn(name: str, shape: Sequence[int], dtype: Any) -> Tensor:
    return op(name, None, next_key(), shape=tuple(shape), dtype=dtype)


def _uniform(shape: Sequence[int], dtype: Any = "f32") -> Tensor:
    return _drawn("RandomUniform", shape, dtype)


@lowers("uniform_")
def uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: None = None) -> Tensor:
    return low + widened(_uniform(x.shape, x.dtype)) * (high - low)


@lowers("normal_")
def normal(x: Tensor, mean: float = 0, deviation: float = 1, *, generator: None = None) -> Tensor:
    return mean + _drawn("RandomNormal", x.shape, widened(x).dtype) * deviation


@lowers("bernoulli_.float bernoulli_.Tensor")
def bernoulli(x: Tensor, chance: Tensor | float = 0.5, *, generator: None = None) -> Tensor:
    return _uniform(x.shape) < chance


@lowers("native_dropout")
def dropout(x: Tensor, chance: float, trains: bool | None) -> tuple[Tensor, Tensor]:
    if trains is False:
        return x, full((), True, "bool")
    kept = _uniform(x.shape) >= chance
    return widened(x) * kept * (0 if chance == 1 else 1 / (1 - chance)), kept


@lowers("random_.from")
def integers(x: Tensor, low: int, high: int | None = None, *, generator: None = None, like: Any) -> Tensor:
    """Two draws make 64 random bits, of which the remainder is as good as uniform."""
    if high is None:
        digits = round(2 / torch.finfo(like.dtype).eps) if is_float(x) else None
        high = (digits or (1 if like.dtype is torch.bool else torch.iinfo(like.dtype).max)) + 1
    if high <= low:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    upper, lower = ((_uniform(x.shape, "f64") * 2.0**32)._cast("u64") for _ in range(2))
    bits = upper * (1 << 32) + lower
    return (bits if high - low == 1 << 64 else op("Mod", bits, np.uint64(high - low)))._cast("i64") + low


lowers("random_.to")(lambda x, high, *, generator=None, like: integers(x, 0, high, like=like))
lowers("random_")(lambda x, *, generator=None, like: integers(x, 0, like=like))
lowers("randperm randperm.generator")(lambda count, **options: sort(_uniform([count], "f64"))[1])


@lowers("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: None = None) -> Tensor:
    weights = weights._cast("f64")
    is_valid = (weights >= 0) & (weights < math.inf) & (weights.sum(-1, keepdims=True) > 0)
    weights = requiring(is_valid, weights, "weights must be finite, not negative, and not all 0")
    if not replacement:
        # Each category waits for an exponential time, and the first to arrive are the sample.
        return _ops.topk(weights / -_ops.log(_uniform(weights.shape, "f64")), count)[1]
    bounds = weights.cumsum(-1)
    return searchsorted(bounds, _uniform([*weights.shape[:-1], count], "f64") * bounds[..., -1:], right=True)
