"""Mends the parts of PyTorch that go around the dispatcher, and would touch a storage's data or ask for a stream."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from .._aten._device import device, synchronize
from .._aten._storage import contents_of, fill_storage, loaded_storage, new_storage, to_host, type_of
from .._native import Handle
from ._name import NAME


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch._C.Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """For this device it gives a generator of the CPU, which the device's operators take too."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if torch.device(device).type == NAME else device)


def apply() -> None:
    torch.serialization.register_package(0, _tag, _restore)
    _on_own_storages("cpu", _to_host)
    _on_own_storages("clone", _clone)
    _on_own_storages("new", lambda storage: loaded_storage(torch.UntypedStorage(0)))
    torch.UntypedStorage.to = _moving(torch.UntypedStorage.to)
    _on_own_storages("_write_file", lambda storage, *args: _to_host(storage)._write_file(*args))
    _on_own_storages("_set_from_file", _set_from_file)
    # The quick way of PyTorch's transformer layers needs nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)
    torch.accelerator.synchronize = synchronize
    torch.accelerator.empty_cache = torch.accelerator.memory.empty_cache = lambda: None
    torch.Generator = _Generator
    # Recording is quick, so a thread of its own for the backward pass would only add a hand-over.
    torch.autograd.set_multithreading_enabled(False)
    # Without this, Transformers' Trainer would put a model on the CPU, and its batches on the device.
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", NAME)
    # The hub has no kernels for this device, and Transformers raises an error if it is to look for some.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # Pinned memory is of no use for a card that is somewhere else.
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor


def _on_own_storages(name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(torch.UntypedStorage, name)

    @functools.wraps(original)
    def method(storage: Any, *args: Any) -> Any:
        return (replacement if storage.device.type == NAME else original)(storage, *args)

    setattr(torch.UntypedStorage, name, method)


def _moving(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def to(storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
        if torch.device(device).type != NAME:
            return original(
                storage.cpu() if storage.device.type == NAME else storage, device=device, non_blocking=non_blocking
            )
        return storage if storage.device.type == NAME else loaded_storage(storage.clone())

    return to


def _to_host(storage: Any) -> Any:
    contents = contents_of(storage)
    return to_host(contents).untyped_storage() if isinstance(contents, Handle) else contents.clone()


def _clone(storage: Any) -> Any:
    contents = contents_of(storage)
    return new_storage(device().session.copy(contents)) if isinstance(contents, Handle) else loaded_storage(contents)


def _set_from_file(storage: Any, *args: Any) -> Any:
    """Pickle and PyTorch's older format make the tensors first, and read their values afterwards."""
    on_host = torch.UntypedStorage(storage.nbytes(), device="cpu")
    on_host._set_from_file(*args)
    contents = contents_of(storage)
    fill_storage(storage, on_host, type_of(contents) if isinstance(contents, Handle) else None)
    return storage


def _tag(storage: Any) -> str | None:
    return str(storage.device) if storage.device.type == NAME else None


def _restore(storage: Any, location: str) -> Any:
    return loaded_storage(storage) if location.partition(":")[0] == NAME else None
