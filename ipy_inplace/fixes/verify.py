"""Run edited code on a copy, and say what that proves."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import cached_property

from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.diagnose import diagnose
from ipy_inplace.diagnosis.errors import recognise
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.reproduce import Reproduction, rerun_tracker, suspects_in
from ipy_inplace.fixes import compare as comparison
from ipy_inplace.fixes.recording import Recorder, Recording, reading_saves_as_they_were
from ipy_inplace.records import Comparison, GradientError
from ipy_inplace.run.bench import Bench
from ipy_inplace.run.performance import Edited, Performance
from ipy_inplace.run.resuming import LoopBody
from ipy_inplace.sandbox import Declined, Stage

_RUN_ON_SECONDS = 0.5
"""A cell is followed to its end if it gets there this soon, since more faults may lie ahead."""


@dataclass
class Trial:
    recording: Recording
    faults: list[Fault]
    error: str | None
    """The type of any other error that ended the run."""


class Verifier:
    def __init__(self, bench: Bench, reproduction: Reproduction) -> None:
        self.bench, self.reproduction = bench, reproduction
        self._faults = reproduction.diagnosis.faults

    @cached_property
    def reference(self) -> Trial | None:
        """The unchanged code, with backward reading each tensor as it was saved."""
        first = self._faults[0]
        # The hooks do not reach what other hooks, `ctx` or a checkpoint keep.
        if first.finding.kind not in ("saved", "silent"):
            return None
        if any(fault.variant in ("hooks", "ctx", "checkpoint") for fault in self._faults):
            return None
        always = any(fault.finding.kind == "silent" for fault in self._faults)

        def job(stage: Stage, performance: Performance) -> Trial:
            recorder = self._recorder(stage, None)
            with recorder.listening(), reading_saves_as_they_were(always):
                error = performance.perform(stage)
            other = type(error).__name__ if error else None
            return Trial(recorder.finish(self.bench.namespace), [], other)

        with contextlib.suppress(Declined):
            trial = self.bench.run(self.reproduction.plan, job)
            passed = len(trial.recording.after_backward) == len(trial.recording.losses)
            if passed and trial.recording.backward_calls >= self.reproduction.backward_calls:
                return trial
        return None

    def _recorder(self, stage: Stage, last_call: int | None) -> Recorder:
        is_endless = isinstance(self.reproduction.plan, LoopBody)
        patience = 0 if is_endless else _RUN_ON_SECONDS
        return Recorder(self.reproduction.backward_calls, last_call, patience, stage.stop)

    def run(self, edited: Edited) -> Trial:
        bench, reference = self.bench, self.reference
        last_call = None
        if reference:
            last_call = reference.recording.backward_calls + (not reference.recording.was_stopped)

        def job(stage: Stage, performance: Performance) -> Trial:
            recorder = self._recorder(stage, last_call)
            tracker = rerun_tracker(suspects_in(self._faults), bench.sources)
            with recorder.listening(), tracker.track(bench.cell, values=True):
                error = performance.perform(stage)
            recognised = recognise(error)
            failure = Failure(recognised) if recognised else None
            where = bench.sources, bench.namespace, bench.cell
            faults = diagnose(failure, *where, tracker, "reproduced", with_trace=False).faults
            other = type(error).__name__ if error and not failure else None
            return Trial(recorder.finish(bench.namespace), faults, other)

        return bench.run(self.reproduction.plan, job, edited)

    def runs_on(self, trial: Trial) -> bool:
        """It got past the failure, and any other error is one that the unchanged code meets too."""
        reference = self.reference
        if trial.error is None:
            reached = len(reference.recording.at_end) if reference else 0
            return len(trial.recording.at_end) >= reached or bool(trial.faults)
        return bool(reference and reference.error == trial.error and self.agreement(trial))

    def proof(self, trial: Trial) -> Comparison | None:
        """What was found equal, if the trial deserves to be called verified."""
        agreement = self.agreement(trial)
        return agreement if agreement and agreement.gradients else None

    def agreement(self, trial: Trial) -> Comparison | None:
        reference = self.reference
        if reference is None or trial.faults or trial.error != reference.error:
            return None
        return comparison.compare(reference.recording, trial.recording)

    def gradient_errors(self) -> list[GradientError] | None:
        """How far off the unchanged code's gradients are; None without a reference."""
        if self.reference is None:
            return None
        return comparison.gradient_errors(self.reference.recording, self.run({}).recording)
