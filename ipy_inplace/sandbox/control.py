"""One pass of a re-run: its guards, its deadline, and the ways out of it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator
from threading import get_ident
from typing import Any, NoReturn

from ipy_inplace.core.journal import Journal
from ipy_inplace.core.outcomes import Deviation, Reason, Refusal
from ipy_inplace.observe import lines
from ipy_inplace.sandbox import unwinding
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.outcomes import OutOfTimeError, RefusedError
from ipy_inplace.sandbox.packages import Packages, Trust, callers, package_of
from ipy_inplace.sandbox.unwinding import Abort
from ipy_inplace.source.ownership import is_library, is_ours

# A signal also wakes `sleep` and locks. This one is ignored by default, so a late one is harmless.
_WAKE_SIGNAL = getattr(signal, "SIGURG", None)
_REPEAT_SECONDS = 0.25
WATCHDOG = "ipy_inplace watchdog"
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

    def __init__(self, started: float, seconds: float, packages: Packages) -> None:
        self.packages = packages
        self.started = started
        self.deadline = started + seconds
        self.journal = Journal()
        self.deviations: set[Deviation] = set()
        self.ending: BaseException | None = None
        self.replacements: dict[int, Any] = {}
        """By the id of each diverted function, so that `from os import remove` is diverted too."""
        self.swapped_packages: set[str] = set()
        self.on_audit_event: Callable[[str, tuple[Any, ...]], object] | None = None
        self.on_first_call: lines.CallListener | None = None
        self.interruptible = False
        """Outside an attempt an interrupt is only noted, unless this holds and it is repeated."""
        self.stops_at_refusal = self.was_refused = False
        """Whether a refusal acts as `stop` does, and whether one has."""
        self._thread = get_ident()
        self._attempting = self._stopping = self._has_signal = self._is_over = False
        self._lock = threading.Lock()
        self._alarm = threading.Lock()

    def divert(
        self,
        target: Any,
        attribute: str,
        replacement: Callable[..., Any],
        journal: Journal | None = None,
    ) -> None:
        """Turn the re-run's calls into `replacement(original, ...)`, if the attribute exists.

        One that refers to copies goes into their `journal`, so that it does not keep them alive.
        """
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

        (journal or self.journal).set(target, attribute, diverted)
        if journal is None:
            self.replacements[id(original)] = diverted

    def mute(self, target: Any, *attributes: str) -> None:
        for attribute in attributes:
            self.divert(target, attribute, lambda *args, **kwargs: None)

    def forbid(self, target: Any, *attributes: str, refusal: Refusal) -> None:
        def call(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.refuse(Reason(refusal, name if refusal is Refusal.OTHER_CALL else None))
            return original(*args, **kwargs)

        for attribute in attributes:
            name = f"{getattr(target, '__name__', '')}.{attribute}"
            self.divert(target, attribute, functools.partial(call, name))

    def refuse(self, reason: Reason, package: str | None = None) -> None:
        """End the re-run, unless the user has allowed `package`, or one that is calling."""
        frames = unwinding.user_frames()
        involved = [*map(package_of, callers(frames)[::-1]), *filter(None, [package])]
        if self.packages.allowed.isdisjoint(involved):
            if self.stops_at_refusal:
                self.was_refused = True
                self.stop()
            own = [frame for frame in frames[::-1] if not is_ours(frame.f_code.co_filename)]
            stack = tuple((frame.f_code, frame.f_lasti) for frame in own if self._attempting)
            outermost = next((name for name in involved if name != "torch"), None)
            self.end(RefusedError(reason, stack, package or outermost))

    def is_vouched_for(self, package: str) -> bool:
        """Whether a listed package is using `package` to compute, as pandas uses Arrow."""
        others = (name for name in callers(unwinding.user_frames()) if package_of(name) != package)
        trusts = (trust for trust in map(self.packages.trust, others) if trust is not Trust.BASE)
        return next(trusts, None) is Trust.LISTED

    def give_up(self, reason: Reason) -> NoReturn:
        """End the re-run for a reason that neither a line nor a package is to blame for."""
        self.end(RefusedError(reason))

    def end(self, ending: BaseException) -> NoReturn:
        """Leave the job, from any of its threads. The first reason given stands."""
        self.ending = self.ending or ending
        self._abort()

    def stop(self) -> NoReturn:
        """End the current `attempt`, from inside it. That then returns None."""
        self._stopping = True
        self._abort()

    def check(self) -> None:
        """Leave the job if there is a reason to."""
        if time.monotonic() >= self.deadline:
            self.ending = self.ending or OutOfTimeError()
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
                unwinding.enter(code, self.on_first_call)
            finally:
                self._attempting = False
                with self._lock:  # an abort that is on its way arrives here at the latest
                    pass
        except BaseException as error:
            raised, self._attempting = error, False
        unwinding.doomed.pop(self._thread, None)
        lines.stop_listening()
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

    def keep_watch(self, on_progress: Callable[[float], None] | None) -> None:
        """Take over interrupts and keep the deadline, until the journal is undone."""
        if threading.current_thread() is threading.main_thread():
            self._handle(signal.SIGINT, self._on_interrupt)
            self._has_signal = self._handle(_WAKE_SIGNAL, self._on_wake)
        # In the caller's context, which tells the kernel under which cell to show progress.
        watch = functools.partial(contextvars.copy_context().run, self._watch, on_progress)
        watchdog = threading.Thread(target=watch, name=WATCHDOG, daemon=True)
        watchdog.start()
        self.journal.on_undo(watchdog.join)
        self.journal.on_undo(self._wake_watchdog)
        self.journal.on_undo(setattr, self, "_is_over", True)

    def _handle(self, number: int | None, handler: Any) -> bool:
        if number is None or signal.getsignal(number) is None:  # set from C: cannot be put back
            return False
        self.journal.on_undo(signal.signal, number, signal.signal(number, handler))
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
        while not self._is_over:
            now = time.monotonic()
            with self._lock:
                if self._attempting and now >= self.deadline and not self._stopping:
                    self.ending = self.ending or OutOfTimeError()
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
