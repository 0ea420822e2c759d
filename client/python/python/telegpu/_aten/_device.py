"""The lease behind the device, and the points at which its failures are raised."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Iterator

import numpy as np
import torch

from .._arrays import Array, as_array, receive
from .._client import Client, connect
from .._errors import Error, GraphError, OutOfMemoryError, OutOfRangeError
from .._lines import callers_line
from .._native import Handle, Host, Macros
from .._session import Session, current
from ._interrupts import ctrl_c_guarded, guard_ctrl_c

# Its type reads "telegpu" once that name has been given.
DEVICE = torch.device("privateuseone", 0)
# This ends the name of a node whose negative indices have been moved below its axis, so that they fail.
FROM_ZERO = " from 0"
_MOVED_INDEX = re.compile(FROM_ZERO + r'[_\d]*": the index (-?\d+) lies outside an axis of (\d+); use -?\d+')
# This stands between the line and the rule in the name of a node that checks values.
RULE = " needs: "
_BROKEN_RULE = re.compile(f'node "(.*?){RULE}(.*?)(_\\d+)?"')


class ReadWhileRecording(GraphError):
    def __init__(self) -> None:
        super().__init__(
            "code that runs as one graph cannot read a tensor's values, as item(), a mask or an `if` does, since nothing "
            "runs until it returns; choose between values with torch.where, or return the tensor and read it outside"
        )


class Device:
    def __init__(self, session: Session, trainer: Client | None = None, checks_overflow: bool = False) -> None:
        self.session = session
        self.trainer = trainer
        """A client ends its lease when it goes. The device of a module has none, and its weights never change."""
        self.checks_overflow = checks_overflow
        """Whether a product in f16 fails if its result is not finite. In training, a gradient scaler looks for that."""
        self.process = os.getpid()
        self.macros = Macros(_from_host, callers_line)
        # Each draw advances this on the device, so a recording that runs again draws new numbers.
        self.random_state = self.session.upload(_state_of(initial_seed()))


class _StandIn(threading.local):
    device: Device | None = None


_stand_in = _StandIn()
_lock = threading.Lock()
_device: Device | None = None
_seed: int | None = None


def device() -> Device:
    global _device
    if _stand_in.device is not None:
        return _stand_in.device
    if _device is None:
        with _lock:
            _device = _device or _for_training(connect())
    return _device


def use(client: Client) -> None:
    """Makes the device compute on this client's lease. Tensors from an earlier one can no longer be used."""
    global _device
    _device = _for_training(client)


def _for_training(client: Client) -> Device:
    guard_ctrl_c()
    return Device(Session(client._session.lease.for_training(), client.server), client)


@contextlib.contextmanager
def standing_in(other: Device) -> Iterator[None]:
    """Makes this thread's operators go to another lease for a while."""
    try:
        _stand_in.device = other
        with ctrl_c_guarded():
            yield
    finally:
        _stand_in.device = None


def is_initialized() -> bool:
    """Whether the device has a lease, which it takes at its first use."""
    return _device is not None


def is_forked() -> bool:
    return _device is not None and _device.process != os.getpid()


def initial_seed() -> int:
    """The latest seed of the device's random numbers."""
    return torch.initial_seed() if _seed is None else _seed


def manual_seed(seed: int) -> None:
    """Seeds the device's random numbers, as ``torch.manual_seed`` also does."""
    global _seed
    _seed = int(seed)
    if _device is not None and not is_forked():
        _device.session.write(_device.random_state, _state_of(_seed))


def synchronize(device: object = None) -> None:
    """Waits for all of the device's work, and raises the error of any that has failed."""
    if _device is not None and current.trace is None:
        with raising_failures() as session:
            session.lease.synchronize()


def download(held: Handle) -> Array:
    if current.trace is not None:
        if constant := current.trace.tape.constant(held, device().trainer is None):
            return receive(constant)
        raise ReadWhileRecording
    with raising_failures() as session:
        return receive(session.lease.download([held])[0])


@contextlib.contextmanager
def raising_failures() -> Iterator[Session]:
    """A failed write leaves its tensor as it was, so its error is raised behind the next block that sends work."""
    guard_ctrl_c()
    session = device().session
    try:
        try:
            yield session
        except Error:
            # The first failure is the cause, and is not to be raised a second time.
            session.lease.raise_failure()
            raise
        session.lease.raise_failure()
    except OutOfMemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    except OutOfRangeError as error:
        if found := _BROKEN_RULE.search(str(error)):
            raise RuntimeError(f"{found[1]}: {found[2]}") from None
        error.args = (_MOVED_INDEX.sub(_as_given, str(error)),)
        raise


def _from_host(tensor: torch.Tensor) -> Handle | Host:
    return device().session.to_queue(as_array(tensor))


def _as_given(found: re.Match[str]) -> str:
    index, extent = map(int, found.groups())
    return f'": the index {index + extent if index < 0 else index} lies outside an axis of {extent}; use 0'


def _state_of(seed: int) -> Array:
    """Hashes the seed, so that the draws of nearby seeds never meet."""
    return np.random.SeedSequence(seed % (1 << 64)).generate_state(1, np.uint64).view(np.int64).reshape(())
