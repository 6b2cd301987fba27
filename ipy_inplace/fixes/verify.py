"""Run edited code on a copy, and say what that proves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from ipy_inplace.causes import SharedGradientWrite, SilentWrite, Unnoticed
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.errors import is_in_place_message
from ipy_inplace.diagnosis.fingerprint import MatchLevel
from ipy_inplace.diagnosis.observer import Faults
from ipy_inplace.diagnosis.reproduce import Reproducer, Reproduction
from ipy_inplace.fixes import compare
from ipy_inplace.fixes.compare import Noise
from ipy_inplace.fixes.joined import first_differences, gains_gradients
from ipy_inplace.fixes.own_gradients import OwnGradients
from ipy_inplace.fixes.recording import Gradients, Recording
from ipy_inplace.fixes.reference import LossWithoutGrad, SavesAsTheyWere
from ipy_inplace.line_changes import line_changes
from ipy_inplace.observe.progress import Coverage, Line, Lines
from ipy_inplace.records import Comparison, Declined, Differences, GradientError, OutOfTime, Raised
from ipy_inplace.run.execution import Edits
from ipy_inplace.run.runner import Run, Runner
from ipy_inplace.sandbox import OUT_OF_MEMORY

# Saved-tensor hooks do not reach what these keep.
_BEYOND_HOOKS = [SilentWrite(r) for r in (Unnoticed.HOOKS, Unnoticed.CTX, Unnoticed.CHECKPOINT)]


@dataclass
class Trial:
    """One run of the code, with or without edits."""

    recording: Recording
    faults: list[Fault]
    error: Raised | None
    """Any other error that ended the run."""
    edits_ran: bool = True
    edits_raised: bool = False


class Verifier:
    """Compares trials of one program with its reference."""

    def __init__(self, runner: Runner, reproduction: Reproduction, is_large: bool) -> None:
        self.runner, self.reproduction = runner, reproduction
        self.stopped_by: Declined | OutOfTime | None = None
        """How the latest run that gave nothing ended."""
        self.until_step = False
        """Stop before the optimizer's step, which would need copies of weights and state."""
        self._is_large = is_large
        self._faults = reproduction.diagnosis.faults
        self._eager = any(fault.cause == SilentWrite(Unnoticed.NUMPY) for fault in self._faults)

    @property
    def can_verify(self) -> bool:
        """A second backward has a reference only to measure by: keeping the graph is no cure."""
        return self._faults[0].finding.kind in ("saved", "silent") and self.reference is not None

    @property
    def is_out_of_memory(self) -> bool:
        return isinstance(self.stopped_by, Declined) and self.stopped_by.reason == OUT_OF_MEMORY

    @cached_property
    def reference(self) -> Trial | None:
        """The unchanged code, with backward reading each tensor as it was saved."""
        has_one = self._faults[0].finding.kind in ("saved", "silent", "twice")
        if not has_one or any(fault.cause in _BEYOND_HOOKS for fault in self._faults):
            return None
        trial = self._reference_run()
        if trial is None and self.is_out_of_memory:
            self.until_step, self.stopped_by = True, None
            trial = self._reference_run()
        return trial

    @cached_property
    def noise(self) -> Noise:
        """Measured only once a comparison has failed without it."""
        again = self.reference and self._reference_run()
        if not self.reference or not again:
            return compare.QUIET
        return Noise.between(self.reference.recording, again.recording)

    @cached_property
    def loss_as_written(self) -> list[torch.Tensor] | None:
        """For a refused write: the next loss, computed without autograd."""
        if self._faults[0].finding.kind not in ("leaf", "view", "unsupported"):
            return None
        loss = LossWithoutGrad(self.reproduction.backward_calls)
        return self.runner.run(self.reproduction.program, observers=[loss])[loss]

    def _reference_run(self) -> Trial | None:
        calls = self.reproduction.backward_calls
        saves = SavesAsTheyWere(self._eager, keeps_graphs=self._faults[0].finding.kind == "twice")
        gradients = Gradients(calls, None, self._is_large, self.until_step)
        own = [OwnGradients()] if self._faults[0].cause == SharedGradientWrite() else []
        run = self.runner.run(
            self.reproduction.program, observers=[gradients, saves, *own], may_end_early=True
        )
        if (recording := self._recording(run, gradients)) is None:
            return None
        if not run[saves]:
            self._eager = True
            return self._reference_run()
        passed = len(recording.after_backward) == len(recording.losses)
        error = run.ending if isinstance(run.ending, Raised) else None
        return Trial(recording, [], error) if passed and recording.backward_calls >= calls else None

    def _recording(self, run: Run, gradients: Gradients) -> Recording | None:
        if isinstance(run.ending, (Declined, OutOfTime)):
            self.stopped_by = run.ending
        recording = run[gradients]
        if recording and run.ended_early:
            is_past = recording.backward_calls >= max(self.reproduction.backward_calls, 1)
            return recording if is_past else None
        return recording

    def run(self, edits: Edits) -> Trial | None:
        """None if the run was declined or out of time."""
        last_call = None
        if reference := self.reference:
            last_call = reference.recording.backward_calls + (not reference.recording.was_stopped)
        calls = self.reproduction.backward_calls
        gradients = Gradients(calls, last_call, self._is_large, self.until_step)
        faults, lines = Faults(self._faults, thorough=False), Lines()
        left_out = dict(self.runner.left_out.reasons)
        run = self.runner.run(
            self.reproduction.program, edits, [gradients, faults, lines], may_end_early=True
        )
        dropped = {k[:2] for k in self.runner.left_out.reasons.keys() - left_out.keys()}
        recording, seen = self._recording(run, gradients), run[faults]
        if recording is None or seen is None:
            if self.is_out_of_memory and not self.until_step and not reference:
                self.until_step, self.stopped_by = True, None
                return self.run(edits)
            return None
        coverage, changes = run[lines] or Coverage(), list(_changed_lines(edits))
        messages = (coverage.raised[line] for c in changes for line in c & coverage.raised.keys())
        was_dropped = any(
            (key, edits[key].original_lines.get(line, 0)) in dropped
            for c in changes
            for key, line in c
        )
        if was_dropped:
            self.runner.left_out.reasons = left_out
        return Trial(
            recording,
            seen.diagnosis.faults,
            run.ending if isinstance(run.ending, Raised) and not seen.fingerprint else None,
            edits_ran=all(change & coverage.ran for change in changes),
            edits_raised=was_dropped or not all(map(is_in_place_message, messages)),
        )

    def runs_on(self, trial: Trial) -> bool:
        """It got past the failure, and any other error is one that the unchanged code meets too."""
        reference = self.reference
        if trial.edits_raised:
            return False
        if trial.error is None:
            is_cut = self._faults[0].finding.kind == "cut"
            return (
                not is_cut
                or bool(trial.faults)
                or gains_gradients(self._as_written, trial.recording)
            )
        return bool(reference and reference.error == trial.error and self.agreement(trial))

    def keeps_forward(self, trial: Trial, baseline: Trial | None) -> bool:
        """Whether the losses are those of `baseline`, or else of the code as written."""
        if baseline:
            ours, theirs = baseline.recording, trial.recording
            if not compare.other_losses(ours, theirs) or self.noise.is_too_large:
                return True
            return not compare.other_losses(ours, theirs, self.noise)
        found = trial.recording.losses[min(self.reproduction.backward_calls, 3) :][:1]
        expected = found and self.loss_as_written
        return not expected or compare.all_close(expected, found[0])

    def agreement(self, trial: Trial) -> Comparison | None:
        """What was found equal, if everything was."""
        reference = self.reference
        if reference is None or trial.faults or trial.error != reference.error:
            return None
        ours, theirs = reference.recording, trial.recording
        return compare.compare(ours, theirs) or compare.compare(ours, theirs, self.noise)

    def proof(self, trial: Trial) -> Comparison | None:
        """The same, if the trial deserves to be called verified."""
        is_sound = self.can_verify and trial.edits_ran and not trial.edits_raised
        agreement = self.agreement(trial) if is_sound else None
        return agreement if agreement and agreement.gradients else None

    @cached_property
    def _as_written(self) -> Recording:
        calls, program = self.reproduction.backward_calls, self.reproduction.program
        gradients = Gradients(calls, None, self._is_large, self.until_step)
        run = self.runner.run(program, observers=[gradients], may_end_early=True)
        return run[gradients] or Recording()

    def differences(self, trial: Trial) -> Differences | None:
        if self._faults[0].finding.kind == "cut":
            return first_differences(self._as_written, trial.recording)
        if self.reference is None:
            return None
        return compare.differences(self.reference.recording, trial.recording, self.noise)

    def gradient_errors(self) -> list[GradientError] | None:
        """How far off the unchanged code's gradients are; None without a reference."""
        reference = self.reference
        trial = reference and self.run({})
        if reference is None or trial is None:
            return None
        return compare.gradient_errors(reference.recording, trial.recording)


def widest_verifier(reproducer: Reproducer) -> Verifier:
    """On the widest program for whose reference there is room, and whose runs are repeatable."""
    for found in reproducer.widest_first():
        verifier = Verifier(reproducer.runner, found, reproducer.is_large)
        is_usable = verifier.reference or verifier.stopped_by is None
        is_repeatable = found is reproducer.best or found.match is MatchLevel.SAME_VALUES
        if is_usable and (is_repeatable or not verifier.noise.is_too_large):
            break
    return verifier


def _changed_lines(edits: Edits) -> Iterator[set[Line]]:
    """For each stretch of new code, the lines of the statements in it."""
    for key, source in edits.items():
        old, new = (s.plain.lines for s in (source.original or source, source))
        for tag, _, _, start, end in line_changes(old, new):
            numbers = range(start + 1, end + 1) if tag != "equal" else ()
            nodes = (source.nodes_on_line.get(number, [])[-1:] for number in numbers)
            statements = [source.statement(node) for found in nodes for node in found]
            spans = (
                (s.lineno, s.lineno if hasattr(s, "body") else s.end_lineno) for s in statements
            )
            if lines := {
                (key, n) for first, last in spans for n in (*range(first, last + 1), *numbers)
            }:
                yield lines
