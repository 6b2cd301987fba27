"""The sentences on a fix: what was compared, what it changes, or why there is none."""

from __future__ import annotations

from ipy_inplace.display.notes import counted, listing
from ipy_inplace.records import Comparison, Declined, Differences, OutOfTime, quoted

NOT_RUN = "It was not run."
NO_REFERENCE = "The fixed code runs on. There is no reference gradient to compare this kind with."
SAME_FORWARD = (
    "The fixed code runs on, with the loss of the code as written. There is no reference gradient "
    "to compare this kind with."
)
ALL_ZERO = "The fixed code runs on, but all gradients are zero or NaN, which proves nothing."
TOO_NOISY = "The fixed code runs on. Two runs of the same code differ too much to compare it."
DIFFERS = "The fixed code runs on. Its gradients differ from those of the code as written."
FURTHER = "The fixed code runs on, further than any reference gradient could be computed."
OTHER_FORWARD = "It changes what the forward pass computes."


def verified(proof: Comparison) -> str:
    few = {1: "the gradient equals", 2: "both gradients equal"}
    gradients = few.get(proof.gradients, f"all {proof.gradients} gradients equal")
    steps = "in one step" if proof.steps == 1 else f"over {proof.steps} steps"
    return (
        f"Same forward values and effects, and {gradients} the reference {steps} "
        f"(largest difference: {proof.largest_difference:.2g})."
    )


def measured(differences: Differences) -> str | None:
    """How a run differs from the code as written."""
    parts = []
    if differences.losses:
        parts.append(f"another loss at {listing(differences.losses)}")
    for names, what in (
        (differences.lost, "no gradient for"),
        (differences.gained, "a new gradient for"),
        (differences.changed, "another gradient for"),
        (differences.effects, "other values in"),
    ):
        if names:
            parts.append(f"{what} {listing([*map(quoted, names)])}")
    return f"Measured on a copy: {'; '.join(parts)}." if parts else None


def no_fix(tried: int, ending: Declined | OutOfTime | None, has_magics: bool) -> str:
    if isinstance(ending, OutOfTime):
        more = "; `%inplace replay --budget 120` allows more" if has_magics else ""
        return f"No fix could be checked in time{more}."
    if isinstance(ending, Declined):
        where = f" at {ending.site.label}" if ending.site else ""
        return f"No fix could be checked, since the re-run stopped{where}: {ending.reason}."
    if tried:
        return f"No fix was found: {counted(tried, 'edit')} failed or changed the result."
    return "No fix was found: none of the known edits fits this code."
