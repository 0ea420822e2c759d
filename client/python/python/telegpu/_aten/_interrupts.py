"""Keeps Ctrl-C from aborting the process.

PyTorch asks a device in Python for its type where it cannot take an exception, and Python handles signals there. So a
signal is sent again until it lands in this package's code, or until that has plainly stopped running.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_TRIES = 50
_PAUSE_SECONDS = 0.001


class _Handler:
    def __init__(self, original: Callable[[int, FrameType | None], Any]) -> None:
        self._original = original
        self._tries = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        module = "" if frame is None else frame.f_globals.get("__name__", "")
        # These modules run above autograd, which is what asks.
        is_safe = module.startswith("telegpu.") and not module.endswith(("._autocast", "._attention", "._modules"))
        self._tries += 1
        if is_safe or self._tries >= _TRIES:
            self._tries = 0
            self._original(number, frame)
        else:
            threading.Timer(_PAUSE_SECONDS, signal.pthread_kill, [threading.get_ident(), number]).start()


def guard_ctrl_c() -> None:
    """It is called again and again, since a notebook puts its own handler back for each cell."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or isinstance(handler, _Handler):
        return
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _Handler(handler))


@contextlib.contextmanager
def ctrl_c_guarded() -> Iterator[None]:
    before = signal.getsignal(signal.SIGINT)
    try:
        guard_ctrl_c()
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is not before and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, before)
