"""The user's threads that were running before the re-run, and read the same globals."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from ipy_inplace.sandbox.owners import (
    is_users,
    is_users_function,
    mentioned_globals,
    names_in,
)
from ipy_inplace.source.index import is_top_level

_REBINDING = frozenset({"STORE_NAME", "STORE_GLOBAL", "DELETE_NAME", "DELETE_GLOBAL"})


def names_in_use(scope: dict[str, Any]) -> set[str]:
    """The globals in `scope` that another thread's code mentions, directly or through calls."""
    names: set[str] = set()
    pending = [frame.f_code for frame in _other_frames() if frame.f_globals is scope]
    while pending:
        for name in mentioned_globals(pending.pop()) - names:
            value: Any = scope.get(name)
            if not issubclass(type(value), ModuleType):
                names.add(name)
                cls = value if isinstance(value, type) else type(value)
                methods = vars(cls).values() if is_users(cls) else ()
                pending += [f.__code__ for f in (value, *methods) if is_users_function(f)]
    return names


def rebound_by(code: CodeType) -> frozenset[str]:
    return names_in(code, _REBINDING)


def _other_frames() -> Iterator[FrameType]:
    for ident, innermost in sys._current_frames().items():
        frame: FrameType | None = innermost
        while frame is not None and ident != threading.get_ident():
            if not is_top_level(frame.f_code):  # such a frame waits for this very re-run
                yield frame
            frame = frame.f_back
