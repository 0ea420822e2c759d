"""Turns operands into what a lease's commands take, by sending arrays with the command or ahead of it."""

from __future__ import annotations

import numpy as np

from . import _native
from ._arrays import Array, lend, snapshot
from ._values import Operand, has_no_values

# Up to this, copying an array is far quicker than waiting until it has been sent.
_LARGEST_COPIED_BYTES = 64 << 10


class Uploader:
    def __init__(self, lease: _native.Lease) -> None:
        self.lease = lease

    def upload(self, array: Array) -> _native.Handle:
        """Puts an array on the device. The array may be changed once this returns."""
        if array.nbytes <= _LARGEST_COPIED_BYTES:
            return self.lease.upload(snapshot(array))
        handle = self.lease.upload(lend(array))
        handle.wait()
        return handle

    def to_queue(self, operand: Operand) -> _native.Handle | _native.Host:
        """Prepares an operand for a command that nobody waits for, so the caller may change an array at once."""
        if isinstance(operand, _native.Handle):
            return operand
        if not isinstance(operand, np.ndarray):
            raise has_no_values(operand)
        return snapshot(operand) if operand.nbytes <= _LARGEST_COPIED_BYTES else self.upload(operand)

    def to_run(self, operand: Operand) -> _native.Handle | _native.Host:
        """Prepares an operand for a command that the caller waits for, so an array can be sent from where it lies."""
        return lend(operand) if isinstance(operand, np.ndarray) else self.to_queue(operand)
