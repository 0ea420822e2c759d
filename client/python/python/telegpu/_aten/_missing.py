"""Operators that the device lacks."""

from __future__ import annotations

import os
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from .._session import current
from ._device import DEVICE

_is_allowed = os.environ.get("TELEGPU_CPU_FALLBACK") == "1"
_warned: set[str] = set()


class MissingOperator(NotImplementedError):
    def __init__(self, op: Any, needed_by: Any = None) -> None:
        self.op = op
        need = "" if needed_by in (None, op) else f", which {needed_by} needs"
        super().__init__(
            f"the device telegpu has no operator {op}{need}; compute that part on the CPU, or have that done for you "
            "with telegpu.torch.allow_cpu_fallback() or TELEGPU_CPU_FALLBACK=1"
        )


def allow_cpu_fallback(is_allowed: bool = True) -> None:
    """Lets this machine compute the operators that the device lacks. Their tensors then travel both ways each time."""
    global _is_allowed
    _is_allowed = is_allowed


def run_missing(op: Any, args: Any, kwargs: Any, cause: MissingOperator | None = None) -> Any:
    """Within a trace there are no values to bring here, so the outermost operator is the one that falls back."""
    if not _is_allowed or current.trace is not None:
        raise MissingOperator(op if cause is None else cause.op, op) from None
    if str(op) not in _warned:
        _warned.add(str(op))
        warnings.warn(f"the device telegpu has no operator {op}, so this machine's CPU computes it", stacklevel=2)
    own_args, own_kwargs = tree_map(lambda value: _moved(value, "cpu"), (args, kwargs))
    result = op(*own_args, **own_kwargs)
    originals = {}
    for at, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            pair = (args[at], own_args[at]) if at < len(args) else (kwargs[parameter.name], own_kwargs[parameter.name])
            for original, changed in zip(*map(tree_leaves, pair), strict=True):
                if original is not None:
                    originals[id(changed)] = original.resize_(changed.shape).copy_(changed)
    return tree_map(
        lambda value: originals[id(value)] if id(value) in originals else _moved(value, DEVICE.type), result
    )


def _moved(value: Any, place: str) -> Any:
    if isinstance(value, torch.device):
        return torch.device(place)
    return value.to(place) if isinstance(value, torch.Tensor) else value
