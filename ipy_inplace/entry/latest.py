"""The latest report of this process."""

from __future__ import annotations

from ipy_inplace.report import Report

_latest: Report | None = None


def last_report() -> Report | None:
    """The latest report, or None if there has been none."""
    return _latest


def remember(report: Report | None) -> None:
    global _latest
    _latest = report
