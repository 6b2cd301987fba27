"""Get a thread out of the user's code, even where that code or a library catches everything.

`Abort` is an ordinary `BaseException`, so `with` and `finally` blocks run. A frame that carries on
after swallowing it gets another at each line. One of those lines lies outside the `try`.
"""

from __future__ import annotations

import ctypes
import dis
import sys
import threading
from collections.abc import Callable
from types import FrameType

from ipy_inplace.observe import lines
from ipy_inplace.sandbox.membership import excuse
from ipy_inplace.sandbox.packages import runs_as_it_is
from ipy_inplace.source.ownership import is_library

_ENTER_HANDLER = dis.opmap["PUSH_EXC_INFO"]

doomed: dict[int, bool] = {}
"""The threads that must leave the user's code, and whether its handlers may still run."""


class Abort(BaseException):
    def __init__(self, *args: object) -> None:
        excuse(False)  # it may strike before the sandbox's own work has put the guards back
        if threading.get_ident() in doomed and lines.is_listening():
            lines.arm(_trip)  # it may strike inside the trace function, which Python then drops


def enter(code: Callable[[], object], on_call: lines.CallListener | None) -> None:
    """Call `code`. Unwinding stops at this frame."""
    with lines.listening(_trip, on_call):
        code()


ENTRY = enter.__code__
"""Every stack of a re-run starts below this code."""


def user_frames(innermost: FrameType | None = None) -> list[FrameType]:
    """Return the re-run's part of a stack, by default the caller's, from the inside out."""
    frame, frames = innermost or sys._getframe(1), []
    while frame is not None and frame.f_code is not ENTRY:
        frames.append(frame)
        frame = frame.f_back  # type: ignore[assignment]
    return frames


def own_frames(innermost: FrameType) -> list[FrameType]:
    """Return those of them that run the user's own code."""
    return [frame for frame in user_frames(innermost) if not is_library(frame.f_code.co_filename)]


def abort_thread(ident: int) -> None:
    """Raise `Abort` in another thread, as soon as it runs Python code."""
    _raise_in(ident, Abort)
    # Until some thread has received such an exception, Python 3.11 makes every traced one spin.
    try:
        _raise_in(threading.get_ident(), _Received)
    except _Received:
        return


class _Received(BaseException):
    pass


def _raise_in(ident: int, kind: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(kind))
    for _ in range(2):  # a loop is where Python looks for it
        pass


def _trip(frame: FrameType, event: str, argument: object) -> None:
    may_clean_up = doomed.get(threading.get_ident())
    if event != "line" or may_clean_up is None or runs_as_it_is(frame):  # it must release its locks
        return
    if not (may_clean_up and _is_cleaning_up(frame)):
        raise Abort


def _is_cleaning_up(frame: FrameType) -> bool:
    is_entering = frame.f_code.co_code[frame.f_lasti] == _ENTER_HANDLER
    return is_entering or isinstance(sys.exception(), Abort)
