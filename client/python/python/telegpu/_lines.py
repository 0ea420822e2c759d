"""Names a node after the script's line that asked for it, since a failure on the device raises only later."""

from __future__ import annotations

import os
import sys
import sysconfig
from types import FrameType

from ._session import current

# A node's name may have 256 bytes, a character takes up to four, and some words may follow.
_LONGEST_FILE_NAME = 40
_LIBRARIES = (os.path.dirname(__file__), sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


def callers_line() -> str:
    if current.trace is not None:
        current.trace.names_line = True
    frame: FrameType = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    name = os.path.basename(frame.f_code.co_filename)[-_LONGEST_FILE_NAME:]
    return f"{name.encode(errors='replace').decode()}:{frame.f_lineno}"
