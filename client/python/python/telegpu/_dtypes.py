"""Element types: the server's names for them, and NumPy's rules for mixing them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from ._errors import DTypeError

NUMPY: dict[str, np.dtype[Any]] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "u8": np.dtype(np.uint8),
    "u16": np.dtype(np.uint16),
    "u32": np.dtype(np.uint32),
    "u64": np.dtype(np.uint64),
    "bool": np.dtype(np.bool_),
}
NAMES = {dtype: name for name, dtype in NUMPY.items()}
UNSIGNED = ("u8", "u16", "u32", "u64")
INTEGERS = ("bool", "i8", "i16", "i32", "i64", *UNSIGNED)
FP8 = ("f8e4m3", "f8e5m2")
_AMBIGUOUS = {"i8": "int", "u8": "uint"}
# The names that a caller may write.
CHOICES = ", ".join(NUMPY[name].name if name in _AMBIGUOUS else name for name in NUMPY)


def refuse_ambiguous(dtype: Any) -> None:
    """To NumPy, "f16" and "i8" count bytes. Its "f16" is a type that the device lacks, but its "i8" is in common use."""
    if isinstance(dtype, str) and (kind := _AMBIGUOUS.get(dtype)):
        raise DTypeError(
            f'"{dtype}" means 64 bits to NumPy, and 8 bits in the rest of telegpu; write "{kind}8" or "{kind}64"'
        )


def name_of(dtype: Any) -> str:
    """Takes the server's names, such as ``"f32"``, and NumPy's and PyTorch's types."""
    refuse_ambiguous(dtype)
    if isinstance(dtype, str) and dtype in NUMPY:
        return dtype
    try:
        is_torch = type(dtype).__module__ == "torch"
        return NAMES[np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype).newbyteorder("=")]
    except (TypeError, ValueError, KeyError):
        raise DTypeError(f"the device has no type {dtype!r}; use one of {CHOICES}") from None


def given_name(value: Any) -> str:
    """NumPy's name for the type of an array or a PyTorch tensor."""
    dtype = getattr(value, "dtype", None)
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


@functools.cache
def promote(left: str, right: str) -> str:
    """Promotes as NumPy does. Where it has no rule, as for bf16 with f16, both become f32 first."""
    if left == right:
        return left
    if left in FP8 or right in FP8:
        raise DTypeError(f"{left} and {right} have no common type; convert one with astype()")
    if "bf16" in (left, right) and {left, right} & {"bool", "i8", "u8"}:
        return "bf16"
    return NAMES[np.promote_types(*(NUMPY["f32" if name == "bf16" else name] for name in (left, right)))]


def common(names: Iterable[str], numbers: Iterable[object] = ()) -> str:
    """Python's own numbers take the others' type, if it is of their kind."""
    name = "bool"
    for other in names:
        name = other if name in ("bool", other) else promote(name, other)
    for number in numbers:
        if isinstance(number, float) and name in INTEGERS:
            name = "f64"
        elif name == "bool" and not isinstance(number, bool):
            name = "i64"
    return name


def floating(name: str) -> str:
    """The type in which NumPy computes a function such as ``exp`` of this type."""
    return promote(name, "f16") if name in INTEGERS else name


def holds(name: str, other: str) -> bool:
    """Whether a type takes every value of another, apart from the rounding and the range of floats."""
    return name not in INTEGERS or (other in INTEGERS and np.can_cast(NUMPY[other], NUMPY[name]))
