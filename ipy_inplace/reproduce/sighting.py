"""The observers that diagnose a re-run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ipy_inplace.checks.suite import Checks
from ipy_inplace.core.causes import SilentWrite, Unnoticed
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import Diagnosis, diagnose
from ipy_inplace.diagnosis.errors import recognise
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.reproduce.fingerprint import FailureFingerprint
from ipy_inplace.torch_api.tensors import unobserved

T = TypeVar("T")


class CheckingObserver(Observer[T]):
    """Runs checks beside a re-run. They refer to its copies, so they are dropped when it ends."""

    @contextlib.contextmanager
    def checking(self, checks: Checks) -> Iterator[None]:
        self.checks = checks
        try:
            with checks.listening():
                yield
        except BaseException:
            del self.checks
            raise

    def conclude(
        self,
        live: LiveRun,
        failure: Failure | None,
        with_trace: bool = True,
        ended_well: bool = True,
    ) -> Diagnosis:
        where = live.sources, live.namespace, live.cell
        seen = live.tracker, vars(self).pop("checks")
        return diagnose(
            failure, *where, *seen, "reproduced", with_trace=with_trace, ended_well=ended_well
        )


@dataclass
class Sighting:
    """The faults of one re-run."""

    diagnosis: Diagnosis
    fingerprint: FailureFingerprint | None
    """Of the in-place error that it ended in, if any."""
    backward_calls: int


class Faults(CheckingObserver[Sighting]):
    """`known` are the faults that are looked for. A `thorough` run also gives the trace."""

    def __init__(
        self,
        known: Sequence[Fault],
        *,
        thorough: bool,
        is_large: bool = False,
        with_gradients: bool = False,
    ) -> None:
        is_silent = any(fault.cause.is_silent for fault in known)
        self._with_gradients = with_gradients or any(
            fault.cause.needs_gradient_checks for fault in known[:1]
        )
        # The checks must see what they saw live, such as which graphs a backward has freed.
        self.needs_values = is_silent or self._with_gradients or (thorough and not is_large)
        self._thorough = thorough
        self._other_families = {f.cause.family for f in known[1:] if f.cause.has_one_line}
        self._other_families -= {fault.cause.family for fault in known[:1]}
        outside = (f.finding for f in known if f.cause == SilentWrite(Unnoticed.NUMPY))
        self._suspects = {finding.saved.place for finding in outside if finding.saved}

    def watch(self, live: LiveRun) -> contextlib.AbstractContextManager[None]:
        sources = live.sources

        def is_suspect(stack: Stack) -> bool:
            site = sources.as_written(sources.site(stack.instructions))
            return site is not None and site.place in self._suspects

        if self._suspects:
            live.tracker.is_suspect = is_suspect
        return self.checking(Checks(live.tracker if self._with_gradients else None))

    def result(self, live: LiveRun, error: BaseException | None) -> Sighting:
        recognised = recognise(error)
        failure = Failure(recognised) if recognised else None
        diagnosis = self.conclude(live, failure, with_trace=self._thorough)
        # A fix is for one fault, and need not also cure a NaN or a leak that the code has anyway.
        diagnosis.faults = [
            fault
            for fault in diagnosis.faults
            if fault.cause.can_be_rerun and fault.cause.family not in self._other_families
        ]
        with unobserved():
            fingerprint = (
                FailureFingerprint.of(failure, live.sources, live.cell) if failure else None
            )
        return Sighting(diagnosis, fingerprint, live.tracker.log.counts["backward"])
