"""The sentences on what was re-run, what was left out, and what stood in the way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ipy_inplace.causes import GRADIENT_KINDS, Obstacle
from ipy_inplace.records import Declined, Ending, Finding, OutOfTime, Raised, quoted, source_label

LOOKING_FOR_A_FIX = "Looking for a fix…"
INTERRUPTED = "Interrupted. Your variables and files are as the cell left them."

_MOST_LISTED = 6
_OBSTACLES = {
    Obstacle.NOT_RERUN: "Nothing was re-run; `%inplace replay` does that.",
    Obstacle.UNSEEN: "Tracking does not see cells that ran without it, older threads, "
    "TorchScript, compiled code, C++ or, the first time, NumPy.",
    Obstacle.NO_MATCH: "The re-run did not fail in the same way.",
    Obstacle.OTHER_PATH: "The re-run failed alike, but with other values, and another branch of "
    "the code could have made the original write.",
    Obstacle.INTERRUPTED: "The re-run was interrupted.",
}
_MATCHES = {
    "SAME_VALUES": "it failed in the same way, with the same values",
    "SAME_GRAPH": "it failed with the same graph, but other values",
    "ALIKE": "it failed with the same operations; sizes, versions or repeats may differ",
}


def listing(items: Sequence[str]) -> str:
    """`a, b and c`, with a count in place of a long tail."""
    shown = list(items[:_MOST_LISTED])
    if rest := len(items) - len(shown):
        shown.append(f"{rest:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def progress(elapsed: float, budget: float) -> str:
    return f"Re-running on a copy ({elapsed:.0f} s of at most {budget:g} s)…"


def obstacle(what: Obstacle | Ending, budget: float, has_magics: bool) -> str:
    match what:
        case Declined(reason, site, package):
            where = f" at {site.label}" if site else ""
            allow = (
                f" `%inplace replay --allow {package}` lets {quoted(package or '')} run for real."
            )
            return f"The re-run stopped{where}: {reason}.{allow if package and has_magics else ''}"
        case OutOfTime():
            more = " `%inplace replay --budget SECONDS` allows more." if has_magics else ""
            return f"The re-run could not reach the failure in {budget:g} s.{more}"
        case Raised(kind, message):
            return f"The re-run ended in another error, {quoted(f'{kind}: {message}'[:120])}."
        case Obstacle():
            return _OBSTACLES[what]
    return _OBSTACLES[Obstacle.NO_MATCH]


def unknown(finding: Finding, reason: str, next_step: str) -> str:
    if finding.kind in GRADIENT_KINDS:
        return f"It is not known which line is to blame. {reason} {next_step}".strip()
    origin = "saved" if finding.kind in ("saved", "silent", "twice") else "made"
    sites = (("wrote to", finding.written), (origin, finding.saved))
    missing = " or ".join(verb for verb, site in sites if not site)
    return f"It is not known which line {missing} it. {reason} {next_step}".strip()


def run_again(cells: Sequence[int | None]) -> str:
    """For cells whose next run will be tracked."""
    earlier = [source_label(cell, None) for cell in cells[:-1]]
    first = f"run {listing(earlier)}, and then " if earlier else ""
    return f"To find out, {first}run the cell again: this time it is tracked as it runs."


TRACK_BY_HAND = (
    "Put `%%gradcheck` at the top of the cells from the forward pass on, and run them again."
)


def rerun(description: str, match: str, is_silent: bool) -> str:
    outcome = "the same fault showed" if is_silent else _MATCHES[match]
    return f"Re-ran {description} on a copy: {outcome}."


def skipped_magics(labels: Sequence[str]) -> list[str]:
    return [f"Shell commands and magics were skipped, at {listing(labels)}."] if labels else []


def left_out(statements: Iterable[Declined]) -> list[str]:
    by_reason: dict[str, dict[str, None]] = {}
    for each in statements:
        if each.site:
            by_reason.setdefault(each.reason, {})[each.site.label] = None
    return [f"Left out {listing([*labels])}: {why}." for why, labels in by_reason.items()]


def changed_file(name: str) -> str:
    return f"{quoted(name)} has changed since it was imported; its line numbers are the old ones."


def not_tracked(feature: str, reason: str) -> str:
    return f"Not tracked: {feature}, since {reason}."


def tracking_error(error: Exception) -> str:
    return f"Some operations were not tracked: {quoted(repr(error))}."


def all_clear(saves: int, writes: int) -> str:
    return f"No in-place fault found in {counted(saves, 'save')} and {counted(writes, 'write')}."


def changed_state(tensors: Sequence[str | None], files: Sequence[str]) -> str | None:
    """The warning that comes first, if the real state is not as it was."""
    named = [quoted(name) for name in tensors if name]
    others = [counted(len(tensors) - len(named), "unnamed tensor")] * (len(named) < len(tensors))
    changed = [*named, *others, *(f"the file {quoted(name)}" for name in files)]
    if not changed:
        return None
    return (
        f"While the code was re-run, {listing(changed)} changed. Unless another thread or program "
        "did that, the re-run did: check before you go on."
    )
