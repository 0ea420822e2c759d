"""An optimiser's step ends a launch, and its writes succeed or fail together."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._aten._device import raising_failures, synchronize
from .._aten._storage import contents_of, is_on_device
from .._errors import Error
from .._session import current

# For each optimiser in the midst of a step, this has how many parameters had state before it.
_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def register() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def parameters_on_device(optimiser: Any) -> list[torch.Tensor]:
    return [each for group in optimiser.param_groups for each in group["params"] if is_on_device(each)]


def _before_step(optimiser: Any, args: Any, kwargs: Any) -> None:
    parameters = parameters_on_device(optimiser)
    if not parameters or current.trace is not None:
        return
    states = [each for state in optimiser.state.values() for each in state.values() if is_on_device(each)]
    with raising_failures() as session:
        session.lease.begin_update([contents_of(each.untyped_storage()) for each in parameters + states])
    _counts[optimiser] = len(optimiser.state)


def _after_step(optimiser: Any, args: Any, kwargs: Any) -> None:
    count = _counts.pop(optimiser, None)
    if count is None:
        return
    if count == len(optimiser.state):
        with raising_failures() as session:
            session.lease.flush()
        return
    # State that a failed step has made has no earlier value to keep, so the next step must make it again.
    try:
        synchronize()
    except (Error, torch.OutOfMemoryError):
        for parameter in list(optimiser.state)[count:]:
            del optimiser.state[parameter]
        raise
