"""The sentences on what was re-run, what was left out, and what stood in the way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ipy_inplace.core.outcomes import (
    Declined,
    Deviation,
    Ending,
    Extent,
    MatchLevel,
    Obstacle,
    OutOfTime,
    Part,
    Raised,
)
from ipy_inplace.core.places import source_label
from ipy_inplace.core.records import Edit, Finding
from ipy_inplace.display.wording import endings
from ipy_inplace.display.wording.causes import snippet
from ipy_inplace.display.wording.prose import counted, listing, quoted

RERUNNING = "Re-running"
TRYING_FIXES = "Trying fixes"
LOOKING_FOR_A_FIX = "Looking for a fix…"
CHECKING_MORE_STEPS = "Checking it on more steps, and looking for others…"
INTERRUPTED = "Interrupted. The re-run was on a copy, which has been dropped."

_OBSTACLES = {
    Obstacle.NOT_RERUN: "Nothing was re-run.",
    Obstacle.UNSEEN: "Tracking does not see cells that ran without it, older threads, "
    "TorchScript, compiled code, C++ or, the first time, NumPy.",
    Obstacle.NO_MATCH: "The re-run did not fail in the same way.",
    Obstacle.OTHER_PATH: "The re-run failed alike, but your run may have taken another way, to "
    "another write.",
    Obstacle.CHANGED_FILE: "A file has changed since it was imported, so its text is not the code "
    "that ran.",
    Obstacle.INTERRUPTED: "The re-run was interrupted.",
}
_PARTS = {
    Part.CELLS: "{}",
    Part.STATEMENT: "{}",
    Part.CALL: "the call of {}",
    Part.BLOCK: "the block at {}",
    Part.LOOP_BODY: "the body of the loop at {}",
    Part.PINNED_LOOP_BODY: "the body of the loop at {}, with the values that it had drawn and "
    "any random branch taken,",
}
_DEVIATIONS = {
    Deviation.NO_WORKERS: "A DataLoader ran without its worker processes.",
    Deviation.ONE_RANK: "Only this rank was re-run: its gradients were compared before any "
    "exchange with others.",
}
_MATCHES = {
    MatchLevel.NONFINITE_ALIKE: "the same variables were non-finite, but the values may differ",
    MatchLevel.SAME_VALUES: "it failed in the same way, with the same values",
    MatchLevel.SAME_GRAPH: "it failed with the same graph, but other values",
    MatchLevel.ALIKE: "it failed with the same operations; sizes, versions or repeats may differ",
}


def progress(doing: str, elapsed: float, budget: float) -> str:
    return f"{doing} on a copy ({elapsed:.0f} s of at most {budget:g} s)…"


def obstacle(what: Obstacle | Ending, budget: float, has_magics: bool) -> str:
    """Say why a line is unknown, and in a notebook which command may help."""
    command = None
    match what:
        case Declined(package=package):
            said = f"The re-run {endings.stopped(what)}."
            if package:
                command = (
                    f"`%inplace replay --allow {package}` lets {quoted(package)} run for real."
                )
        case OutOfTime():
            said = f"The re-run could not reach the failure in {budget:g} s."
            command = f"{endings.more_time('replay', budget)} allows more."
        case Raised():
            said = f"The re-run ended in another error, {endings.error(what)}."
        case Obstacle.NOT_RERUN:
            said, command = _OBSTACLES[what], "`%inplace replay` does that."
        case _:
            said = _OBSTACLES[what if isinstance(what, Obstacle) else Obstacle.NO_MATCH]
    return f"{said} {command}" if command and has_magics else said


def unknown(finding: Finding, reason: str, next_step: str) -> str:
    if finding.cause.has_one_line:
        return f"It is not known which line is to blame. {reason} {next_step}".strip()
    origin = "saved" if finding.cause.has_save else "made"
    sites = (("wrote to", finding.written), (origin, finding.saved))
    missing = " or ".join(verb for verb, site in sites if not site)
    if finding.candidates:
        lines = [f"{snippet(site)} at {site.label}" for site in finding.candidates]
        reason += f" The candidates are {listing(lines)}."
    return f"It is not known which line {missing} it. {reason} {next_step}".strip()


def run_again(cells: Sequence[int | None]) -> str:
    """For cells whose next run will be tracked."""
    earlier = [source_label(cell, None) for cell in cells[:-1]]
    first = f"run {listing(earlier)}, and then " if earlier else ""
    return f"To find out, {first}run the cell again: this time it is tracked as it runs."


def reload_command(modules: Iterable[str | None]) -> str | None:
    names = list(dict.fromkeys(filter(None, modules)))
    calls = "; ".join(f"importlib.reload({name})" for name in names)
    return quoted(f"import importlib, {', '.join(names)}; {calls}") if names else None


def reload(modules: Iterable[str | None]) -> str:
    command = reload_command(modules)
    first = f"Run {command}" if command else "Load the file again"
    return f"{first}, build what it makes anew, and run the code again."


def mended_on_disk(edits: Sequence[Edit]) -> str:
    names = listing([*dict.fromkeys(quoted(edit.label) for edit in edits)])
    return f"The fix is already in {names} on disk, but the kernel still runs the old code."


TRACK_BY_HAND = (
    "Put `%%gradcheck` at the top of the cells from the forward pass on, and run them again."
)


def rerun(extent: Extent, match: MatchLevel, is_silent: bool) -> str:
    outcome = "the same fault showed" if is_silent else _MATCHES[match]
    labels = [*map(quoted, extent.labels)] if extent.part is Part.CALL else extent.labels
    return f"Re-ran {_PARTS[extent.part].format(listing(labels))} on a copy: {outcome}."


def deviation(what: Deviation) -> str:
    return _DEVIATIONS[what]


def skipped_magics(labels: Sequence[str]) -> list[str]:
    return [f"Shell commands and magics were skipped, at {listing(labels)}."] if labels else []


def left_out(statements: Iterable[Declined]) -> list[str]:
    by_reason: dict[str, dict[str, None]] = {}
    for each in statements:
        if each.site:
            by_reason.setdefault(endings.because(each.reason), {})[each.site.label] = None
    return [f"Left out {listing([*labels])}: {why}." for why, labels in by_reason.items()]


def changed_file(path: str) -> str:
    name = quoted(source_label(None, path))
    return f"{name} has changed since it was imported, so no line is given for its old code."


def not_tracked(feature: str, reason: str) -> str:
    return f"Not tracked: {feature}, since {reason}."


def tracking_error(error: Exception) -> str:
    return f"Some operations were not tracked: {quoted(repr(error))}."


def not_looked_for(finding: Finding) -> str:
    where = f" at {finding.blamed.label}" if finding.blamed else ""
    return (
        f"Nothing trains in this cell, so what was found{where} was not looked for again. "
        "`%inplace` shows that report."
    )


def changed_state(tensors: Sequence[str | None], files: Sequence[str]) -> str | None:
    """The warning that comes first, if the real state is not as it was."""
    named = [quoted(name) for name in tensors if name]
    unnamed = len(tensors) - len(named)
    others = [counted(unnamed, "unnamed tensor")] if unnamed else []
    changed = [*named, *others, *(f"the file {quoted(name)}" for name in files)]
    if not changed:
        return None
    return (
        f"While the code was re-run, {listing(changed)} changed. Unless another thread or program "
        "did that, the re-run did: check before you go on."
    )
