"""Let Stop end a diagnosis, but never in the middle of an import, a message or a clean-up."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

_BURST_SECONDS = 1.0
"""Presses that follow one another this closely count as one."""


class StopButton:
    """Within `taken_over`, a press is only noted, except in the parts that are `interruptible`."""

    def __init__(self) -> None:
        self.was_pressed = False
        self._is_waiting = self._is_open = False
        self._raised_at = -_BURST_SECONDS

    @contextlib.contextmanager
    def taken_over(self) -> Iterator[StopButton]:
        # A handler that was set from C cannot be put back.
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) in (None, signal.SIG_IGN):
            yield self
            return
        before = signal.signal(signal.SIGINT, self._on_press)
        try:
            yield self
        finally:
            signal.signal(signal.SIGINT, before)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            self._is_open = True
            self.pass_on()
            yield
        finally:
            self._is_open = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For a part of an interruptible one. On another thread, no press arrives anyway."""
        is_main = threading.current_thread() is threading.main_thread()
        was_open = self._is_open
        if is_main:
            self._is_open = False
        try:
            yield
        finally:
            if is_main:
                self._is_open = was_open
        self.pass_on()

    def pass_on(self) -> None:
        """Repeat a press that had to wait. During a re-run, that one's own handler gets it."""
        if self._is_waiting and self._is_open:
            self._is_waiting = False
            signal.raise_signal(signal.SIGINT)

    def _on_press(self, number: int, frame: FrameType | None) -> None:
        self.was_pressed = True
        if isinstance(sys.exception(), KeyboardInterrupt):  # an earlier one is being dealt with
            self._raised_at = time.monotonic()
        if time.monotonic() - self._raised_at < _BURST_SECONDS:
            return
        if not self._is_open or _must_finish(frame):
            self._is_waiting = True
            return
        self._raised_at = time.monotonic()
        raise KeyboardInterrupt


def _must_finish(frame: FrameType | None) -> bool:
    """Half an import may never work again, and a finalizer would print the interrupt and go on."""
    if frame is not None and frame.f_code.co_filename.endswith(("weakref.py", "_weakrefset.py")):
        return True
    while frame is not None:
        if frame.f_code.co_name in ("_find_and_load", "__del__"):
            return True
        frame = frame.f_back
    return False
