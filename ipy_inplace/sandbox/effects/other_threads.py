"""Hold the kernel's other threads at the door of whatever a re-run has swapped.

A thread waits before its next step in the user's code, in IPython's shell (as a subshell would) or
in a library. So it never sees a copy, and nothing that it assigns or sets is lost.
"""

from __future__ import annotations

import _imp
import contextlib
import ctypes
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ipy_inplace.core.journal import Journal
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
        self._kernels = {threading.main_thread().ident}
        self._followed = Journal()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        threads = threading.enumerate()
        self._passing.update(t.ident or 0 for t in threads if t.name == WATCHDOG)
        self._kernels.update(t.ident for t in threads if hasattr(t, "is_pydev_daemon_thread"))
        with self._opened:
            try:
                _closed[:], _own_tracers[None] = [self], threading.gettrace()
                threading.settrace(_hold)
                self._trace_running_threads()
                yield
            finally:
                threading.settrace(_own_tracers[None])
                _closed.clear()
                stop_stepping()
                self._followed.undo()

    def holds(self, frame: FrameType) -> bool:
        ident, module = threading.get_ident(), frame.f_globals.get("__name__")
        if ident in self._passing or current() or not _may_be_held(frame):
            return False
        if module == _SHELL or not is_library(frame.f_code.co_filename):
            return True
        # The kernel's threads show the progress, and an import has locks that the re-run may need.
        callers = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
        if ident in self._kernels or "<frozen importlib._bootstrap>" in callers:
            return package_of(module) in self.swapped_packages and not _imp.lock_held()
        return True

    def wait(self) -> None:
        with self._opened:
            pass

    def follow(self, frame: FrameType) -> None:
        """Step by step, since `x = wait()` stores its result in the middle of a line."""
        if frame.f_trace is not _hold and _may_be_held(frame):
            if frame.f_trace:  # a debugger's
                self._followed.keep(frame, "f_trace_opcodes")
                self._followed.keep(frame, "f_trace")
            frame.f_trace = _hold
            step_through(frame, _wait_if_held)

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
            for frame, _ in () if ident in self._passing else traceback.walk_stack(innermost):
                if frame.f_trace not in (None, _hold):
                    _own_tracers[ident] = _own_tracers[None] or frame.f_trace
                self.follow(frame)


_closed: list[Gate] = []
_own_tracers: dict[int | None, Any] = {}
"""The trace function to give back to a thread. Under None is the one that new threads get."""


def _may_be_held(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    is_base = module != _SHELL and Packages().trust(module) is Trust.BASE
    return not is_base or not is_library(frame.f_code.co_filename)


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
                gates[0].follow(frame)
            return
        else:
            _set_tracer(_own_tracers.get(threading.get_ident(), _own_tracers[None]))
            if not _closed:
                _own_tracers.pop(threading.get_ident(), None)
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
    # Python 3.11 has only the C function. Indexing gives objects whose types nobody else has set.
    names = "InterpreterState_Get InterpreterState_ThreadHead ThreadState_Next ThreadState_Get"
    interpreter, first, following, own = found = [ctypes.pythonapi[f"Py{n}"] for n in names.split()]
    for function in found:
        function.restype = pointer = ctypes.c_void_p
    with threading._active_limbo_lock:  # type: ignore[attr-defined]  # so that no thread ends
        state = first(pointer(interpreter()))
        while state:
            if state != own():
                ctypes.pythonapi._PyEval_SetTrace(pointer(state), _first_event, None)
            state = following(pointer(state))
