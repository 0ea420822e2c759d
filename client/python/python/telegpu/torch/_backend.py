"""``torch.telegpu``, the module through which PyTorch asks about the device. Importing this names the device."""

from __future__ import annotations

import contextlib
import itertools
import types
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import _device

module = types.ModuleType(f"torch.{_device.NAME}")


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
    get_device_name=lambda device=None: _device.device().client.device_name,
    synchronize=_device.synchronize,
    empty_cache=lambda: None,
    manual_seed=_device.manual_seed,
    manual_seed_all=_device.manual_seed,
    initial_seed=_device.initial_seed,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    is_bf16_supported=lambda including_emulation=True: True,
    # Without this, checkpointing would not restore the random state, and would draw another dropout.
    _initialized=True,
    _is_in_bad_fork=lambda: False,
)
_setup_privateuseone_for_python_backend(_device.NAME, module, device_guard=_Guard())
