"""Lets graphs and kernels, which know only whole tensors, overwrite any tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ._native import Handle
from ._tensor import Tensor


@contextlib.contextmanager
def overwritten(tensors: Sequence[Tensor], sources: Collection[Any]) -> Iterator[list[Handle]]:
    """Gives what the block may overwrite in place of each tensor. For a view that is a copy, which goes back after."""
    for tensor in tensors:
        tensor._prepare_write()
    wholes = [tensor._held if tensor._held.is_whole else tensor._session.copy(tensor._held) for tensor in tensors]
    yield wholes
    for tensor, whole in zip(tensors, wholes, strict=True):
        if whole is not tensor._held:
            tensor._session.write(tensor._held, whole)
        tensor._note_write(sources)
