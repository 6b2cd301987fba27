"""One pass of a re-run: its guards, its deadline, and the ways out of it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from threading import get_ident
from typing import Any, NoReturn

from ipy_inplace.sandbox import unwinding
from ipy_inplace.sandbox.journal import Journal
from ipy_inplace.sandbox.membership import current, install_audit_hook
from ipy_inplace.sandbox.outcomes import Declined, OutOfTime
from ipy_inplace.sandbox.unwinding import Abort
from ipy_inplace.source.ownership import is_library, is_ours

# A signal also wakes `sleep` and locks. This one is ignored by default, so a late one is harmless.
_WAKE_SIGNAL = getattr(signal, "SIGURG", None)
_REPEAT_SECONDS = 0.25
_GRACE_SECONDS = 20.0
_DELICATE = {
    function.__code__
    for function in (
        threading.Thread.start,
        threading.Condition.__enter__,
        threading.Condition.__exit__,
    )
}


class Control:
    """One pass through a job. Made on the thread that runs it."""

    def __init__(self, started: float, seconds: float) -> None:
        self.started = started
        self.deadline = started + seconds
        self.journal = Journal()
        self.notes: list[str] = []
        self.ending: BaseException | None = None
        self.replacements: dict[int, Any] = {}
        """By the id of each diverted function, so that `from os import remove` is diverted too."""
        self.listeners: dict[str, Callable[..., object]] = {}
        """What to call at each of Python's audit events, on the threads of the re-run."""
        self.interruptible = False
        """Outside an attempt an interrupt is only noted, unless this holds and it is repeated."""
        self.is_over = False
        self._thread = get_ident()
        self._attempting = self._stopping = self._has_signal = False
        self._lock = threading.Lock()
        self._alarm = threading.Lock()

    def divert(self, target: Any, attribute: str, replacement: Callable[..., Any]) -> None:
        """Turn the re-run's calls into `replacement(original, ...)`, if the attribute exists."""
        original = getattr(target, attribute, None)
        if original is None:
            return

        @functools.wraps(original, updated=())
        def diverted(*args: Any, **kwargs: Any) -> Any:
            control = current()
            if control is self:
                return replacement(original, *args, **kwargs)
            # A library that an earlier re-run imported may have kept this function.
            function = control.replacements.get(id(original), original) if control else original
            return function(*args, **kwargs)

        self.journal.set(target, attribute, diverted)
        self.replacements[id(original)] = diverted

    def mute(self, target: Any, *attributes: str) -> None:
        for attribute in attributes:
            self.divert(target, attribute, lambda *args, **kwargs: None)

    def refuse(self, target: Any, *attributes: str, reason: str) -> None:
        for attribute in attributes:
            self.divert(target, attribute, lambda *args, **kwargs: self.decline(reason))

    def listen(self, event: str, listener: Callable[..., object]) -> None:
        install_audit_hook()
        self.listeners[event] = listener

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def decline(self, reason: str, variable: str | None = None) -> NoReturn:
        frames = reversed(unwinding.user_frames()) if self._attempting else ()
        stack = tuple((f.f_code, f.f_lasti) for f in frames if not is_ours(f.f_code.co_filename))
        self.end(Declined(reason, stack, variable))

    def end(self, ending: BaseException) -> NoReturn:
        """Leave the job, from any of its threads. The first reason given stands."""
        self.ending = self.ending or ending
        self._abort()

    def stop(self) -> NoReturn:
        self._stopping = True
        self._abort()

    def check(self) -> None:
        """Leave the job if there is a reason to."""
        if time.monotonic() >= self.deadline:
            self.ending = self.ending or OutOfTime()
        if self.ending:
            raise Abort

    def attempt(self, code: Callable[[], object]) -> BaseException | None:
        self.check()
        raised = self.run_guarded(code)
        if isinstance(raised, KeyboardInterrupt):
            self.ending = raised
        if self.ending:
            raise Abort
        return None if self._stopping else raised

    def run_guarded(self, code: Callable[[], object]) -> BaseException | None:
        """Call `code` where it can be aborted, and return what it raised."""
        # An abort that strikes while a handler is left can leave its exception marked as being
        # handled. A generator has a mark of its own, which ends with it.
        with contextlib.closing(self._guarded(code)) as outcome:
            return next(outcome)

    def _guarded(self, code: Callable[[], object]) -> Generator[BaseException | None, None, None]:
        tracer, raised = sys.gettrace(), None
        self._stopping = False
        try:
            try:
                self._attempting = True
                unwinding.enter(code)
            finally:
                self._attempting = False
                with self._lock:  # an abort that is on its way arrives here at the latest
                    pass
        except BaseException as error:
            raised, self._attempting = error, False
        unwinding.doomed.pop(self._thread, None)
        if sys.gettrace() is not tracer:
            sys.settrace(tracer)
        try:
            yield raised
        finally:
            del raised  # its traceback holds this frame

    def _abort(self) -> NoReturn:
        if get_ident() != self._thread or self._attempting:
            unwinding.doomed.setdefault(get_ident(), True)
        self._wake_watchdog()
        raise Abort

    def _wake_watchdog(self) -> None:
        # A bare lock, since an Event can deadlock when it is set from a signal handler.
        with contextlib.suppress(RuntimeError):
            self._alarm.release()

    @contextlib.contextmanager
    def watching(self, on_progress: Callable[[float], None] | None) -> Iterator[None]:
        """Take over interrupts and keep the deadline."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                self._handle(stack, signal.SIGINT, self._on_interrupt)
                self._has_signal = self._handle(stack, _WAKE_SIGNAL, self._on_wake)
            # In the caller's context, which tells the kernel under which cell to show progress.
            watchdog = threading.Thread(
                target=contextvars.copy_context().run,
                args=(self._watch, on_progress),
                name="ipy_inplace watchdog",
                daemon=True,
            )
            watchdog.start()
            try:
                yield
            finally:
                self.is_over = True
                self._wake_watchdog()
                watchdog.join()

    @staticmethod
    def _handle(stack: contextlib.ExitStack, number: int | None, handler: Any) -> bool:
        if number is None or signal.getsignal(number) is None:  # set from C: cannot be put back
            return False
        stack.callback(signal.signal, number, signal.signal(number, handler))
        return True

    def _on_interrupt(self, *details: object) -> None:
        is_repeated = isinstance(self.ending, KeyboardInterrupt)
        self.ending = KeyboardInterrupt()
        if self._attempting:
            self._wake_watchdog()
            if is_repeated or not _must_finish():
                self._abort()
        elif self.interruptible and is_repeated:
            self.interruptible = False
            raise Abort

    def _on_wake(self, *details: object) -> None:
        if not self._attempting or not (self.ending or self._stopping):
            return
        if time.monotonic() > self.deadline + _GRACE_SECONDS or not _must_finish():
            unwinding.doomed.setdefault(self._thread, True)
            raise Abort

    def _watch(self, on_progress: Callable[[float], None] | None) -> None:
        next_progress = max(self.started + 1, time.monotonic())
        next_abort = 0.0
        while not self.is_over:
            now = time.monotonic()
            with self._lock:
                if self._attempting and now >= self.deadline and not self._stopping:
                    self.ending = self.ending or OutOfTime()
                if not self._attempting or not (self.ending or self._stopping):
                    next_abort = 0.0
                elif self._thread in unwinding.doomed and not next_abort:
                    next_abort = now + _REPEAT_SECONDS  # it is on its way out: let it clean up
                elif now >= next_abort:
                    next_abort = now + _REPEAT_SECONDS
                    self._abort_from_outside()
            if on_progress and now >= next_progress:
                next_progress = now + 1
                with contextlib.suppress(Exception):  # the deadline matters more than the display
                    on_progress(now - self.started)
            self._alarm.acquire(timeout=0.05)

    def _abort_from_outside(self) -> None:
        if self._has_signal and _WAKE_SIGNAL:
            signal.pthread_kill(self._thread, _WAKE_SIGNAL)
        else:
            unwinding.doomed.setdefault(self._thread, True)
            unwinding.abort_thread(self._thread)


def _must_finish() -> bool:
    """Stopped halfway, an import may never work again, and a lock would stay held."""
    return any(
        code in _DELICATE or (code.co_name == "<module>" and is_library(code.co_filename))
        for code in (frame.f_code for frame in unwinding.user_frames())
    )
