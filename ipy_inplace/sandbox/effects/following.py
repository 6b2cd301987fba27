"""Hear of each step that the other threads take, and leave their debuggers in place."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ipy_inplace.core.journal import Journal

# The ids that no kind of tool has a claim to. One alone loses its instructions at `sys.settrace`.
_TOOLS = (3, 4)
_followers: list[Follower] = []


@dataclass
class Follower:
    passing: set[int | None]
    """The threads that are not followed."""
    matters: Callable[[FrameType], bool]
    on_step: Callable[[FrameType], bool]
    """Returns whether it wants to hear of the frame's further steps."""
    journal: Journal

    def start(self) -> None:
        _followers.append(self)
        self.journal.on_undo(_followers.clear)
        (_trace_all_threads if sys.version_info < (3, 12) else _monitor_all_threads)(self)
        for innermost in [
            f for ident, f in sys._current_frames().items() if ident not in self.passing
        ]:
            for frame, _ in traceback.walk_stack(innermost):
                if self.matters(frame):
                    self.follow(frame)

    def follow(self, frame: FrameType) -> None:
        """Follow it by instruction, since `x = wait()` stores its result within a line."""
        if monitoring := getattr(sys, "monitoring", None):
            for tool in (t for t in _TOOLS if not monitoring.get_local_events(t, frame.f_code)):
                self.journal.on_undo(monitoring.set_local_events, tool, frame.f_code, 0)
                monitoring.set_local_events(tool, frame.f_code, monitoring.events.INSTRUCTION)
        elif frame.f_trace is not _on_step:
            self.journal.set(frame, "f_trace", _on_step)
            self.journal.set(frame, "f_trace_opcodes", True)


def _on_step(frame: FrameType, *details: object) -> None:
    told = None
    while (followers := _followers[:]) and followers[0] is not told:  # another may have started
        told = followers[0]
        if told.on_step(frame):
            told.follow(frame)


def _monitor_all_threads(follower: Follower) -> None:
    monitoring: Any = vars(sys)["monitoring"]
    events = monitoring.events

    def on_event(*details: object) -> object:
        if not follower.matters(frame := sys._getframe(1)):
            return monitoring.DISABLE
        _on_step(frame)
        return None

    for tool in _TOOLS:
        if monitoring.get_tool(tool) != "ipy_inplace":
            monitoring.use_tool_id(tool, "ipy_inplace")
    for event in (events.PY_START, events.PY_RESUME, events.INSTRUCTION):
        monitoring.register_callback(tool, event, on_event)
    follower.journal.on_undo(monitoring.set_events, tool, 0)
    monitoring.set_events(tool, events.PY_START | events.PY_RESUME)


@dataclass
class _Tracer:
    """Python 3.11 has no monitoring. This stands in for a thread's own trace function."""

    own: Any

    def __call__(self, frame: FrameType, *details: object) -> None:
        if not _followers:
            _set_tracer(self.own)
        if _followers:  # also one that started just now
            _set_tracer(self)
            _on_step(frame)


def _set_tracer(tracer: Any) -> None:
    while sys.gettrace() is not tracer:
        with contextlib.suppress(RuntimeError):  # it is refused while another thread is at it
            sys.settrace(tracer)


class _ThreadState(ctypes.Structure):
    """How a `PyThreadState` of Python 3.11 begins. No function reads another thread's tracer."""

    _fields_ = (
        ("links", ctypes.c_void_p * 3),
        ("counters", ctypes.c_int * 7),
        ("others", ctypes.c_void_p * 4),
        ("tracer", ctypes.py_object),
    )


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.py_object, ctypes.c_int, ctypes.c_void_p)
def _first_event(tracer: _Tracer, frame: FrameType, event: int, argument: object) -> int:
    _set_tracer(None)
    tracer(frame)
    return 0


def _trace_all_threads(follower: Follower) -> None:
    follower.journal.on_undo(threading.settrace, threading.gettrace())
    threading.settrace(_Tracer(threading.gettrace()))
    # Indexing gives functions whose types nobody else has set.
    names = "InterpreterState_Get InterpreterState_ThreadHead ThreadState_Next ThreadState_Get"
    interpreter, first, following, own = found = [ctypes.pythonapi[f"Py{n}"] for n in names.split()]
    for function in found:
        function.restype = pointer = ctypes.c_void_p
    with threading._active_limbo_lock:  # type: ignore[attr-defined]  # so that no thread ends
        state = first(pointer(interpreter()))
        while state:
            if state != own():
                tracer: Any = None
                with contextlib.suppress(ValueError):  # it has none
                    tracer = _ThreadState.from_address(state).tracer
                tracer = ctypes.py_object(tracer if type(tracer) is _Tracer else _Tracer(tracer))
                ctypes.pythonapi._PyEval_SetTrace(pointer(state), _first_event, tracer)
            state = following(pointer(state))
