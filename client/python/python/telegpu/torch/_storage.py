"""PyTorch's tensors on the device. Each is a plain tensor, whose storage has no data and carries a handle instead."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _dtypes
from .._arrays import Array, as_array, snapshot, to_torch
from .._native import Handle
from .._session import current
from .._tensor import Tensor
from ._device import NAME, device, download, raising_failures

# Up to this size, copying a batch takes less time than the round trip that would show it to have been sent.
_LARGEST_COPIED_BYTES = 16 << 20

DEVICE = torch.device(NAME, 0)
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_create_tensor = torch._C._acc.create_empty_tensor
_create_storage = torch._C._construct_storage_from_data_pointer
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
# Libraries tell storages apart by their addresses. These never repeat, and lie above all real ones.
_addresses = itertools.count(1 << 56, 1 << 12)


class Watch(NamedTuple):
    """What a block has read or written: the storages, and by their ids the tensors that collect gradients."""

    storages: set[Handle]
    leaves: dict[int, torch.Tensor]


_watch: Watch | None = None


class Geometry(NamedTuple):
    """A tensor without its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Geometry:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost. One of a single element keeps its place."""
        long = [axis for axis, extent in enumerate(self.shape) if extent > 1]
        ordered = iter(sorted(long, key=lambda axis: -self.strides[axis]))
        return [next(ordered) if extent > 1 else axis for axis, extent in enumerate(self.shape)]

    def packed(self) -> Geometry:
        """Keeps the order of the axes, and leaves out the offset, gaps and repeats."""
        strides = list(self.strides)
        inner = 1
        for axis in reversed(self.order):
            strides[axis] = inner if self.shape[axis] > 1 else strides[axis]
            inner *= max(self.shape[axis], 1)
        return Geometry(self.dtype, self.shape, tuple(strides))

    def over(self, storage: Any) -> torch.Tensor:
        tensor = _create_tensor((), self.dtype)
        return _set_storage(CPU_KEYS, tensor, storage, self.offset, self.shape, self.strides)

    def holding(self, held: Handle) -> torch.Tensor:
        """Makes a packed tensor, of whose elements `held` has all in their order in memory."""
        return self.over(new_storage(held, self.dtype, math.prod(self.shape) * self.dtype.itemsize))


def name_of(dtype: torch.dtype) -> str:
    return _dtypes.name_of(dtype)


def new_storage(held: Handle | None, dtype: torch.dtype | None, size: int) -> Any:
    storage = _create_storage(next(_addresses), DEVICE, size)
    storage.held = held
    storage.kind = dtype
    return storage


def loaded_storage(on_host: Any) -> Any:
    """PyTorch loads bytes before it says their type, so they are uploaded only when a tensor is set to them."""
    storage = new_storage(None, None, on_host.nbytes())
    storage.on_host = on_host
    return storage


def whole_of(storage: Any, dtype: torch.dtype) -> Handle:
    try:
        kind = storage.kind
    except AttributeError:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {DEVICE} and {storage.device}; "
            "a tensor can move between those only through the CPU"
        ) from None
    if kind is None:
        storage.held = upload(as_array(torch.empty(0, dtype=dtype, device="cpu").set_(storage.on_host)))
        storage.kind = dtype
        del storage.on_host
    if storage.kind is not dtype:
        raise NotImplementedError(
            f"the device cannot view {storage.kind} as {dtype}; convert it with to(), or view a copy on the CPU"
        )
    if _watch is not None:
        _watch.storages.add(storage.held)
    held: Handle = storage.held
    return held


def held_of(tensor: torch.Tensor) -> Handle:
    whole = whole_of(tensor.untyped_storage(), tensor.dtype)
    if _watch is not None:
        leaves = [each for each in (tensor, tensor._base) if each is not None and each.is_leaf and each.requires_grad]
        _watch.leaves.update({id(each): each for each in leaves})
    return whole.strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def value_of(tensor: torch.Tensor) -> Tensor:
    return Tensor(device().session, held_of(tensor))


def zeros(dtype: torch.dtype, shape: Sequence[int]) -> Handle:
    """They cost nothing if they are overwritten before they are sent."""
    return device().session.apply("Expand", [np.zeros((), _dtypes.NUMPY[name_of(dtype)])], shape=tuple(shape))


def upload(array: Array) -> Handle:
    session = device().session
    if current.trace is not None:
        return session.copy(array)
    if array.nbytes <= _LARGEST_COPIED_BYTES:
        return session.lease.upload(snapshot(array), False)
    with raising_failures():
        return session.upload(array)


def to_host(held: Handle) -> torch.Tensor:
    """Gives a tensor that owns its memory, since one that borrows NumPy's cannot be resized."""
    return to_torch(download(held)).clone()


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    global _watch
    try:
        _watch = Watch(set(), {})
        yield _watch
    finally:
        _watch = None
