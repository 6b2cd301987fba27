"""Get a thread out of the user's code, even where that code catches everything.

`Abort` is an ordinary `BaseException`, so `with` and `finally` blocks run. Making one also
traces the user's frames, and a frame that carries on after swallowing it gets another at each
line. One of those lines lies outside the `try`.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ipy_inplace.sandbox.membership import excuse
from ipy_inplace.sandbox.outcomes import frames_below
from ipy_inplace.source.ownership import is_library

_ENTER_HANDLER = dis.opmap["PUSH_EXC_INFO"]

doomed: dict[int, bool] = {}
"""The threads that must leave the user's code, and whether its handlers may still run."""


class Abort(BaseException):
    def __init__(self, *args: object) -> None:
        excuse(False)  # it may strike before the sandbox's own work has put the guards back
        _arm()


def enter(code: Callable[[], object]) -> None:
    """Call `code`. Unwinding stops at this frame."""
    code()


def user_frames() -> list[FrameType]:
    return frames_below(enter.__code__)


def abort_thread(ident: int) -> None:
    """Raise `Abort` in another thread, as soon as it runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(Abort))


class _Tripwire(functools.partial[None]):
    def __del__(self) -> None:
        # Python drops a trace function that raises, which is the moment to install the next.
        _arm()


def _arm() -> None:
    if threading.get_ident() not in doomed:
        return
    for frame in user_frames():
        if not isinstance(frame.f_trace, _Tripwire):
            frame.f_trace = _tripwire_for(frame)
    sys.settrace(_tripwire_for)


def _tripwire_for(frame: FrameType, *event: object) -> Any:
    return None if is_library(frame.f_code.co_filename) else _Tripwire(_trip)


def _trip(frame: FrameType, event: str, argument: object) -> None:
    may_clean_up = doomed.get(threading.get_ident())
    if event != "line" or may_clean_up is None:
        return
    if not (may_clean_up and _is_cleaning_up(frame)):
        raise Abort


def _is_cleaning_up(frame: FrameType) -> bool:
    is_entering = frame.f_code.co_code[frame.f_lasti] == _ENTER_HANDLER
    return is_entering or isinstance(sys.exception(), Abort)
