"""The module through which PyTorch asks about the device."""

from __future__ import annotations

import contextlib
import itertools
import types
from typing import Any

import torch

from .._errors import UnsupportedError
from . import _device, _generators

module = types.ModuleType("torch.telegpu")


class _Guard(torch._C._acc.DeviceGuard):  # type: ignore[misc]
    # PyTorch calls this where it cannot take an exception. A callable with no Python code never meets a Ctrl-C.
    type_ = itertools.repeat(torch._C._autograd.DeviceType.PrivateUse1).__next__


class _Selection(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()


vars(module).update(
    is_available=lambda: True,
    is_initialized=_device.is_initialized,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda device: None,
    device=_Selection,
    get_device_name=lambda device=None: _device.device().session.device_name,
    synchronize=_device.synchronize,
    empty_cache=lambda: None,
    manual_seed=_device.manual_seed,
    manual_seed_all=_device.manual_seed,
    initial_seed=_device.initial_seed,
    get_rng_state=_generators.get_rng_state,
    set_rng_state=_generators.set_rng_state,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    is_bf16_supported=lambda including_emulation=True: True,
    # Without this, checkpointing would not restore the random state, and would draw another dropout.
    _initialized=True,
    _is_in_bad_fork=lambda: False,
)
guard = _Guard()


def register() -> None:
    if not torch._C._acc.register_python_privateuseone_device_guard(guard):
        raise UnsupportedError(
            "PyTorch has room for one extension's device, and another has taken it; do not import that"
        )
    torch._register_device_module(_device.DEVICE.type, module)
