"""NumPy arrays and PyTorch tensors, to and from the bytes that travel."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

from . import _autograd, _dtypes, _native
from ._errors import DTypeError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Operand: TypeAlias = _native.Handle | Array

_BYTE = np.dtype(np.uint8)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_of(operand: Operand) -> str:
    return _dtypes.NAMES[operand.dtype] if isinstance(operand, np.ndarray) else operand.dtype


def as_array(value: Any, dtype: str | None = None) -> Array:
    """Gives an array of a type that the device has. It shares the value's memory if it can, whatever the layout."""
    array = value if type(value) is np.ndarray else _unwrap(value)
    name = _dtypes.NAMES.get(array.dtype)
    if name is not None and dtype in (None, name):
        return array
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    name = dtype or _dtypes.NAMES.get(native)
    if name is None or not np.can_cast(native, np.longdouble, "same_kind") and native not in _dtypes.NAMES:
        raise _no_such_type(value, array)
    return _convert(array, name)


def _unwrap(value: Any) -> Array:
    if is_torch(value):
        return _from_torch(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DTypeError("the array has masked values, and the device knows no masks; pass its filled()")
    return np.asarray(value)


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        bits: Array = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy()
        return bits.view(_dtypes.NUMPY[_dtypes.name_of(tensor.dtype)])
    try:
        array: Array = tensor.numpy()
    except TypeError:
        raise DTypeError(f"the device has no type {tensor.dtype}; convert the tensor with float()") from None
    return array


def _no_such_type(value: object, array: Array) -> DTypeError:
    if hasattr(value, "toarray"):
        return DTypeError("the device has no sparse matrices; pass its toarray()")
    remedies = {
        "c": "pass the real and the imaginary parts apart",
        "V": "if these are bf16 bits, view() them as ml_dtypes.bfloat16",
    }
    remedy = remedies.get(array.dtype.kind, f"convert it to one of {_dtypes.CHOICES}")
    return DTypeError(f"the {type(value).__name__} holds {array.dtype}, which the device has no type for; {remedy}")


def _convert(array: Array, name: str) -> Array:
    """The conversion may round a float, and lose nothing else."""
    with np.errstate(all="ignore"):
        converted = array.astype(_dtypes.NUMPY[name], order="C")
        if name not in _dtypes.FP8 and np.can_cast(array.dtype, converted.dtype):
            return converted
        lost = converted != array if name in _dtypes.INTEGERS else np.isfinite(array) & ~np.isfinite(converted)
    if lost.any():
        raise DTypeError(f"{name} cannot hold {array[lost][0]}; scale or round the values, or use a wider type")
    return converted


def lend(array: Array) -> _native.Host:
    """A contiguous array is not copied, so it must stay as it is until it has been sent."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return _native.Host(_dtypes.NAMES[array.dtype], array.shape, flat.view(_BYTE))


def snapshot(array: Array) -> _native.Host:
    return _native.Host(_dtypes.NAMES[array.dtype], array.shape, array.tobytes())


def receive(received: tuple[str, list[int], Any]) -> Array:
    name, shape, data = received
    return np.ndarray(shape, _dtypes.NUMPY[name], data if type(data) is bytearray else np.asarray(data))


def to_torch(array: Array) -> Any:
    import torch

    if _dtypes.NAMES[array.dtype] in ("bf16", *_dtypes.FP8):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def in_kind(array: Array, sources: Collection[Any]) -> Any:
    """Gives a PyTorch tensor if one is among the values that the array was computed from, and on its device."""
    model = next(filter(is_torch, sources), None)
    return array if model is None else _autograd.guard(to_torch(array).to(model.device), sources)
