"""The operators that make tensors, change their layout, and copy them between this machine and the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arrays import as_array
from .._errors import ShapeError
from ._decompositions import COMPOSITES, into
from ._device import NAME, device
from ._lowerings.table import operators
from ._storage import CPU_KEYS, Geometry, held_of, name_of, new_storage, to_host, upload, whole_of, zeros

aten = torch.ops.aten

# The CPU's kernels for these touch no data.
for _op in operators("view as_strided _reshape_alias unfold is_set_to set_.source_Tensor"):
    COMPOSITES[_op] = functools.partial(_op._handle.redispatch_boxed, CPU_KEYS)


def _check_options(device: torch.device | None = None, layout: torch.layout | None = None, **others: Any) -> None:
    if device is not None and device.type == NAME and device.index:
        raise RuntimeError(f"there is no device {device}; pick the server's card with telegpu.connect(device=...)")
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"the device telegpu has no tensors of the layout {layout}; use dense ones")


@into(COMPOSITES, "empty.memory_format")
def empty(shape: Sequence[int], *, dtype: Any = None, memory_format: Any = None, **options: Any) -> Tensor:
    _check_options(**options)
    result = Geometry.of(torch.empty(shape, dtype=dtype, memory_format=memory_format, device="meta"))
    return result.holding(zeros(result.dtype, [result.shape[axis] for axis in result.order]))


@into(COMPOSITES, "empty_strided")
def empty_strided(shape: Sequence[int], strides: Sequence[int], *, dtype: Any = None, **options: Any) -> Tensor:
    _check_options(**options)
    model = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    result = Geometry.of(model)
    if result == result.packed():
        return result.holding(zeros(result.dtype, [result.shape[axis] for axis in result.order]))
    size = model.untyped_storage().nbytes()
    return result.over(new_storage(zeros(model.dtype, [size // model.itemsize]), model.dtype, size))


into(COMPOSITES, "_efficientzerotensor")(torch.zeros)


@into(COMPOSITES, "set_.source_Storage_storage_offset")
def set_storage(x: Tensor, storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
    if storage.device.type == NAME and storage.kind is None:
        whole_of(storage, x.dtype)
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, x, storage, offset, shape, strides)


into(COMPOSITES, "set_.source_Storage")(lambda x, storage: set_storage(x, storage, 0, [storage.nbytes() // x.itemsize]))
into(COMPOSITES, "set_")(lambda x: x.set_(x.new_empty(0)))


@into(COMPOSITES, "resize_")
def resize(x: Tensor, shape: Sequence[int], *, memory_format: Any = None) -> Tensor:
    """A tensor that outgrows its storage gets a new one, which its views do not follow."""
    if x.shape == tuple(shape) and memory_format is None:
        return x
    strides = torch.empty(shape, memory_format=memory_format, device="meta").stride()
    storage = x.untyped_storage()
    count = storage.nbytes() // x.itemsize
    needed = x.storage_offset() + math.prod(shape)
    if needed > count:
        grown = x.new_empty(needed)
        grown[:count] = x.as_strided([count], [1], 0)
        storage = grown.untyped_storage()
    return set_storage(x, storage, x.storage_offset(), shape, strides)


@into(COMPOSITES, "copy_")
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if target.device.type != NAME:
        return target.copy_(_negated_if(source.is_neg(), to_host(held_of(source))))
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    session = device().session
    held = upload(as_array(source)) if source.is_cpu else held_of(source)
    if target.is_neg() != (source.is_neg() and not source.is_cpu):
        held = session.apply("Neg", [held])
    try:
        session.write(held_of(target), session.cast(held, name_of(target.dtype)))
    except ShapeError as error:
        raise RuntimeError(str(error)) from None
    return target


def _negated_if(is_negated: bool, values: Tensor) -> Tensor:
    return -values if is_negated else values


def moving(on_device: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Extends the kernel that converts a tensor on the device to one that also moves it there, or back."""

    def move(x: Tensor, *, non_blocking: bool = False, pin_memory: bool | None = None, **options: Any) -> Tensor:
        _check_options(**options)
        place = options.pop("device", None) or x.device
        if place.type == NAME and x.device.type == NAME:
            return on_device(x, **options)
        if place.type != NAME:
            result = Geometry.of(x).packed()
            values = to_host(held_of(x).permuted(result.order)).as_strided(result.shape, result.strides)
            return aten._to_copy(values, device=place, **options) if options or place.type != "cpu" else values
        if x.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        # It travels in the narrower of the two types.
        dtype = options.pop("dtype", None) or x.dtype
        if dtype.itemsize < x.itemsize or options.get("memory_format") not in (None, torch.preserve_format):
            x = aten._to_copy(x, dtype=dtype, **options)
        result = Geometry.of(x).packed()
        moved = result.holding(upload(as_array(x.permute(result.order))))
        return moved if dtype is x.dtype else on_device(moved, dtype=dtype)

    return move
