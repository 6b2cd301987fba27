"""What every renderer says about a finding or a fix: the lines, their order and their labels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ipy_inplace.core import causes
from ipy_inplace.core.nonfinite import BadValue, Nonfinite
from ipy_inplace.core.places import Frame, Site
from ipy_inplace.core.records import Finding, Link, ReportData
from ipy_inplace.display.wording.prose import listing, quoted

Role = Literal["saved", "written", "needed"]

VERDICTS = {
    "verified": "✓ Verified",
    "runs": "△ Runs",
    "untested": "? Untested",
    "differs": "✕ Differs",
}
EVIDENCE = {
    "observed": "observed as the code ran",
    "reproduced": "reproduced in a re-run on a copy",
    "graph": "read from the failed graph alone",
}
_LABELS: dict[type, tuple[str, str]] = {
    causes.Overwrite: ("Saved", "Written"),
    causes.UncheckedWrite: ("Saved", "Written"),
    causes.SecondBackward: ("Saved", "Freed"),
    causes.InferenceTensor: ("Made", "Used"),
}
_CULPRIT_LABELS: dict[type, str] = {
    causes.MissingPath: "Cut",
    Nonfinite: "Born",
    causes.WrongDerivative: "Wrong",
}
_MOST_SIDE_LINES = 3


@dataclass(frozen=True)
class ShownLine:
    frame: Frame
    note: str = ""
    """Prose."""
    main: bool = False


@dataclass(frozen=True)
class Section:
    """The save, the write or the need, with the lines that lead to it."""

    role: Role
    label: str
    site: Site | None
    lines: tuple[ShownLine, ...]


def stages(finding: Finding) -> list[Section]:
    """The stages in the order in which they happened. One that was not observed has no lines."""
    if finding.cause.has_one_line:
        label = _CULPRIT_LABELS.get(finding.cause.family, "Cause")
        label = "Read" if isinstance(finding.cause, BadValue) and finding.cause.is_given else label
        blamed = _stage(
            "written", label, finding.culprit, "", _way([], finding.culprit, finding.needed)
        )
        # Where nothing was seen, that line is the error's, and need not be a backward call.
        end = (
            "Raised"
            if finding.evidence == "graph" and isinstance(finding.cause, Nonfinite)
            else "Backward"
        )
        backward = [_stage("needed", end, finding.needed, "", [])] if finding.needed else []
        return backward if finding.cause.has_no_line else [blamed, *backward]
    first, second = _LABELS.get(finding.cause.family, ("Made", "Written"))
    saved, written, needed = finding.saved, finding.written, finding.needed
    if not finding.cause.has_save and _same_line(written or needed, needed):
        written, needed = written or needed, None
    links = [
        link
        for link in finding.links[:_MOST_SIDE_LINES]
        if not (_same_line(link.site, saved) or _same_line(link.site, written))
    ]
    write_links = [link for link in links if _uses(written, link) and not _uses(saved, link)]
    save_links = [link for link in links if link not in write_links]
    also = [ShownLine(site, "also saves it") for site in finding.also_saved[:_MOST_SIDE_LINES]]
    result = [
        _stage("saved", first, saved, _save_note(finding), _way(save_links, saved, written), also),
        _stage("written", second, written, _write_note(finding), _way(write_links, written, saved)),
    ]
    if not finding.cause.has_origin and saved is None:  # no earlier line has a part in it
        del result[0]
    if needed:
        call = finding.backward
        start = (
            [ShownLine(call, "starts backward")] if call and not _same_line(call, needed) else []
        )
        result.append(_stage("needed", "Needed", needed, _need_note(finding), start))
    return result


def remarks(finding: Finding) -> list[str]:
    """Prose that follows the lines."""
    result = []
    if finding.wrong_gradients:
        listed = [
            quoted(wrong.name)
            + (
                ""
                if wrong.relative_error is None
                else f" (off by {_percent(wrong.relative_error)})"
            )
            for wrong in finding.wrong_gradients
        ]
        result.append(f"Affected: {listing(listed)}.")
    if finding.unknown:
        result.append(finding.unknown)
    return result


def captioned_findings(report: ReportData) -> list[tuple[str, Finding]]:
    """Every finding and hazard, each with the words that introduce it. The first one leads."""
    rank = "" if report.rank is None else f"Rank {report.rank}"
    captioned = [
        ("Further finding" if finding.latent else "Also", finding) for finding in report.findings
    ]
    captioned += [("Hazard", hazard) for hazard in report.hazards]
    if captioned:
        caption, lead = captioned[0]
        captioned[0] = (", ".join(filter(None, [rank, "" if report.findings else caption])), lead)
    return captioned


def can_apply(report: ReportData) -> bool:
    return bool(report.fixes) and report.has_magics and not report.is_check


def cell_link(cell_id: str | None) -> str | None:
    """Only Jupyter's own ids lead anywhere. VS Code's are URIs, and it follows no such link."""
    return f"#cell-id={cell_id}" if cell_id and re.fullmatch(r"[\w-]{1,64}", cell_id) else None


def why(finding: Finding) -> str:
    """Prose."""
    affected = "saves" if finding.cause.has_save else "writes"
    return finding.why + (
        f" {finding.count:,} {affected} are affected." if finding.count > 1 else ""
    )


def excerpt(parts: tuple[str, str, str]) -> tuple[str, str, str]:
    """Code before, within and after a span, cut down so that a huge statement stays readable."""
    before, within, after = (part.replace("\r", "") for part in parts)
    lines = within.split("\n")
    if len(lines) > 7:
        within = "\n".join([*lines[:4], "…", *lines[-2:]])
    return (
        before if len(before) <= 160 else f"…{before[-160:]}",
        within if len(within) <= 600 else f"{within[:400]}…{within[-200:]}",
        after if len(after) <= 160 else f"{after[:160]}…",
    )


def _stage(
    role: Role,
    label: str,
    site: Site | None,
    note: str,
    before: Sequence[ShownLine],
    after: Sequence[ShownLine] = (),
) -> Section:
    main = [ShownLine(site, note, main=True)] if site else []
    return Section(role, label, site, (*before, *main, *after) if site else ())


def _way(links: list[Link], site: Site | None, other: Site | None) -> list[ShownLine]:
    """The views that lead to `site`, and the call at which its stack parts from the other's."""
    lines = [
        ShownLine(link.site, f"{quoted(link.name) if link.name else 'it'} shares the memory")
        for link in links
    ]
    if site is None:
        return lines
    shared = {frame.place for frame in other.stack} if other else set()
    for caller in site.own_frames[:-1]:
        if caller.place not in shared and not _same_line(caller, site):
            callee = quoted(f"{site.function}()") if site.function else "the next line"
            lines = [line for line in lines if not _same_line(line.frame, caller)]
            return [*lines, ShownLine(caller, f"leads to {callee}")]
    return lines


def _save_note(finding: Finding) -> str:
    if not finding.cause.spoils_save or finding.saved_version is None:
        return ""
    return f"saves it at version {finding.saved_version}"


def _write_note(finding: Finding) -> str:
    if isinstance(finding.cause, causes.SecondBackward):
        return "frees the saved tensors"
    parts = [quoted(finding.write_operation)] if finding.write_operation else []
    saved, found = finding.saved_version, finding.found_version
    if saved is not None and found is not None:
        steps = {0: "version unchanged", 1: f"version {saved} → {found}"}
        parts.append(steps.get(found - saved, f"first write after version {saved}"))
    return ", ".join(parts)


def _need_note(finding: Finding) -> str:
    node = quoted(finding.node) if finding.node else "backward"
    if finding.cause.is_silent:
        return f"{node} reads the changed values"
    if isinstance(finding.cause, causes.SecondBackward):
        return f"{node} needs them again"
    if finding.saved_version is None or finding.found_version is None:
        return f"{node} needs it" if finding.cause.spoils_save else "raises here"
    return f"{node} expected {finding.saved_version}, found {finding.found_version}"


def _uses(site: Site | None, link: Link) -> bool:
    return bool(
        site and link.name and re.search(rf"(?<!\w){re.escape(link.name)}(?!\w)", site.code)
    )


def _same_line(first: Frame | None, second: Frame | None) -> bool:
    return first is not None and second is not None and first.place == second.place


def _percent(ratio: float) -> str:
    return f"{ratio:,.0%}" if ratio >= 0.1 else f"{100 * ratio:.2g}%"
