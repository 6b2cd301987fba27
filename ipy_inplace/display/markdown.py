"""The report as Markdown, for a forum post or a bug report."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ipy_inplace.core.records import Finding, Fix, ReportData
from ipy_inplace.display import story
from ipy_inplace.display.diff import changed_lines
from ipy_inplace.display.text import MOST_CHANGED_LINES, MOST_FINDINGS, stage_lines
from ipy_inplace.display.wording.prose import prose_parts, quoted


def render_markdown(report: ReportData) -> str:
    findings = [list(_finding(*item)) for item in story.captioned_findings(report)[:MOST_FINDINGS]]
    blocks = [_prose(report.warning or ""), *(findings[0] if findings else [])]
    for number, fix in enumerate(report.fixes, 1):
        blocks += _fix(number, fix)
    blocks += [_prose(prose) for prose in (report.all_clear, report.advice) if prose]
    blocks += [block for finding in findings[1:] for block in finding]
    blocks.append("\n".join(f"- {_prose(note)}" for note in report.notes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _finding(caption: str, finding: Finding) -> Iterator[str]:
    yield "### " + _prose(f"{caption}: {finding.headline}" if caption else finding.headline)
    yield _prose(finding.why)
    yield _fenced("text", stage_lines(finding))
    yield from map(_prose, story.remarks(finding))


def _fix(number: int, fix: Fix) -> Iterator[str]:
    yield f"**Fix {number}:** {_prose(fix.title)}"
    lines = []
    changes = [change for edit in fix.edits for change in changed_lines(edit)]
    for change in changes[:MOST_CHANGED_LINES]:
        lines += [f"@@ {change.label} @@"] if change.label else []
        lines.append(f"{change.sign} {''.join(story.excerpt(change.split()))}")
    if rest := changes[MOST_CHANGED_LINES:]:
        lines.append(f"… and {len(rest)} more lines")
    yield _fenced("diff", lines)
    yield f"**{story.VERDICTS[fix.verdict]}:** {_prose(fix.check)}"
    yield _prose(fix.changes or "")


def _prose(prose: str) -> str:
    return "".join(
        quoted(part) if is_code else _escaped(part) for part, is_code in prose_parts(prose)
    )


def _escaped(text: str) -> str:
    # Entities, because not every Markdown dialect lets a backslash escape these.
    text = re.sub(r"[&<>$~|]", lambda match: f"&#{ord(match[0])};", re.sub(r"\s+", " ", text))
    return re.sub(r"[\\`*_\[\]]|^[-+#]", r"\\\g<0>", text)


def _fenced(language: str, lines: list[str]) -> str:
    body = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}"
