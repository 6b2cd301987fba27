"""See the arguments of a Python function that native code is about to call."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any


def on_next_call(code: CodeType, caller: FrameType, tell: Callable[[list[Any]], object]) -> None:
    """Pass the positional arguments to `tell`, if `code` starts before `caller` goes on.

    This borrows the thread's profile function for that moment, so it does nothing under a profiler.
    """

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if frame is caller:
            sys.setprofile(None)
        elif event == "call" and frame.f_code is code:
            sys.setprofile(None)
            names, rest, _, values = inspect.getargvalues(frame)
            tell(
                [*(values[name] for name in names[: code.co_argcount]), *values.get(rest or "", ())]
            )

    if sys.getprofile() is None:
        sys.setprofile(on_event)
