"""The back end for ``torch.compile``. Each graph that PyTorch makes becomes one recorded operation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch.utils._pytree import tree_leaves

from .._aten._device import device
from .._aten._recording import Recording, signature_of
from .._aten._storage import is_on_device
from .._cache import Cache
from ._name import NAME

_CACHED_SIGNATURES = 64


def register() -> None:
    torch._dynamo.register_backend(_backend, NAME)


def _backend(graph: Any, examples: Any) -> Any:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=_compiled)(graph, examples)


def _compiled(graph: Any, examples: Any) -> Callable[[list[Any]], Any]:
    values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
    # Work on the CPU must be done anew at each call, so such a graph runs operator by operator.
    is_all_on_device = all(is_on_device(value) for value in values if isinstance(value, torch.Tensor))
    recordings: Cache[Recording] = Cache(_CACHED_SIGNATURES)

    def run(arguments: list[Any]) -> Any:
        if not is_all_on_device:
            return graph(*arguments)
        key = device(), signature_of(arguments)
        recording = recordings.get(key) or recordings.put(key, Recording(graph, arguments))
        return recording.replay(arguments, recording.operands(arguments))

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
