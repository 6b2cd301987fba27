"""Hold the kernel's other threads at the door of whatever a re-run has swapped.

A thread waits before its next step in the user's code, in IPython's shell (as a subshell would) or
in a package whose state is swapped. So it never sees a copy, and nothing that it assigns is lost.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ipy_inplace.sandbox.control import WATCHDOG
from ipy_inplace.sandbox.effects.stepping import step_through, stop_stepping
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.packages import Packages, Trust, package_of
from ipy_inplace.source.ownership import is_library

_SHELL = "IPython.core.interactiveshell"


class Gate:
    """Closed for the length of one pass."""

    def __init__(self) -> None:
        self.swapped_packages: set[str] = set()
        self._opened = threading.Lock()
        self._passing = {threading.get_ident()}

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        self._passing.update(t.ident or 0 for t in threading.enumerate() if t.name == WATCHDOG)
        for_new_threads = threading.gettrace()
        with self._opened:
            try:
                _closed[:], _usual_tracer[:] = [self], [for_new_threads]
                threading.settrace(_hold)
                self._trace_running_threads()
                yield
            finally:
                threading.settrace(for_new_threads)
                _closed.clear()
                stop_stepping()

    def holds(self, frame: FrameType) -> bool:
        if threading.get_ident() in self._passing or current():
            return False
        module = frame.f_globals.get("__name__")
        is_swapped = module == _SHELL or package_of(module) in self.swapped_packages
        return is_swapped or not is_library(frame.f_code.co_filename)

    def wait(self) -> None:
        with self._opened:
            pass

    def _trace_running_threads(self) -> None:
        if sys._current_frames().keys() <= self._passing:
            return
        own = sys.gettrace()
        self._follow_running_frames()
        _trace_all_threads()
        sys.settrace(own)
        self._follow_running_frames()  # those that were entered meanwhile

    def _follow_running_frames(self) -> None:
        for ident, innermost in sys._current_frames().items():
            frame: FrameType | None = None if ident in self._passing else innermost
            while frame is not None:
                _follow(frame)
                frame = frame.f_back


_closed: list[Gate] = []
_usual_tracer: list[Any] = [None]


def _follow(frame: FrameType) -> None:
    """Step by step, since `x = wait()` stores its result in the middle of a line."""
    module = frame.f_globals.get("__name__")
    may_be_held = module == _SHELL or Packages().trust(module) is not Trust.BASE
    if may_be_held or not is_library(frame.f_code.co_filename):
        frame.f_trace = _hold
        step_through(frame, _wait_if_held)


def _wait_if_held(frame: FrameType) -> None:
    while (gates := _closed[:]) and gates[0].holds(frame):
        gates[0].wait()


def _hold(frame: FrameType, event: str, argument: Any) -> None:
    while True:
        gates = _closed[:]
        if gates and gates[0].holds(frame):
            gates[0].wait()
        elif gates:
            if event == "call" and not current():
                _follow(frame)
            return
        else:
            _set_tracer(_usual_tracer[0])
            if not _closed:
                return
            _set_tracer(_hold)  # the next pass began in between


def _set_tracer(tracer: Any) -> None:
    """Python 3.11 refuses while another thread is at it, which must not reach the user's code."""
    while True:
        with contextlib.suppress(RuntimeError):
            return sys.settrace(tracer)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object, ctypes.c_int, ctypes.c_void_p)
def _first_event(unused: object, frame: FrameType, event: int, argument: object) -> int:
    _set_tracer(_hold)
    _hold(frame, "call", None)
    return 0


def _trace_all_threads() -> None:
    if sys.version_info >= (3, 12):
        threading.settrace_all_threads(_hold)
        return
    # Python 3.11 has only the C function. No thread can end while this lock is held.
    api, pointer = ctypes.PyDLL(None, handle=ctypes.pythonapi._handle), ctypes.c_void_p
    for function in (api.PyInterpreterState_Get, api.PyInterpreterState_ThreadHead):
        function.restype = pointer
    api.PyThreadState_Next.restype = api.PyThreadState_Get.restype = pointer
    with threading._active_limbo_lock:  # type: ignore[attr-defined]
        state = api.PyInterpreterState_ThreadHead(pointer(api.PyInterpreterState_Get()))
        while state:
            if state != api.PyThreadState_Get():
                api._PyEval_SetTrace(pointer(state), _first_event, None)
            state = api.PyThreadState_Next(pointer(state))
