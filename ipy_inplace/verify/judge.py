"""The one place that decides whether edited code may be called verified."""

from __future__ import annotations

from functools import partial

from ipy_inplace.core.judgement import Judgement, Outcome
from ipy_inplace.verify import compare, reach
from ipy_inplace.verify.compare import QUIET, Noise
from ipy_inplace.verify.joined import first_differences, gains_gradients
from ipy_inplace.verify.runs import Observed, Reference, Trial


def judge(reference: Reference, trial: Trial, noise: Noise = QUIET) -> Judgement:
    """Compare a trial with the reference. This runs no code of the user's, and changes nothing.

    `noise` is how far two runs of the reference are apart, if that has been measured.
    """
    judgement = partial(
        Judgement, keeps_losses=_keeps_losses(reference, trial, noise), error=trial.run.error
    )
    if trial.run.error and trial.run.error != (reference.run and reference.run.error):
        return judgement(Outcome.RAISES)
    if reach.has_failed_edit(trial):
        return judgement(Outcome.EDIT_FAILS)
    if trial.faults:
        return judgement(Outcome.STILL_FAILS, fault=trial.faults[0].finding)
    found = trial.run.recording
    if reference.cut_run is not None:
        if not gains_gradients(reference.cut_run, found):
            return judgement(Outcome.STILL_CUT)
        differences = first_differences(reference.cut_run, found)
        return judgement(Outcome.NO_REFERENCE, differences=differences)
    if reference.run is None:
        is_same = _keeps_refused_loss(reference, trial)
        return judgement(Outcome.SAME_LOSS if is_same else Outcome.NO_REFERENCE)

    expected = reference.run.recording
    judgement = partial(judgement, takes_foreign_loss=compare.takes_foreign_loss(expected, found))
    ends_alike = trial.run.error == reference.run.error
    comparison = compare.compare(expected, found, noise) if ends_alike else None
    if comparison is None:
        differences = compare.differences(expected, found, noise)
        if noise.is_too_large:
            return judgement(Outcome.TOO_NOISY)
        is_further = reference.run.error and found.backward_calls > expected.backward_calls
        return judgement(
            Outcome.FURTHER if is_further else Outcome.DIFFERS, differences=differences
        )
    if not reference.can_verify:
        return judgement(Outcome.SAME_AS_KEPT_GRAPH)
    if unreached := reach.unreached_edits(trial):
        return judgement(Outcome.NOT_REACHED, places=tuple(unreached))
    if not comparison.gradients:
        return judgement(Outcome.ALL_ZERO)
    return judgement(Outcome.VERIFIED, comparison=comparison)


def has_same_losses(first: Observed, second: Observed, noise: Noise) -> bool:
    """Whether no loss was seen to differ, as far as both runs got."""
    return noise.is_too_large or not compare.other_losses(first.recording, second.recording, noise)


def _keeps_losses(reference: Reference, trial: Trial, noise: Noise) -> bool:
    if reference.run:
        return has_same_losses(reference.run, trial.run, noise)
    return _keeps_refused_loss(reference, trial) is not False


def _keeps_refused_loss(reference: Reference, trial: Trial) -> bool | None:
    """Whether the first loss after a refused write is as written; None if either is unknown."""
    found = trial.run.recording.loss_after(reference.failing_call)
    if reference.loss is None or found is None:
        return None
    return compare.all_close(reference.loss, found)
