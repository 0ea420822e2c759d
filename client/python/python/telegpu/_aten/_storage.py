"""PyTorch's tensors on the device. Each is a plain tensor, whose storage has no data and stands for a handle."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from .. import _dtypes, _native
from .._arrays import Array, as_array, lend, snapshot, to_torch
from .._native import Handle
from .._session import current
from .._tensor import Tensor
from ._device import DEVICE, device, download, raising_failures

# Up to this size, a batch is copied, and travels while its step is recorded. A larger one would double too much memory.
_LARGEST_COPIED_BYTES = 128 << 20
# From this size on, PyTorch's copy is the quicker, since it takes several threads.
_SMALLEST_SHARED_COPY_BYTES = 4 << 20

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_create_tensor = torch._C._acc.create_empty_tensor
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed


class Watch(NamedTuple):
    """What a block has read or written: the storages, and by their ids the tensors that collect gradients."""

    storages: weakref.WeakSet[Handle]
    leaves: dict[int, torch.Tensor]

    def note(self, values: Any) -> None:
        for tensor in filter(is_on_device, tree_leaves(values)):
            self.storages.add(contents_of(tensor.untyped_storage()))
            owners = [each for each in (tensor, tensor._base) if each is not None]
            self.leaves.update({id(each): each for each in owners if each.is_leaf and each.requires_grad})


watches: list[Watch] = []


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
        tensor: torch.Tensor = _native.hold(held, held.dtype, self.shape, self.strides)
        return tensor


def name_of(dtype: torch.dtype) -> str:
    return _dtypes.name_of(dtype)


def type_of(held: Handle) -> torch.dtype:
    return getattr(torch, _dtypes.NUMPY[held.dtype].name)


def is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def new_storage(held: Handle) -> Any:
    return _native.hold(held, held.dtype, [math.prod(held.shape)], [1]).untyped_storage()


def loaded_storage(on_host: Any) -> Any:
    """PyTorch loads bytes before it says their type, so they are uploaded only when a tensor is set to them."""
    return _native.hold(on_host, "u8", [on_host.nbytes()], [1]).untyped_storage()


def contents_of(storage: Any) -> Any:
    """Gives the handle of all its elements, or else the storage on the CPU that it was loaded into."""
    return _native.contents_at(storage.data_ptr())


def fill_storage(storage: Any, on_host: Any, dtype: torch.dtype | None) -> None:
    """Without a type, the bytes stay on the CPU."""
    if dtype is not None:
        on_host = upload(as_array(torch.empty(0, dtype=dtype, device="cpu").set_(on_host)))
    _native.replace_contents(storage.data_ptr(), on_host)


def held_of(tensor: torch.Tensor) -> Handle:
    for watch in watches:
        watch.note(tensor)
    return _native.view_of(tensor)


def value_of(tensor: torch.Tensor) -> Tensor:
    return Tensor(device().session, held_of(tensor))


def upload(array: Array) -> Handle:
    session = device().session
    if current.trace is not None:
        return session.copy(array)
    if array.nbytes < _SMALLEST_SHARED_COPY_BYTES:
        return session.lease.upload(snapshot(array), False)
    if array.nbytes <= _LARGEST_COPIED_BYTES:
        # NumPy asks for huge pages, which are far quicker to touch for the first time.
        copy = np.empty(array.shape, array.dtype)
        bits = f"i{array.itemsize}"
        torch.from_numpy(copy.view(bits)).copy_(torch.from_numpy(array.view(bits)))
        return session.lease.upload(lend(copy), False)
    with raising_failures():
        return session.upload(array)


def to_host(held: Handle) -> torch.Tensor:
    """Gives a tensor that owns its memory, since one that borrows NumPy's cannot be resized."""
    return to_torch(download(held)).clone()


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    try:
        watches.append(Watch(weakref.WeakSet(), {}))
        yield watches[-1]
    finally:
        watches.pop()
