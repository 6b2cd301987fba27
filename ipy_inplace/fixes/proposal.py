"""A fix in the making, its rank, and whether it is fit to be shown."""

from __future__ import annotations

from dataclasses import dataclass, field

from ipy_inplace.core.judgement import Judgement, Outcome, Sight
from ipy_inplace.core.remedies import Action, Alteration
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.fixes.context import Candidate
from ipy_inplace.source.text import Source
from ipy_inplace.verify.runs import Reference, Trial

UNEQUAL = (Outcome.DIFFERS, Outcome.FURTHER, Outcome.TOO_NOISY)


@dataclass(frozen=True)
class Proposal:
    """Candidates applied one after another, each for a fault that the ones before it left."""

    steps: tuple[Candidate, ...] = ()
    edited: dict[str, Source] = field(default_factory=dict)
    judgement: Judgement | None = None
    """None if it was not run."""
    uncovered: tuple[Fault, ...] = ()
    """The faults that showed on the way, and that owe nothing to its edits."""
    drifts: bool = False
    """The forward pass is not that of the code as written, although no edit meant to change it."""
    needed_setup: bool = False
    """It was tried on a program that also builds the model, since only that reached the edits."""

    @property
    def actions(self) -> list[Action]:
        return [action for step in self.steps for action in step.actions]

    @property
    def changes_training(self) -> bool:
        return any(step.changes_training for step in self.steps)

    @property
    def is_verified(self) -> bool:
        return self.judgement is not None and self.judgement.outcome is Outcome.VERIFIED

    @property
    def loses_write(self) -> bool:
        is_lost = self.judgement is not None and self.judgement.lost_write is not None
        return is_lost and not self.ends_write

    @property
    def ends_write(self) -> bool:
        """Whether the write was never meant to run."""
        return any(action.remedy is Alteration.TRAIN_MODE for action in self.actions)

    @property
    def leads(self) -> bool:
        """Whether it mends a cause that a verified fix would only hide."""
        is_other = not (self.is_verified or self.loses_write)
        return is_other and any(step.is_root_cause for step in self.steps)

    @property
    def can_be_bettered(self) -> bool:
        judgement, last = self.judgement, self.steps[-1]
        cuts_more = last.keeps_first_step and judgement and judgement.changes_first_step
        return self.drifts or last.leaves_other_arm or bool(cuts_more)

    @property
    def is_floor(self) -> bool:
        return any(step.is_floor for step in self.steps)

    def is_detour_to(self, other: Proposal) -> bool:
        """Whether it ends in an edit of a kind that needs none of its earlier ones."""
        is_same_kind = other.steps[0].action.remedy is self.steps[-1].action.remedy
        return self.changes_training and is_same_kind and len(other.steps) == 1 < len(self.steps)

    @property
    def rank(self) -> tuple[object, ...]:
        """The rules come cheapest first, so only a much longer fix loses its place."""
        proof = self.is_floor, not self.leads, not self.is_verified
        return *proof, self.can_be_bettered, len(self.steps) // 3


def may_be_offered(
    proposal: Proposal, trial: Trial, judgement: Judgement, reference: Reference
) -> bool:
    """Whether a proposal that runs without a fault is fit to be shown as a fix."""
    if judgement.takes_foreign_loss or judgement.starves:
        return False
    if trial.unrun_callers and any(step.in_helper for step in proposal.steps):
        return False
    needs_reference = any(step.needs_reference for step in proposal.steps)
    if not reference.can_verify:
        return not needs_reference
    if lost := judgement.lost_write:  # only a read that did not happen leaves it in doubt
        return proposal.ends_write or lost.sight in (Sight.LEFT_OUT, Sight.BRANCH)
    if judgement.outcome not in UNEQUAL or proposal.changes_training:
        return True
    if judgement.outcome is Outcome.TOO_NOISY and reference.cause.is_about_order:
        return True  # each step still gets its gradients, and from no further loss
    return judgement.outcome is not Outcome.DIFFERS and not needs_reference
