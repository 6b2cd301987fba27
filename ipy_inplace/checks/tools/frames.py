"""The variables of the user's functions that are running now."""

from __future__ import annotations

import inspect
import sys
from types import FrameType

from ipy_inplace.source.ownership import is_library, is_ours


def running_locals() -> list[dict[str, object]]:
    """Return the locals of each function, outermost first."""
    functions = (f for f in _users_frames() if f.f_code.co_flags & inspect.CO_OPTIMIZED)
    return [*map(_locals_of, functions)]


def running_globals() -> list[dict[str, object]]:
    return list({id(frame.f_globals): frame.f_globals for frame in _users_frames()}.values())


def _users_frames() -> list[FrameType]:
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not (is_library(frame.f_code.co_filename) or is_ours(frame.f_code.co_filename)):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def _locals_of(frame: FrameType) -> dict[str, object]:
    """Before Python 3.13 a frame keeps the snapshot, and with it what the function has dropped."""
    snapshot, code = frame.f_locals, frame.f_code
    variables = dict(snapshot)
    # The frame, our variable and the argument: so the user has not kept a `locals()`.
    if type(snapshot) is dict and sys.getrefcount(snapshot) == 3 and sys.gettrace() is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables
