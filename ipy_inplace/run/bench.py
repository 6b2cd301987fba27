"""The user's session as a re-run sees it, and the one budget that all re-runs share."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.performance import Edited, Performance
from ipy_inplace.run.plans import Plan
from ipy_inplace.sandbox import OutOfTime, Stage, run_on_copy
from ipy_inplace.source.index import SourceIndex

T = TypeVar("T")

_LEAST_SECONDS = 0.05


@dataclass
class Bench:
    namespace: dict[str, Any]
    history: Sequence[CellRun]
    """Up to the cell under study."""
    sources: SourceIndex
    budget: float
    on_progress: Callable[[float], None]
    latest: CellRun | None = None
    """The cell in which the latest re-run ended."""
    copy_seconds: float = 0.0
    _start: float = field(default_factory=time.monotonic)

    @property
    def cell(self) -> int | None:
        return self.history[-1].unit.cell

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float:
        return self.budget - self.elapsed

    def run(
        self,
        plan: Plan,
        job: Callable[[Stage, Performance], T],
        edited: Edited | None = None,
        patience: float | None = None,
    ) -> T:
        """Call `job` on a copy. `patience` is a shorter limit than the budget, less the copying."""
        performance = Performance(plan, edited or {}, self.namespace, self.history, self.sources)
        if self.elapsed > 1:  # many short re-runs add up
            self.on_progress(self.elapsed)
        start, started = time.monotonic(), False

        def on_copy(stage: Stage) -> T:
            nonlocal started
            if not started:
                started, self.copy_seconds = True, time.monotonic() - start
            return job(stage, performance)

        while self.remaining > _LEAST_SECONDS:
            limit = self.remaining if patience is None else patience + 1.5 * self.copy_seconds
            try:
                return run_on_copy(
                    on_copy,
                    namespace=self.namespace,
                    seconds=min(limit, self.remaining),
                    on_progress=lambda _: self.on_progress(self.elapsed),
                    **performance.needs(),
                )
            except OutOfTime:
                if started:
                    raise
                start, self.copy_seconds = time.monotonic(), 3 * limit
            finally:
                self.latest = performance.current
        raise OutOfTime
