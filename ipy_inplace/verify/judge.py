"""The one place that decides whether edited code may be called verified."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import replace
from functools import partial

from ipy_inplace.core.judgement import Differences, Judgement, Outcome
from ipy_inplace.verify import compare, reach
from ipy_inplace.verify.alignment import Alignment, Statement
from ipy_inplace.verify.compare import QUIET, Noise
from ipy_inplace.verify.lost_writes import WriteFollower
from ipy_inplace.verify.mending import mending
from ipy_inplace.verify.pairing import Pairing
from ipy_inplace.verify.recording import Recording
from ipy_inplace.verify.runs import Observed, Reference, Trial
from ipy_inplace.verify.starving import starves
from ipy_inplace.verify.tolerance import all_close
from ipy_inplace.verify.values import check_reads, other_final_values


def judge(reference: Reference, trial: Trial, noise: Noise = QUIET) -> Judgement:
    """Compare a trial with the reference. This runs no code of the user's, and changes nothing.

    `noise` is how far two runs of the reference are apart, if that has been measured.
    """
    if reference.run:
        is_same: bool | None = has_same_losses(reference.run, trial.run, noise)
    else:
        is_same = _keeps_forward(reference, trial)
    judgement = partial(Judgement, keeps_forward=is_same is not False, error=trial.run.error)
    if trial.run.error and trial.run.error != (reference.run and reference.run.error):
        return judgement(Outcome.RAISES)
    if reach.has_failed_edit(trial):
        return judgement(Outcome.EDIT_FAILS)
    if trial.faults:
        return judgement(Outcome.STILL_FAILS, fault=trial.faults[0].finding)
    found = trial.run.recording
    if reference.as_it_is is not None:
        outcome, differences = mending(reference, found)
        return judgement(
            outcome, differences=differences, starves=starves(reference.as_it_is, found)
        )
    if reference.run is None:
        return judgement(Outcome.SAME_LOSS if is_same else Outcome.NO_REFERENCE)

    expected = reference.run.recording
    judgement = partial(judgement, takes_foreign_loss=compare.takes_foreign_loss(expected, found))
    ends_alike = trial.run.error == reference.run.error
    # Once the passes of a loop come in another order, its variables end on another one.
    displaced = reach.loop_variables(trial) if expected.turns != found.turns else {}
    found = _without_state(found, displaced)
    comparison = compare.compare(expected, found, noise) if ends_alike else None
    if comparison is None:
        judgement = partial(
            judgement,
            starves=starves(expected, found),
            changes_first_step=compare.changes_first_step(expected, found, noise),
        )
    if comparison is None and noise.is_too_large:
        return judgement(Outcome.TOO_NOISY)
    if comparison is None:
        is_further = reference.run.error and found.backward_calls > expected.backward_calls
        outcome = Outcome.FURTHER if is_further else Outcome.DIFFERS
        return judgement(outcome, differences=compare.differences(expected, found, noise))
    if not reference.can_verify:
        return judgement(Outcome.SAME_AS_KEPT_GRAPH)
    if doubt := _doubt(reference.run, reference.unseen_write, trial, noise):
        return doubt
    if any(displaced.values()):
        return judgement(Outcome.OTHER_LAST_PASS)
    if not comparison.gradients:
        return judgement(Outcome.ALL_ZERO)
    return judgement(Outcome.VERIFIED, comparison=comparison)


def _without_state(recording: Recording, names: Container[str]) -> Recording:
    def root(path: str) -> str:
        return re.split(r"[.\[]", path)[0].rpartition(":")[2]

    state = {path: values for path, values in recording.state.items() if root(path) not in names}
    return replace(recording, state=state)


def _doubt(
    reference: Observed, unseen_write: Statement | None, trial: Trial, noise: Noise
) -> Judgement | None:
    """Return what speaks against a trial whose losses and gradients equal the reference's."""
    ours, theirs, alignment = reference.operations, trial.run.operations, Alignment(trial.edits)
    pairing = Pairing(ours, theirs, alignment)
    if reference.recording.turns != trial.run.recording.turns:
        pairing.follow_turns(ours, theirs)
    writes = WriteFollower(ours, theirs, pairing)
    values = check_reads(ours, theirs, pairing, noise)
    if values.other_reads:
        return Judgement(Outcome.DIFFERS, differences=Differences(reads=values.other_reads))
    if writes.lost:
        return Judgement(Outcome.LOSES_WRITE, lost_write=writes.lost)
    if names := other_final_values(ours, theirs, writes.same_storages, noise):
        effects = tuple(filter(None, names))
        return Judgement(Outcome.DIFFERS, differences=Differences(effects=effects))
    unreached = [
        *reach.unreached_edits(trial),
        *reach.unreached_originals(reference, trial),
        *reach.unrun_readers(trial),
        *reach.relying_callers(ours, writes.redirected, trial.unrun_callers),
    ]
    if unreached:
        return Judgement(Outcome.NOT_REACHED, places=tuple(dict.fromkeys(unreached)))
    is_unseen = unseen_write and (
        alignment.is_edited(unseen_write) or alignment.is_moved(unseen_write)
    )
    if is_unseen or values.unknown_reads or not (ours.is_whole and theirs.is_whole):
        return Judgement(Outcome.NOT_FOLLOWED)
    return None


def has_same_losses(first: Observed, second: Observed, noise: Noise) -> bool:
    """Whether no loss was seen to differ, as far as both runs got."""
    return noise.is_too_large or not compare.other_losses(first.recording, second.recording, noise)


def _keeps_forward(reference: Reference, trial: Trial) -> bool | None:
    """Whether the forward pass around a refused write is as written; None if that is unknown."""
    expected, calls = reference.forward, reference.failing_call
    loss = trial.run.recording.loss_after(calls)
    if expected is None or loss is None:
        return None
    ours, theirs = (
        each.until_backward(calls) for each in (expected.operations, trial.run.operations)
    )
    pairing = Pairing(ours, theirs, Alignment(trial.edits))
    is_read_alike = not check_reads(ours, theirs, pairing, QUIET).other_reads
    has_every_write = WriteFollower(ours, theirs, pairing).lost is None
    return is_read_alike and has_every_write and all_close(expected.loss, loss)
