"""The state of the device's random numbers, and PyTorch's generators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._errors import GraphError
from .._session import current
from ._device import DEVICE, device
from ._storage import Geometry, held_of


def get_rng_state(device_index: object = None) -> torch.Tensor:
    """The state of the device's random numbers. It stays on the device, so that checkpointing need not wait for it."""
    on = device()
    return Geometry(torch.int64, (), ()).holding(on.session.copy(on.random_state))


def set_rng_state(state: torch.Tensor, device_index: object = None) -> None:
    """Takes what `get_rng_state` gave, from any device."""
    on = device()
    on.session.write(on.random_state, held_of(state.to(DEVICE)))


def with_generator(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A generator of the CPU seeds one draw on the device, and the device's own sequence stays as it is."""

    def draw(*args: Any, **kwargs: Any) -> Any:
        generator = kwargs.get("generator")
        if generator is None:
            return kernel(*args, **kwargs)
        if current.trace is not None:
            raise GraphError("a captured or compiled function would repeat a generator's first draw; pass no generator")
        own_state = get_rng_state()
        set_rng_state(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        try:
            return kernel(*args, **{**kwargs, "generator": None})
        finally:
            set_rng_state(own_state)

    return draw
