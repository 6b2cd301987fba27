"""The sentences of `%inplace check`."""

from __future__ import annotations

from collections.abc import Sequence

from ipy_inplace.display.notes import listing
from ipy_inplace.records import Declined, Edit, Finding, OutOfTime, Raised, quoted

OFFER = "The error is gone. `%inplace check` tells whether your edit kept the gradients."
NO_FAILURE = (
    "There is nothing to check yet. `%inplace check` needs a cell that has failed with an in-place "
    "error since the extension was loaded: run the failing code, edit it, run it again, and then "
    "check."
)
DIFFERS = "It runs, but its gradients or effects are not those of the code that failed."
MAY_DIFFER = "The report's own fix changes the training too, so this may be what you want."
SAME_AS_KEPT_GRAPH = (
    "It runs, with the gradients of keeping the old graph. That proves little: the graph was "
    "probably not meant to be used twice."
)
PARTLY_RUN = (
    "The gradients are equal as far as it ran, but some edited lines did not run on the copy."
)
HEADLINES = {
    "verified": "Your edit keeps the gradients",
    "differs": "Your edit does not compute what the failing code meant to",
    "runs": "Your edit runs, but could not be verified",
    "untested": "Your edit could not be checked",
}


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


def still_fails(finding: Finding) -> str:
    line = finding.culprit or finding.written
    where = f", from {quoted(line.split()[1] or line.label)}" if line else ""
    return f"On a copy, the edited code still has a fault{where}."


def other_error(error: Raised) -> str:
    return f"On a copy, it ends in {quoted(f'{error.kind}: {error.message}'[:160])}."


def not_compared(ending: Declined | OutOfTime | None) -> str:
    if isinstance(ending, OutOfTime):
        return "The time ran out; `%inplace check --budget 120` allows more."
    if isinstance(ending, Declined):
        where = f" at {ending.site.label}" if ending.site else ""
        allow = f" `%inplace check --allow {ending.package}` lets it go on." * bool(ending.package)
        return f"The re-run stopped{where}: {ending.reason}.{allow}"
    return "On a copy, the old code no longer fails as it did, so there is nothing to compare with."
