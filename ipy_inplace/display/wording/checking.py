"""The sentences of `%inplace check`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ipy_inplace.core.judgement import Judgement, Outcome
from ipy_inplace.core.outcomes import Declined, OutOfTime
from ipy_inplace.core.records import Edit, Fix
from ipy_inplace.display.wording import endings, verdicts
from ipy_inplace.display.wording.prose import listing, quoted
from ipy_inplace.source.hunks import Hunk

_OFFER = "`%inplace check` tells whether your edit kept the gradients."
NO_FAILURE = (
    "There is nothing to check yet. `%inplace check` needs a cell that has failed with an in-place "
    "error since the extension was loaded: run the failing code, edit it, run it again, and then "
    "check."
)
MAY_DIFFER = "The report's own fix changes the training too, so this may be what you want."
CUTS_OLD_GRAPH = (
    "It cuts off a graph that an earlier backward has used. The first loss is the same, and no "
    "parameter has lost its gradient."
)
_DIFFERS = "It runs, but its gradients or effects are not those of the code that failed."
_OUTCOMES = {
    Outcome.DIFFERS: _DIFFERS,
    Outcome.FURTHER: _DIFFERS,
    Outcome.STILL_CUT: "It runs, but was not seen to mend the gradients.",
    Outcome.EDIT_FAILS: "On a copy, an edited line raised an error, or had to be left out.",
    Outcome.SAME_AS_KEPT_GRAPH: "It runs, with the gradients of keeping the old graph. That proves "
    "little: the graph was probably not meant to be used twice.",
}
_HEADLINES = {
    "verified": "Your edit keeps the gradients",
    "differs": "Your edit does not compute what the failing code meant to",
    "runs": "Your edit runs, but could not be verified",
    "untested": "Your edit could not be checked",
}


def offer_of_check(was_looked_for: bool) -> str:
    """A fault that raises nothing is gone only if the cell was checked again."""
    if was_looked_for:
        return f"The error is gone. {_OFFER}"
    return f"Without `%%gradcheck`, the fault was not looked for again. {_OFFER}"


def headline(fix: Fix) -> str:
    if fix.changes_training:
        return "Your edit changes the gradients, as the usual cure for this error does"
    return _HEADLINES[fix.verdict]


def left_aside(hunks: Iterable[Hunk]) -> str | None:
    labels = [*dict.fromkeys(hunk.label for hunk in hunks)]
    return f"Not compared: your other changes, at {listing(labels)}." if labels else None


def offer(own: Fix, offered: Sequence[Fix]) -> str | None:
    if own.verdict != "differs" or not offered or offered[0].verdict != "verified":
        return None
    return "`%inplace apply` puts the report's verified fix in the place of your edit."


def old_code(holders: Sequence[str]) -> str | None:
    if not holders:
        return None
    verb, them = ("has", "it") if len(holders) == 1 else ("have", "them")
    return (
        f"{listing([*map(quoted, holders)])} still {verb} the old code, and not the edit that was "
        f"checked. Build {them} again from the new code before you train on; save trained weights "
        "first."
    )


def no_edit(label: str) -> str:
    return (
        f"No edit has been seen since {label} failed. Run the cells that you have edited, or save "
        "the file, and check again."
    )


def title(edits: Sequence[Edit]) -> str:
    return f"Your edit of {listing([*dict.fromkeys(edit.label for edit in edits)])}"


def same_as_fix(number: int) -> str:
    return (
        f"It has the gradients and effects of the report's fix {number}, which changes the "
        "training on purpose."
    )


def check(judgement: Judgement) -> str:
    """Say what was run and compared."""
    if fault := judgement.fault:
        line = fault.blamed
        where = f", from {quoted(line.split()[1] or line.label)}" if line else ""
        return f"On a copy, the edited code still has a fault{where}."
    if judgement.error and judgement.outcome is Outcome.RAISES:
        return f"On a copy, it ends in {endings.error(judgement.error)}."
    return _OUTCOMES.get(judgement.outcome) or verdicts.check(judgement)


def not_compared(ending: Declined | OutOfTime | None, budget: float) -> str:
    if isinstance(ending, OutOfTime):
        return f"The time ran out; {endings.more_time('check', budget)} allows more."
    if isinstance(ending, Declined):
        allow = f" `%inplace check --allow {ending.package}` lets it go on."
        return f"The re-run {endings.stopped(ending)}.{allow if ending.package else ''}"
    return "On a copy, the old code no longer fails as it did, so there is nothing to compare with."
