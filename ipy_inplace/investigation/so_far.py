"""Report findings while a run still goes on, since a long job may be killed before its end."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from ipy_inplace.checks.suite import Checks
from ipy_inplace.checks.tools.frames import running_locals
from ipy_inplace.diagnosis.diagnose import diagnose, folded
from ipy_inplace.display.wording.findings import explained
from ipy_inplace.observe.events import Backward, Listener, Step
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.report import Report
from ipy_inplace.source.index import SourceIndex

_FIRST_LOOK = 10.0
"""Seconds of training. Each further look comes after twice as long, so they cost little."""
_FEWEST_CALLS = 5
"""Some faults show only as a pattern over several steps."""


class FindingsSoFar(Listener):
    """Looks when a check has news, and now and then for the faults that only a conclusion shows."""

    def __init__(
        self,
        tracker: Tracker,
        checks: Checks,
        namespace: Mapping[str, object],
        tell: Callable[[Report], None],
    ) -> None:
        self._tracker, self._checks, self._namespace, self._tell = tracker, checks, namespace, tell
        self._started: float | None = None
        self._wait = _FIRST_LOOK
        self._known_news: set[object] = set()
        self._told: set[object] = set()

    def before_backward(self, backward: Backward) -> None:
        now = time.monotonic()
        self._started = self._started or now
        is_due = now > self._started + self._wait and backward.number > _FEWEST_CALLS
        if is_due and not backward.is_nested:
            self._wait = 2 * (now - self._started)
            self._look()

    def after_step(self, step: Step) -> None:
        if self._news() - self._known_news:
            self._look()
            self._known_news |= self._news()

    def _news(self) -> set[object]:
        return {*self._checks.faulty, *([Tracker] if self._tracker.has_faults else [])}

    def _look(self) -> None:
        variables = {**self._namespace}
        for scope in running_locals():
            variables |= scope
        sources = SourceIndex((), self._namespace)
        try:
            seen = self._tracker, self._checks
            found = diagnose(None, sources, variables, None, *seen, "observed", with_trace=False)
        finally:
            sources.close()
        for finding in folded(found.faults):
            key = finding.cause.family, finding.blamed and finding.blamed.place
            if key not in self._told and not finding.cause.is_minor:
                self._told.add(key)
                self._tell(Report(findings=(explained(finding),)))
