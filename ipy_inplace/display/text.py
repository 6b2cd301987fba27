"""The report for a terminal, a log or an exception's note."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Sequence

from ipy_inplace.core.records import Finding, Fix, ReportData
from ipy_inplace.display import story
from ipy_inplace.display.diff import changed_lines
from ipy_inplace.display.wording import applying, checking
from ipy_inplace.display.wording.prose import prose_parts, quoted

WIDTH = 100
MOST_FINDINGS = 10
MOST_CHANGED_LINES = 40
# A space that `textwrap` does not break at, and that no source holds.
_GLUE = "\0"


def render_text(report: ReportData) -> str:
    return "\n".join([*text_blocks(report), *filter(None, [wrap(report.pending or "")])])


def text_blocks(report: ReportData) -> list[str]:
    """The report in pieces that stand alone, so that a terminal can print just the new ones."""
    captioned = story.captioned_findings(report)
    stopped = applying.stopped(report) or ""
    if not captioned:
        asides = map(wrap, (report.warning or "", stopped, report.advice or "", *report.notes))
        return list(filter(None, [report.all_clear, *asides]))
    if report.is_check:
        (fix,) = report.fixes
        verdict = [wrap(report.warning or ""), checking.headline(fix), _fix(fix, "", [])]
        return list(filter(None, [*verdict, *map(wrap, report.notes)]))
    lead, *others = (_finding(*item) for item in captioned[:MOST_FINDINGS])
    blocks = [wrap(report.warning), lead] if report.warning else [lead]
    if report.fixes:
        ways = applying.ways(report.fixes[0], 1, report.has_magics)
        blocks.append(_fix(report.fixes[0], "Fix: ", [*ways, applying.partial_gradients(report)]))
    for number, fix in enumerate(report.fixes[1:], 2):
        blocks.append(wrap(f"Fix {number} ({fix.verdict}): {fix.title}"))
    blocks += [wrap(prose) for prose in (stopped, report.advice) if prose]
    blocks += [f"\n{other}" for other in others]
    if rest := captioned[MOST_FINDINGS:]:
        blocks.append(f"{len(rest)} more findings and hazards are in the report's `to_dict()`.")
    blocks += map(wrap, report.notes)
    if page := captioned[0][1].page:
        blocks.append(f"More on this cause: {page}")
    return blocks


def wrap(prose: str, indent: str = "") -> str:
    """Breaks lines between words, but never inside code, which people search for and copy."""
    glued = "".join(
        quoted(part).replace(" ", _GLUE) if is_code else part
        for part, is_code in prose_parts(prose)
    )
    lines = textwrap.wrap(
        glued, WIDTH - len(indent), break_long_words=False, break_on_hyphens=False
    )
    return textwrap.indent("\n".join(lines).replace(_GLUE, " "), indent)


def stage_lines(finding: Finding) -> list[str]:
    """The saved, written and needed lines in columns, with the spans underlined."""
    stages = story.stages(finding)
    width = max((_width(line.frame.label) for s in stages for line in s.lines), default=0)
    result = []
    for stage in stages:
        if not stage.lines:
            result.append(f"{stage.label:<8} not observed")
        for line in stage.lines:
            label = line.frame.label
            margin = (
                f"{stage.label if line.main else '':<8} {label}{' ' * (width - _width(label))}  "
            )
            for text in _underlined(line, "^" if stage.role == "written" else "-"):
                result.append(f"{margin}{text}".rstrip())
                margin = " " * _width(margin)
    return result


def _finding(caption: str, finding: Finding) -> str:
    headline = f"{caption}: {finding.headline}" if caption else finding.headline
    lines = [wrap(headline), wrap(story.why(finding))]
    lines += [f"  {line}" for line in stage_lines(finding)]
    lines += map(wrap, story.remarks(finding))
    return "\n".join(filter(None, lines))


def _underlined(line: story.ShownLine, underline: str) -> list[str]:
    before, within, after = (p.replace("\t", "    ") for p in story.excerpt(line.frame.split()))
    code = (before + within + after).split("\n")
    if not line.main:
        return [*code[:-1], f"{code[-1]}   ({line.note})"]
    # Under a span of several lines, the underline runs from the left edge to where it ends.
    start = 0 if "\n" in within else _width(before.rpartition("\n")[2])
    end = _width((before + within).rpartition("\n")[2])
    return [*code, f"{' ' * start}{underline * (end - start)} {line.note}"]


def _fix(fix: Fix, caption: str, steps: Sequence[str | None]) -> str:
    changes = [change for edit in fix.edits for change in changed_lines(edit)]
    width = max((len(change.label) for change in changes), default=0)
    lines = [wrap(caption + fix.title)]
    for change in changes[:MOST_CHANGED_LINES]:
        code = "".join(story.excerpt(change.split()))
        lines.append(f"  {change.label:<{width}}  {change.sign} {code}".rstrip())
    if rest := changes[MOST_CHANGED_LINES:]:
        lines.append(f"  … and {len(rest)} more lines")
    prose = (f"{story.VERDICTS[fix.verdict]}: {fix.check}", fix.changes, *steps)
    return "\n".join([*lines, *(wrap(sentence, "  ") for sentence in prose if sentence)])


def _width(text: str) -> int:
    """Columns in a terminal, where CJK characters take two and combining marks none."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if unicodedata.category(character) not in ("Mn", "Me", "Cf")
    )
