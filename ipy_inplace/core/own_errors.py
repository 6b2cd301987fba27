"""An error of ours becomes one line of output, and leaves the user's own outcome alone."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator


def is_debugging() -> bool:
    return bool(os.environ.get("IPY_INPLACE_DEBUG"))


@contextlib.contextmanager
def own_errors_as_one_line(activity: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_debugging():
            raise
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        print(f"ipy_inplace could not {activity} ({reason})", file=sys.stderr)
