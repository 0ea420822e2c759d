"""Keeps PyTorch from taking the device's results for constants, which would leave out part of a gradient."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterable
from typing import Any, NoReturn

from ._errors import GradientError

# Among the sources of a result, this stands for a tracked value that is not at hand.
TRACKED = types.SimpleNamespace(_is_tracked=True)


def is_disabled() -> bool:
    """Whether this thread is in ``torch.no_grad()`` or its like."""
    torch = sys.modules.get("torch")
    return torch is not None and not torch.is_grad_enabled()


def tracked(values: Iterable[Any]) -> list[Any]:
    """The PyTorch tensors that require a gradient, and the tensors on the device that were computed from such."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return []
    return [
        value
        for value in values
        if (value.requires_grad if isinstance(value, torch.Tensor) else getattr(value, "_is_tracked", False))
    ]


def guard(result: Any, sources: Iterable[Any]) -> Any:
    """Makes ``backward()`` raise when it reaches this PyTorch tensor, if one of its sources requires a gradient."""
    import torch

    needing = tracked(sources)
    if not needing or not result.is_floating_point():
        return result
    # A tensor on the device does not keep its sources alive, so a new leaf stands for them.
    leaves = [each if isinstance(each, torch.Tensor) else torch.zeros((), requires_grad=True) for each in needing]
    # The result travels in a list, since PyTorch forbids updates in place of an input that a function returns.
    return _barrier().apply([result], *leaves)


@functools.cache
def _barrier() -> Any:
    """The class is made on demand, because PyTorch is optional."""
    import torch

    def forward(context: Any, results: list[Any], *sources: Any) -> Any:
        return results[0].detach()

    def backward(context: Any, gradient: Any) -> NoReturn:
        raise GradientError(
            "backward() reached a result of telegpu, which computes no gradients; "
            "use the device of telegpu.torch, or detach() the result if it is meant as a constant"
        )

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Telegpu", (torch.autograd.Function,), methods)
