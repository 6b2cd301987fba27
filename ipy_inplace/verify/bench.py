"""Run one program as written and with edits, and hand the results to the judge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final

from ipy_inplace.core.causes import SharedGradientWrite, SilentWrite, Unnoticed
from ipy_inplace.core.judgement import Judgement, Outcome
from ipy_inplace.core.outcomes import Declined, MatchLevel, OutOfTime, Raised, Refusal
from ipy_inplace.core.records import GradientError
from ipy_inplace.observe.observer import Observer
from ipy_inplace.observe.progress import Lines
from ipy_inplace.reproduce.reproducer import Reproducer
from ipy_inplace.reproduce.reproduction import Reproduction
from ipy_inplace.reproduce.sighting import Faults
from ipy_inplace.run.execution import NO_EDITS, Edits
from ipy_inplace.run.runner import Run, Runner
from ipy_inplace.verify import compare, reach
from ipy_inplace.verify.alignment import Alignment, Statement
from ipy_inplace.verify.as_written import LossWithoutGrad, SavesAsTheyWere
from ipy_inplace.verify.compare import QUIET, Noise
from ipy_inplace.verify.entropy import SameEntropy
from ipy_inplace.verify.following import FollowMemory
from ipy_inplace.verify.judge import judge
from ipy_inplace.verify.own_gradients import OwnGradients
from ipy_inplace.verify.recording import Gradients, Recording
from ipy_inplace.verify.routing import Routing
from ipy_inplace.verify.runs import Forward, Observed, Reference, Trial
from ipy_inplace.verify.stopping import End, Window

# Saved-tensor hooks do not reach what these keep.
_BEYOND_HOOKS = [SilentWrite(r) for r in (Unnoticed.HOOKS, Unnoticed.CTX, Unnoticed.CHECKPOINT)]


class Bench:
    """A program with its reference. Making a bench runs the program, to get that reference."""

    def __init__(
        self, runner: Runner, reproduction: Reproduction, window: Window, planned: Edits = NO_EDITS
    ) -> None:
        """The reference notes the values that the statements under `planned` edits compute.

        A rule's edit changes only what written tensors hold, which it notes in any case.
        """
        self.runner, self.reproduction = runner, reproduction
        self.stopped_by: Declined | OutOfTime | None = None
        """How the latest run that gave nothing ended."""
        self.has_stopped_a_run = False
        """Whether a wider window would show more."""
        self._faults = reproduction.diagnosis.faults
        self._cause = self._faults[0].cause
        self.window = window._replace(by_turn=self._cause.is_about_order)
        self._planned, self._entropy = planned, SameEntropy()
        self._end: End | None = None
        self._until_step = False
        """Stop before the optimizer's step, which would need copies of weights and state."""
        self._through_numpy = [f for f in self._faults if f.cause == SilentWrite(Unnoticed.NUMPY)]
        self._copies_early = bool(self._through_numpy)
        self._noise: Noise | None = None
        started = runner.budget.elapsed
        self.reference: Final = self._make_reference()
        self.seconds = runner.budget.elapsed - started
        """How long the reference took, or else the latest trial."""
        if run := self.reference.run:
            # If the reference came to its own end, one more call shows that a trial goes further.
            self._end = run.recording.end or End(run.recording.backward_calls + 1, False)

    def try_edits(self, edits: Edits) -> Trial | None:
        """Run the program with the edits. Return None if that was declined or out of time."""
        faults, left_out = Faults(self._faults, thorough=False), self.runner.left_out
        before = dict(left_out.reasons)
        started = self.runner.budget.elapsed
        run, observed = self._observe(edits, [faults])
        if self.reference.run is None:
            self.seconds = self.runner.budget.elapsed - started
        seen = run[faults]
        if observed is None or seen is None:
            may_retry = self.reference.run is None and self._saves_memory()
            return self.try_edits(edits) if may_retry else None
        has_left_out_edit = left_out.takes_edit(edits, since=before)
        if has_left_out_edit:
            left_out.reasons = before
        return Trial(
            edits,
            replace(observed, error=None) if seen.fingerprint else observed,
            seen.diagnosis.faults,
            left_out.lines_in(edits.values()),
            reach.unrun_callers(edits, observed.coverage, self.runner.sources),
            has_left_out_edit,
        )

    def judge(self, trial: Trial) -> Judgement:
        """Judge a trial, and make the further runs that a doubt calls for."""
        noise = QUIET
        judgement = judge(self.reference, trial, noise)
        if judgement.outcome in (Outcome.DIFFERS, Outcome.FURTHER) or not judgement.keeps_forward:
            noise = self.measure_noise()
            judgement = judge(self.reference, trial, noise)
        if judgement.lost_write and judgement.lost_write.may_be_graph:
            # A graph that holds only copies keeps no storage alive.
            _, again = self._observe(trial.edits, [SavesAsTheyWere(eager=True)], collects=True)
            if again:
                run = replace(trial.run, operations=again.operations)
                judgement = judge(self.reference, replace(trial, run=run), noise)
        return judgement

    def routing(self, edits: Edits) -> Routing | None:
        """Return the routing table of the edited code, made to get past its faults."""
        run = self.reference.run
        if edits:
            _, run = self._observe(edits, [SavesAsTheyWere(keeps_graphs=True)])
        return run.recording.routing if run else None

    def measure_noise(self) -> Noise:
        """Return how far two runs of the reference are apart. The first call takes a run."""
        if self._noise is None:
            first = self.reference.run
            second = first and self._run_as_saved()
            self._noise = QUIET
            if first and second:
                self._noise = Noise.between(first, second)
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
            return replace(reference, run=run, unseen_write=self._write_through_numpy())
        if cause.runs_without_grad:
            return replace(reference, forward=self._forward_without_grad())
        if cause.has_one_line:
            gradients = Gradients(reference.failing_call, None, self.window)
            faults = Faults(self._faults, thorough=False)
            observers: list[Observer[Any]] = [self._entropy, gradients, faults]
            plain = self.runner.run(program, observers=observers, may_end_early=True)
            found = seen.diagnosis.faults if (seen := plain[faults]) else []
            shows_fault = any(fault.cause.family is cause.family for fault in found)
            recording = plain[gradients] or Recording()
            self.has_stopped_a_run = recording.end is not None
            return replace(reference, as_it_is=recording, shows_fault=shows_fault)
        return reference

    def _forward_without_grad(self) -> Forward | None:
        loss = LossWithoutGrad(self.reproduction.backward_calls)
        memory = FollowMemory(Alignment(self._planned))
        run = self.runner.run(self.reproduction.program, observers=[self._entropy, loss, memory])
        roots, operations = run[loss], run[memory]
        return None if roots is None or operations is None else Forward(roots, operations)

    def _write_through_numpy(self) -> Statement | None:
        sources = self.runner.sources
        site = next((f.finding.written for f in self._through_numpy if f.finding.written), None)
        if site is None or (node := sources.node(site)) is None:
            return None
        return Alignment(NO_EDITS).statement(sources.source_of(site), node, in_trial=False)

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
        run, observed = self._observe(None, [saves, *own])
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
        self, edits: Edits | None, others: Sequence[Observer[Any]], collects: bool = False
    ) -> tuple[Run, Observed | None]:
        """Make a trial with `edits`, or with None a run for the reference."""
        program, calls = self.reproduction.program, self.reproduction.backward_calls
        gradients, lines = Gradients(calls, self._end, self.window, self._until_step), Lines()
        memory = FollowMemory(
            Alignment(self._planned if edits is None else edits),
            exports_write=bool(self._through_numpy),
            coverage=None if edits is None else lines,
            collects=collects,
        )
        observers: list[Observer[Any]] = [self._entropy, gradients, lines, *others, memory]
        run = self.runner.run(program, edits or NO_EDITS, observers, may_end_early=True)
        if isinstance(run.ending, (Declined, OutOfTime)):
            self.stopped_by = run.ending
        recording, coverage, operations = run[gradients], run[lines], run[memory]
        if recording is None or coverage is None or operations is None:
            return run, None
        if run.ended_early and recording.backward_calls < max(calls, 1):
            return run, None
        self.has_stopped_a_run |= recording.end is not None
        error = run.ending if isinstance(run.ending, Raised) else None
        return run, Observed(recording, coverage, operations, error)


def widest_bench(reproducer: Reproducer) -> Bench:
    """Return a bench for the widest program that has room for a reference and is repeatable."""
    for found in reproducer.widest_first():
        bench = Bench(reproducer.runner, found, Window())
        is_usable = bench.reference.run or bench.stopped_by is None
        is_repeatable = found is reproducer.best or found.match is MatchLevel.SAME_VALUES
        if is_usable and (is_repeatable or not bench.measure_noise().is_too_large):
            break
    return bench
