"""Python gives each thread one trace function. This shares it among those who follow lines."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from ipy_inplace.source.ownership import is_library

CallListener = Callable[[FrameType], object]
"""Told of the first call of each piece of code, whoever wrote it. It may raise.

It returns True for a library's module of which it need hear no more.
"""
LineListener = Callable[[FrameType, str, Any], object]
"""Told of each `line`, `return` and `exception` in the user's own code. It may raise."""


class _Listeners(threading.local):
    def __init__(self) -> None:
        self.calls: list[CallListener] = []
        self.lines: list[LineListener] = []
        self.library_lines: list[LineListener] = []
        self.library_code: dict[int, CodeType] = {}
        self.quiet_modules: set[object] = set()
        self.own_code: dict[int, CodeType] = {}

    @functools.cached_property
    def tracer(self) -> Callable[[FrameType, str, Any], Any]:
        """One for the thread's life.

        Python may be about to call it, without a reference, when a finalizer sets the next one.
        """
        return _global_tracer()


_listeners = _Listeners()
_everywhere: list[LineListener] = []


class _LocalTracer(functools.partial[Any]):
    def __del__(self) -> None:
        # Python drops both trace functions when one raises, which is the moment to put them back.
        if sys.gettrace() is None and is_listening():
            arm()


def is_listening() -> bool:
    return bool(_listeners.lines)


def is_free() -> bool:
    """False while a debugger or a coverage tool traces this thread."""
    return sys.gettrace() is None or is_listening()


@contextlib.contextmanager
def listening(on_line: LineListener, on_call: CallListener | None = None) -> Iterator[None]:
    """Follow this thread, from the next call on; see `arm` for the frames that are running."""
    before, was_idle = sys.gettrace(), not is_listening()
    try:
        _listeners.lines.append(on_line)
        if on_call:
            _listeners.calls.append(on_call)
            _forget_code()
        sys.settrace(_listeners.tracer)
        yield
    finally:
        _listeners.lines[:] = [each for each in _listeners.lines if each is not on_line]
        _listeners.calls[:] = [each for each in _listeners.calls if each is not on_call]
        if was_idle:
            sys.settrace(before)
            _forget_code()


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """For work of our own in the middle of the code that is being followed."""
    tracer = sys.gettrace()
    try:
        sys.settrace(None)
        yield
    finally:
        sys.settrace(tracer)


def stop_listening() -> None:
    """For when an exception from outside may have cut the end of `listening` short."""
    _listeners.lines.clear()
    _listeners.calls.clear()
    _listeners.library_lines.clear()
    _forget_code()


@contextlib.contextmanager
def on_every_thread(on_line: LineListener) -> Iterator[None]:
    """Listen in wherever someone else is listening, as on all the threads of a re-run."""
    try:
        _everywhere.append(on_line)
        yield
    finally:
        _everywhere.remove(on_line)


def arm(on_library_line: LineListener | None = None) -> None:
    """Also follow the frames that are running now. `on_library_line` hears the libraries' ones."""
    if on_library_line:
        _listeners.library_lines[:] = [on_library_line]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_trace is None:
            is_own = not is_library(frame.f_code.co_filename)
            frame.f_trace = _LocalTracer(_on_event if is_own else _on_library_event)
        frame = frame.f_back
    sys.settrace(_listeners.tracer)


def _forget_code() -> None:
    _listeners.library_code.clear()
    _listeners.own_code.clear()
    _listeners.quiet_modules.clear()


def _global_tracer() -> Callable[[FrameType, str, Any], Any]:
    library_code, own_code = _listeners.library_code, _listeners.own_code
    quiet_modules = _listeners.quiet_modules

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        # First, since `id` and `f_code` both raise audit events.
        if (module := frame.f_globals.get("__name__")) in quiet_modules:
            return None
        key = id(frame.f_code)
        if key in library_code:
            return None
        if key in own_code:
            return _LocalTracer(_on_event)
        if str(module).startswith("namedtuple_") and "_tuple_new" in frame.f_globals:
            library_code[key] = frame.f_code  # a constructor that Python generated
            return None
        frame.f_trace = _LocalTracer(_on_event)
        answers = [listener(frame) for listener in _listeners.calls]
        if is_library(frame.f_code.co_filename):
            if all(answers) and frame.f_globals.get("__file__") == frame.f_code.co_filename:
                quiet_modules.add(module)
            library_code[key], frame.f_trace = frame.f_code, None
        else:
            own_code[key] = frame.f_code
        return None

    return on_call


def _on_event(frame: FrameType, event: str, argument: Any) -> None:
    for listener in _listeners.lines:
        listener(frame, event, argument)
    for listener in _everywhere:
        listener(frame, event, argument)


def _on_library_event(frame: FrameType, event: str, argument: Any) -> None:
    for listener in _listeners.library_lines:
        listener(frame, event, argument)
