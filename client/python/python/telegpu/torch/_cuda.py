"""Maps the usual calls of a script for "cuda" to this device."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._aten import _backend
from ._name import NAME

_SHARED = """
    device_count current_device set_device device get_device_name synchronize empty_cache manual_seed manual_seed_all
    initial_seed is_bf16_supported get_rng_state set_rng_state
"""


def stand_in_for_cuda() -> TorchFunctionMode:
    """Changes ``torch.cuda`` for good, and gives the mode under which "cuda" names this device."""
    for name in _SHARED.split():
        setattr(torch.cuda, name, getattr(_backend.module, name))
    torch.cuda.is_available = _is_available
    torch.Tensor.cuda = lambda tensor, device=None, non_blocking=False, **options: tensor.to(NAME, **options)
    for kind, parameter in [(torch.autocast, "device_type"), (torch.amp.GradScaler, "device")]:
        kind.__init__ = _with_own_device(kind.__init__, parameter)
    torch.compile = functools.partial(_compile, torch.compile)
    torch.serialization.register_package(1, lambda storage: None, _restore)
    return _Mapping()


def _compile(original: Any, model: Any = None, *, backend: Any = "inductor", mode: Any = None, **options: Any) -> Any:
    """The modes are those of PyTorch's own back end."""
    return original(model, backend=NAME if backend == "inductor" else backend, **options)


def _is_available() -> bool:
    """PyTorch itself must not believe it, since it would go on to ask for CUDA's streams."""
    caller = sys._getframe(1).f_globals.get("__name__", "")
    return bool(caller.partition(".")[0] != "torch")


def _mapped(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return str(value).replace("cuda", NAME) if is_cuda else value


class _Mapping(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.device or function is torch.Tensor.to or function is torch._C._nn._parse_to:
            args = tuple(map(_mapped, args))
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": _mapped(kwargs["device"])}
        return function(*args, **(kwargs or {}))


def _with_own_device(initialise: Callable[..., None], parameter: str) -> Callable[..., None]:
    @functools.wraps(initialise)
    def replacement(self: Any, *args: Any, **kwargs: Any) -> None:
        place = args[0] if args else kwargs.pop(parameter, "cuda")
        initialise(self, _mapped(place), *args[1:], **kwargs)

    return replacement


def _restore(storage: Any, location: str) -> Any:
    is_cuda = _mapped(location) != location
    return torch.serialization.default_restore_location(storage, NAME) if is_cuda else None
