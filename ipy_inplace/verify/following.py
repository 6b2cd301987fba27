"""The observer that follows memory through a run."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.observe.progress import Lines
from ipy_inplace.verify.alignment import Alignment
from ipy_inplace.verify.glimpses import Glimpses
from ipy_inplace.verify.operations import OperationRecorder, Operations


class FollowMemory(Observer[Operations]):
    """Records a run's operations and, in a trial, what code that did not run might have read.

    It has to be a run's last observer, so that the others have let go of what they hold.
    """

    def __init__(
        self,
        alignment: Alignment,
        exports_write: bool = False,
        coverage: Lines | None = None,
        collects: bool = False,
    ) -> None:
        """Only a trial has a `coverage`. With `collects`, garbage is freed before the end."""
        self._alignment, self._exports_write = alignment, exports_write
        self._coverage, self._collects = coverage, collects

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        in_trial = self._coverage is not None
        recorder = OperationRecorder(live, self._alignment, in_trial, self._exports_write)
        glimpses = Glimpses(live, recorder) if in_trial else None
        watching = glimpses.watching() if glimpses else contextlib.nullcontext()
        with live.tracker.stream.listening(recorder), watching:
            yield
        # Only now: a run that is cut short has no result, and must leave nothing held.
        self._parts = recorder, glimpses

    def result(self, live: LiveRun, error: BaseException | None) -> Operations:
        recorder, glimpses = self._parts
        del self._parts
        if self._collects:
            gc.collect()
        operations = recorder.finish(live)
        if glimpses and self._coverage:
            operations.glimpses = glimpses.finish(self._coverage.result(live, error))
        return operations
