"""Run one program as written and with edits, and hand the results to the judge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final

from ipy_inplace.core.causes import MissingPath, SharedGradientWrite, SilentWrite, Unnoticed
from ipy_inplace.core.judgement import Judgement, Outcome
from ipy_inplace.core.outcomes import Declined, MatchLevel, OutOfTime, Raised, Refusal
from ipy_inplace.core.records import GradientError
from ipy_inplace.observe.observer import Observer
from ipy_inplace.observe.progress import Lines
from ipy_inplace.reproduce.reproducer import Reproducer, Reproduction
from ipy_inplace.reproduce.sighting import Faults
from ipy_inplace.run.execution import Edits
from ipy_inplace.run.runner import Run, Runner
from ipy_inplace.verify import compare
from ipy_inplace.verify.as_written import LossWithoutGrad, SavesAsTheyWere
from ipy_inplace.verify.compare import QUIET, Noise
from ipy_inplace.verify.judge import judge
from ipy_inplace.verify.own_gradients import OwnGradients
from ipy_inplace.verify.recording import Gradients, Recording
from ipy_inplace.verify.runs import Observed, Reference, Trial

# Saved-tensor hooks do not reach what these keep.
_BEYOND_HOOKS = [SilentWrite(r) for r in (Unnoticed.HOOKS, Unnoticed.CTX, Unnoticed.CHECKPOINT)]


class Bench:
    """A program with its reference. Making a bench runs the program, to get that reference."""

    def __init__(self, runner: Runner, reproduction: Reproduction, is_large: bool) -> None:
        self.runner, self.reproduction = runner, reproduction
        self.stopped_by: Declined | OutOfTime | None = None
        """How the latest run that gave nothing ended."""
        self._is_large = is_large
        self._faults = reproduction.diagnosis.faults
        self._cause = self._faults[0].cause
        self._until_step = False
        """Stop before the optimizer's step, which would need copies of weights and state."""
        self._copies_early = any(f.cause == SilentWrite(Unnoticed.NUMPY) for f in self._faults)
        self._noise: Noise | None = None
        self.reference: Final = self._make_reference()

    def try_edits(self, edits: Edits) -> Trial | None:
        """Run the program with the edits. Return None if that was declined or out of time."""
        last_call = None
        if reference := self.reference.run:
            last_call = reference.recording.backward_calls + (not reference.recording.was_stopped)
        faults, left_out = Faults(self._faults, thorough=False), self.runner.left_out
        before = dict(left_out.reasons)
        run, observed = self._observe(edits, last_call, [faults])
        seen = run[faults]
        if observed is None or seen is None:
            return self.try_edits(edits) if not reference and self._saves_memory() else None
        has_left_out_edit = left_out.takes_edit(edits, since=before)
        if has_left_out_edit:
            left_out.reasons = before
        if seen.fingerprint:
            observed = replace(observed, error=None)
        return Trial(edits, observed, seen.diagnosis.faults, has_left_out_edit)

    def judge(self, trial: Trial) -> Judgement:
        """Judge a trial. If it differs, judge it again with an allowance for noise."""
        judgement = judge(self.reference, trial)
        if judgement.outcome in (Outcome.DIFFERS, Outcome.FURTHER) or not judgement.keeps_losses:
            return judge(self.reference, trial, self.measure_noise())
        return judgement

    def measure_noise(self) -> Noise:
        """Return how far two runs of the reference are apart. The first call takes a run."""
        if self._noise is None:
            first = self.reference.run
            second = first and self._run_as_saved()
            self._noise = QUIET
            if first and second:
                self._noise = Noise.between(first.recording, second.recording)
        return self._noise

    def gradient_errors(self) -> list[GradientError]:
        """Return how far off the gradients of the unchanged code are, if there is a reference."""
        reference = self.reference.run
        trial = self.try_edits({}) if reference else None
        if reference is None or trial is None:
            return []
        return compare.gradient_errors(reference.recording, trial.run.recording)

    def _make_reference(self) -> Reference:
        cause, program = self._cause, self.reproduction.program
        reference = Reference(cause, self.reproduction.backward_calls)
        if cause.has_save and not any(fault.cause in _BEYOND_HOOKS for fault in self._faults):
            run = self._run_as_saved()
            if run is None and self._saves_memory():
                run = self._run_as_saved()
            return replace(reference, run=run)
        if cause.runs_without_grad:
            loss = LossWithoutGrad(reference.failing_call)
            return replace(reference, loss=self.runner.run(program, observers=[loss])[loss])
        if isinstance(cause, MissingPath):
            gradients = Gradients(reference.failing_call, None, self._is_large)
            as_it_is = self.runner.run(program, observers=[gradients], may_end_early=True)
            return replace(reference, cut_run=as_it_is[gradients] or Recording())
        return reference

    def _saves_memory(self) -> bool:
        """If the last run was out of memory, have later ones stop early. True if that is new."""
        stop = self.stopped_by
        is_full = isinstance(stop, Declined) and stop.refusal is Refusal.OUT_OF_MEMORY
        if self._until_step or not is_full:
            return False
        self._until_step, self.stopped_by = True, None
        return True

    def _run_as_saved(self) -> Observed | None:
        """Run the unchanged code so that backward reads each tensor as it was when saved."""
        saves = SavesAsTheyWere(self._copies_early, keeps_graphs=not self._cause.spoils_save)
        own = [OwnGradients()] if isinstance(self._cause, SharedGradientWrite) else []
        run, observed = self._observe({}, None, [saves, *own])
        if observed is None:
            return None
        if not run[saves]:
            self._copies_early = True
            return self._run_as_saved()
        recording = observed.recording
        has_passed = len(recording.after_backward) == len(recording.losses)
        is_far = recording.backward_calls >= self.reproduction.backward_calls
        return observed if has_passed and is_far else None

    def _observe(
        self, edits: Edits, last_call: int | None, others: Sequence[Observer[Any]]
    ) -> tuple[Run, Observed | None]:
        program, calls = self.reproduction.program, self.reproduction.backward_calls
        gradients, lines = Gradients(calls, last_call, self._is_large, self._until_step), Lines()
        run = self.runner.run(program, edits, [gradients, lines, *others], may_end_early=True)
        if isinstance(run.ending, (Declined, OutOfTime)):
            self.stopped_by = run.ending
        recording, coverage = run[gradients], run[lines]
        if recording is None or coverage is None:
            return run, None
        if run.ended_early and recording.backward_calls < max(calls, 1):
            return run, None
        error = run.ending if isinstance(run.ending, Raised) else None
        return run, Observed(recording, coverage, error)


def widest_bench(reproducer: Reproducer) -> Bench:
    """Return a bench for the widest program that has room for a reference and is repeatable."""
    for found in reproducer.widest_first():
        bench = Bench(reproducer.runner, found, reproducer.is_large)
        is_usable = bench.reference.run or bench.stopped_by is None
        is_repeatable = found is reproducer.best or found.match is MatchLevel.SAME_VALUES
        if is_usable and (is_repeatable or not bench.measure_noise().is_too_large):
            break
    return bench
