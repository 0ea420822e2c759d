"""The table of lowerings, and what all of them use.

A lowering takes its operator's arguments, with a `Tensor` for each tensor. It may also ask for `like`, which is the
result on PyTorch's meta device, and for `given`, the arguments as they came. Its results are converted to the types
and shapes of `like`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ... import _dtypes
from ..._lines import callers_line
from ..._ops import broadcast_to, op
from ..._tensor import Tensor
from .._device import RULE, device
from .._storage import Geometry

F = TypeVar("F", bound=Callable[..., Any])


class Lowering(NamedTuple):
    function: Callable[..., Any]
    takes_numbers: bool
    """Whether it gets Python's numbers as tensors too, so that their values may change."""


LOWERINGS: dict[Any, Lowering] = {}


def operators(names: str) -> list[Any]:
    """Finds overloads such as ``add.Tensor``. One that this release of PyTorch lacks is left out."""
    found = []
    for name in names.split():
        packet, _, overload = name.partition(".")
        found.append(getattr(getattr(torch.ops.aten, packet, None), overload or "default", None))
    return [each for each in found if each is not None]


def lowers(names: str, takes_numbers: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(operators(names), Lowering(function, takes_numbers)))
        return function

    return register


def on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def conformed(value: Tensor, result: Geometry) -> Tensor:
    if 0 in result.shape:
        return full(result.shape, 0, result.dtype)
    value = value._cast(result.dtype)
    if value.size == math.prod(result.shape):
        return value.reshape(result.shape)
    return broadcast_to(value, result.shape)


def is_float(x: Tensor) -> bool:
    return x._held.dtype not in _dtypes.INTEGERS


def is_bool(x: Tensor) -> bool:
    return x._held.dtype == "bool"


def widened(x: Tensor) -> Tensor:
    """PyTorch computes with 16-bit floats in f32."""
    return x._cast("f32") if is_float(x) and x._held.dtype != "f64" else x


def full(shape: Sequence[int], value: float, dtype: Any) -> Tensor:
    return op("Expand", np.array(value, _dtypes.NUMPY[_dtypes.name_of(dtype)]), shape=tuple(shape))


def requiring(is_valid: Tensor, x: Tensor, rule: str) -> Tensor:
    """Gives `x`, and fails the launch with the rule unless all is valid, by picking with an index out of range."""
    session = x._session
    index = (~is_valid)._cast("i32")._reduce("ReduceMax", None, False) > 0
    zero = session.apply("Gather", [np.zeros(1, x.dtype), index._cast("i32")._held], callers_line() + RULE + rule)
    return x + Tensor(session, zero)


def checked(product: Tensor) -> Tensor:
    return op("CheckOverflow", product) if device().checks_overflow and product._held.dtype == "f16" else product


def counting(count: int) -> Tensor:
    return op("Range", np.int64(0), np.int64(count), np.int64(1))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shapes a vector so that it broadcasts along one axis of so many."""
    return vector.reshape([vector.size] + [1] * (rank - 1 - axis))


def with_axis(x: Tensor) -> Tensor:
    """PyTorch lets a tensor of no dimensions have an axis 0."""
    return x if x.shape else x.reshape(1)


def per_axis(given: Sequence[int], count: int) -> list[int]:
    return list(given) * count if len(given) == 1 else list(given)
