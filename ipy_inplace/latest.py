"""The latest report of this process, and what becomes of an error of our own."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from ipy_inplace.report import Report

DEBUG_VARIABLE = "IPY_INPLACE_DEBUG"

_latest: Report | None = None


def last_report() -> Report | None:
    """The latest report, or None if there has been none."""
    return _latest


def remember(report: Report | None) -> None:
    global _latest
    _latest = report


def is_debugging() -> bool:
    return bool(os.environ.get(DEBUG_VARIABLE))


@contextlib.contextmanager
def contained(activity: str) -> Iterator[None]:
    """An error of ours becomes one line, and leaves the user's own outcome alone."""
    try:
        yield
    except Exception as error:
        if is_debugging():
            raise
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        print(f"ipy_inplace could not {activity} ({reason})", file=sys.stderr)
