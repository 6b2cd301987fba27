"""The sentences on a fix: what was compared, what it changes, or why there is none."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ipy_inplace.core.judgement import Differences, Judgement, Outcome, Sight
from ipy_inplace.core.outcomes import Declined, OutOfTime
from ipy_inplace.core.records import Comparison
from ipy_inplace.display.wording import endings
from ipy_inplace.display.wording.prose import counted, listing, quoted

OTHER_FORWARD = "It changes what the forward pass computes."

_MOST_TRIED = 3
_NO_REFERENCE = "There is no reference gradient to compare this kind with."
_MENDED = "The fixed code runs on, and the check that found the fault no longer finds it."
_UNPROVEN = {
    Outcome.MENDED: f"{_MENDED} {_NO_REFERENCE}",
    Outcome.MENDED_ALIKE: f"{_MENDED} The losses and gradients are as they were.",
    Outcome.NO_REFERENCE: f"The fixed code runs on. {_NO_REFERENCE}",
    Outcome.SAME_LOSS: "The fixed code runs on, with the loss of the code as written. "
    + _NO_REFERENCE,
    Outcome.SAME_AS_KEPT_GRAPH: "The fixed code runs on, with the gradients of keeping the first "
    "graph.",
    Outcome.DIFFERS: "The fixed code runs on, with other results than the code as written.",
    Outcome.TOO_NOISY: "The fixed code runs on. Two runs of the same code differ too much to "
    "compare it.",
    Outcome.FURTHER: "The fixed code runs on, further than any reference gradient could be "
    "computed.",
    Outcome.NOT_FOLLOWED: "The gradients are equal, but not all that the edit changes could be "
    "followed.",
    Outcome.NOT_REACHED: "The gradients are equal as far as it ran, but the edit bears on "
    "{places}, which did not run on the copy.",
    Outcome.OTHER_LAST_PASS: "The gradients are equal, but the loop now ends on another pass. That "
    "matters if you use its variables after it.",
    Outcome.ALL_ZERO: "The fixed code runs on, but all gradients are zero or NaN, which proves "
    "nothing.",
}


_SIGHTS = {
    Sight.READ: "{reader} now reads {name} without the write at {write}",
    Sight.EARLY: "{reader} now reads {name} after the write at {write}, and no longer before it",
    Sight.LEFT_OUT: "{reader}, which was left out of the re-run, could read {name} without the "
    "write at {write}",
    Sight.BRANCH: "{reader}, which did not run on the copy, could read {name} without the write at "
    "{write}",
    Sight.OUTLIVES: "{name} outlives the step without the write at {write}",
    Sight.OLDER: "{name} is older than the step, and no longer gets the write at {write}",
    Sight.HANDED_OUT: "{name} shares its memory with code outside torch, which no longer sees the "
    "write at {write} as it did",
}


def check(judgement: Judgement | None, changes_training: bool = False) -> str:
    """Say what was run and compared, for code that has run without a fault."""
    if judgement is None:
        return "It was not run."
    if judgement.comparison:
        return _verified(judgement.comparison)
    if lost := judgement.lost_write:
        name = quoted(lost.name) if lost.name else "a tensor"
        sight = _SIGHTS[lost.sight].format(name=name, write=lost.write, reader=lost.reader)
        return f"The gradients are equal as far as it ran, but {sight}."
    said = _UNPROVEN[judgement.outcome].format(places=listing(judgement.places))
    if judgement.outcome is Outcome.SAME_AS_KEPT_GRAPH and not changes_training:
        return f"{said} That is right only if the graph was meant to be used twice."
    return said


def _verified(proof: Comparison) -> str:
    few = {1: "the gradient equals", 2: "both gradients equal"}
    gradients = few.get(proof.gradients, f"all {proof.gradients} gradients equal")
    steps = "in one step" if proof.steps == 1 else f"over {proof.steps} steps"
    return (
        f"Same forward values and effects, and {gradients} the reference {steps} "
        f"(largest difference: {proof.largest_difference:.2g})."
    )


def measured(differences: Differences) -> list[str]:
    """Return a sentence on how a run differs from the code as written, if it does."""
    parts = []
    if differences.losses:
        parts.append(f"another loss at {listing(differences.losses)}")
    if differences.reads:
        parts.append(f"other values are read at {listing(differences.reads)}")
    for names, what in (
        (differences.lost, "no gradient for"),
        (differences.gained, "a new gradient for"),
        (differences.changed, "another gradient for"),
        (differences.effects, "other values in"),
    ):
        if names:
            shown = (re.sub(r"^\w+:", "", name) for name in names)  # less the function of a local
            parts.append(f"{what} {listing([*map(quoted, shown)])}")
    return [f"Measured on a copy: {'; '.join(parts)}."] if parts else []


def no_fix(
    tried: Sequence[str], ending: Declined | OutOfTime | None, budget: float, has_magics: bool
) -> str:
    if isinstance(ending, OutOfTime):
        more = f"; {endings.more_time('replay', budget)} allows more" if has_magics else ""
        return f"No fix could be checked in time{more}."
    if isinstance(ending, Declined):
        return f"No fix could be checked, since the re-run {endings.stopped(ending)}."
    if tried:
        shown = "; ".join(title[0].lower() + title[1:] for title in tried[:_MOST_TRIED])
        more = f"; and {counted(rest, 'other edit')}" if (rest := len(tried[_MOST_TRIED:])) else ""
        return f"No fix was found. These failed on a copy, or changed the result: {shown}{more}."
    return "No fix was found: none of the known edits fits this code."
