"""The operators that make tensors, change their layout, and copy them between this machine and the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import as_array, snapshot
from .._dtypes import NUMPY
from .._errors import ShapeError
from .._native import Handle, Host, Operation
from .._session import operation
from ._decompositions import COMPOSITES, into
from ._device import DEVICE, device
from ._lowerings.table import operators
from ._storage import CPU_KEYS, Geometry, contents_of, fill_storage, held_of, name_of, to_host, upload

aten = torch.ops.aten
_CACHED_SHAPES = 1024

# The CPU's kernels for these touch no data.
for _op in operators("view as_strided _reshape_alias unfold is_set_to set_.source_Tensor"):
    COMPOSITES[_op] = functools.partial(_op._handle.redispatch_boxed, CPU_KEYS)


def _check_options(device: torch.device | None = None, layout: torch.layout | None = None, **others: Any) -> None:
    if device is not None and device.type == DEVICE.type and device.index:
        raise RuntimeError(f"there is no device {device}; pick the server's card with telegpu.connect(device=...)")
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"the device telegpu has no tensors of the layout {layout}; use dense ones")


@into(COMPOSITES, "empty.memory_format")
def empty(shape: Sequence[int], *, dtype: Any = None, memory_format: Any = None, **options: Any) -> Tensor:
    _check_options(**options)
    return _blank(_geometry(tuple(shape), dtype or torch.get_default_dtype(), memory_format))


@functools.lru_cache(maxsize=_CACHED_SHAPES)
def _geometry(shape: tuple[int, ...], dtype: torch.dtype, memory_format: Any) -> Geometry:
    return Geometry.of(torch.empty(shape, dtype=dtype, memory_format=memory_format, device="meta"))


def _blank(packed: Geometry) -> Tensor:
    """Its zeros cost nothing if they are overwritten before they are sent."""
    return packed.holding(device().session.tape.apply(*_zeros(packed))[0])


@functools.lru_cache(maxsize=_CACHED_SHAPES)
def _zeros(packed: Geometry) -> tuple[Operation, list[Host]]:
    shape = tuple(packed.shape[axis] for axis in packed.order)
    return operation("Expand", (True,), {"shape": shape}), [snapshot(np.zeros((), NUMPY[name_of(packed.dtype)]))]


@into(COMPOSITES, "empty_strided")
def empty_strided(shape: Sequence[int], strides: Sequence[int], *, dtype: Any = None, **options: Any) -> Tensor:
    _check_options(**options)
    model = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    result = Geometry.of(model)
    if result == result.packed():
        return _blank(result)
    count = model.untyped_storage().nbytes() // model.itemsize
    return result.over(_blank(Geometry(model.dtype, (count,), (1,))).untyped_storage())


into(COMPOSITES, "_efficientzerotensor")(torch.zeros)


@into(COMPOSITES, "set_.source_Storage_storage_offset")
def set_storage(x: Tensor, storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
    if storage.device.type == DEVICE.type and not isinstance(contents_of(storage), Handle):
        fill_storage(storage, contents_of(storage), x.dtype)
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
    if target.device.type != DEVICE.type:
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


@functools.lru_cache(maxsize=_CACHED_SHAPES)
def _packed(geometry: Geometry) -> tuple[Geometry, list[int]]:
    return geometry.packed(), geometry.order


def _negated_if(is_negated: bool, values: Tensor) -> Tensor:
    return -values if is_negated else values


def moving(on_device: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Extends the kernel that converts a tensor on the device to one that also moves it there, or back."""

    def move(x: Tensor, *, non_blocking: bool = False, pin_memory: bool | None = None, **options: Any) -> Tensor:
        # Autocast converts so many tensors that the usual case is worth taking first.
        place = options.pop("device", None) or x.device
        if place == DEVICE == x.device and options.get("layout") in (None, torch.strided):
            return on_device(x, **options)
        _check_options(place, **options)
        if place.type == DEVICE.type and x.device.type == DEVICE.type:
            return on_device(x, **options)
        if place.type != DEVICE.type:
            result = Geometry.of(x).packed()
            values = to_host(held_of(x).permuted(result.order)).as_strided(result.shape, result.strides)
            return aten._to_copy(values, device=place, **options) if options or place.type != "cpu" else values
        if x.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        # It travels in the narrower of the two types.
        dtype = options.pop("dtype", None) or x.dtype
        if dtype.itemsize < x.itemsize or options.get("memory_format") not in (None, torch.preserve_format):
            x = aten._to_copy(x, dtype=dtype, **options)
        result, order = _packed(Geometry.of(x))
        moved = result.holding(upload(as_array(x if x.is_contiguous() else x.permute(order))))
        return moved if dtype is x.dtype else on_device(moved, dtype=dtype)

    return move
