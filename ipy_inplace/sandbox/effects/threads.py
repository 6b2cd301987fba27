"""The threads that a re-run starts: guarded like it, and ended with it."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from typing import Any

from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.sandbox import unwinding
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.membership import member_of

_JOIN_SECONDS = 2.0
_SLICE_SECONDS = 0.02


class Threads:
    """Makes each new thread a member of the re-run, and keeps it from waiting for older ones."""

    def __init__(self, control: Control) -> None:
        self.guard: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        """Entered on each new thread, since torch's modes belong to one thread."""
        self._control = control
        self._threads: list[threading.Thread] = []
        self._running: set[int] = set()
        self._unfinished: set[threading.Thread] = set()
        self._executors: dict[ThreadPoolExecutor, ThreadPoolExecutor] = {}
        self._pools: list[ThreadPool] = []
        self._waiting: dict[int, threading.Condition] = {}
        self._lock = threading.Lock()
        # Not an Event: a thread that is aborted while it waits on one can leave it locked.
        self._is_ending = self._has_ended = False

    def install(self) -> None:
        self._control.divert(threading.Thread, "start", self._start)
        self._control.divert(threading.Condition, "wait", self._wait)
        self._control.divert(ThreadPoolExecutor, "submit", self._on_stand_in)
        self._control.divert(ThreadPoolExecutor, "shutdown", self._on_stand_in)
        self._control.divert(time, "sleep", self._sleep)
        self._control.divert(threading.Thread, "join", self._join)
        self._control.divert(ThreadPool, "__init__", self._make_pool)

    def end(self) -> None:
        self._is_ending = True
        while self._pools:  # its threads wait in native code, where no abort reaches them
            self._pools.pop().terminate()
        for executor in set(self._executors.values()):
            executor.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._has_ended = True
            for ident in self._running:
                unwinding.doomed[ident] = True
                unwinding.abort_thread(ident)
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                self._wake_waiters()
                thread.join(_SLICE_SECONDS)
        with self._lock:
            # These are blocked in native code. When it returns, they run no line of the user's.
            for ident in self._running:
                unwinding.doomed[ident] = False
                unwinding.abort_thread(ident)
        self._threads.clear()
        self._executors.clear()

    def _wake_waiters(self) -> None:
        for condition in list(self._waiting.values()):
            if condition.acquire(timeout=_SLICE_SECONDS):
                condition.notify_all()
                condition.release()

    def _start(self, original: Any, thread: threading.Thread) -> None:
        run = thread.run

        def run_as_member() -> None:
            with member_of(self._control), contextlib.suppress(BaseException):
                try:
                    with self._lock:
                        if self._has_ended:
                            return
                        self._running.add(threading.get_ident())
                    with self.guard:
                        unwinding.enter(run, self._control.on_first_call)
                finally:
                    self._leave()
                    self._unfinished.discard(thread)

        if thread.ident is None:
            thread.daemon = True  # one that never wakes must not keep the process alive
            thread.run = run_as_member  # type: ignore[method-assign]
            self._threads.append(thread)
            self._unfinished.add(thread)
        original(thread)

    def _make_pool(self, original: Any, pool: ThreadPool, *args: Any, **kwargs: Any) -> None:
        original(pool, *args, **kwargs)
        self._pools.append(pool)

    def _join(self, original: Any, thread: threading.Thread, timeout: float | None = None) -> None:
        """No budget ends a wait while the run is being cleared away, as in a finalizer."""
        original(thread, _SLICE_SECONDS if self._is_ending else timeout)

    def _leave(self) -> None:
        ident = threading.get_ident()
        while ident in self._running:
            with contextlib.suppress(unwinding.Abort), self._lock:
                self._running.discard(ident)
        unwinding.doomed.pop(ident, None)

    def _wait(self, original: Any, condition: threading.Condition, timeout: Any = None) -> Any:
        if not self._unfinished:  # an older thread never hears of the copy
            if timeout is None:
                self._control.refuse(Reason(Refusal.OLD_THREAD))
            else:
                timeout = 0
        ident = threading.get_ident()
        try:
            self._waiting[ident] = condition
            return original(condition, timeout)
        finally:
            self._waiting.pop(ident, None)

    def _sleep(self, original: Any, seconds: float) -> None:
        """In slices, since a sleeping thread notices no abort; alone, there is no need to wait."""
        seconds = seconds if self._unfinished else 0
        until = time.monotonic() + seconds
        original(min(seconds, _SLICE_SECONDS))
        while (left := until - time.monotonic()) > 0:
            original(min(left, _SLICE_SECONDS))

    def _on_stand_in(self, original: Any, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A library may keep its pool beyond the re-run, so another one does the work."""
        if executor not in self._executors:
            fields = vars(executor)
            start = fields.get("_initializer"), fields.get("_initargs", ())
            stand_in = ThreadPoolExecutor(fields["_max_workers"], "", *start)
            self._executors |= {executor: stand_in, stand_in: stand_in}
        return original(self._executors[executor], *args, **kwargs)
