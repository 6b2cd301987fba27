"""The ways in which a re-run ends early."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType

Stack = tuple[tuple[CodeType, int], ...]


class Declined(Exception):
    """The re-run met something that it can neither copy nor contain."""

    def __init__(self, reason: str, stack: Stack = (), variable: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        """A clause to follow "The re-run stopped: "."""
        self.stack = stack
        """`(f_code, f_lasti)`, outermost first; empty if no user code had started."""
        self.variable = variable
        """The top-level name through which an uncopyable object was reached."""


class OutOfTime(Exception):
    """The budget is spent."""


class Restart(Exception):
    """More has to be copied. `widen` notes what, once the state is restored."""

    def __init__(self, widen: Callable[[], object]) -> None:
        super().__init__()
        self.widen = widen


def frames_below(boundary: CodeType) -> list[FrameType]:
    """The caller's stack, innermost first, up to a frame that runs `boundary`."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not boundary:
        frames.append(frame)
        frame = frame.f_back
    return frames
