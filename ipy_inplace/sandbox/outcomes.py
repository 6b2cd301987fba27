"""The ways in which a re-run ends early."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType

from ipy_inplace.core.outcomes import Reason

Instructions = tuple[tuple[CodeType, int], ...]


class RefusedError(Exception):
    """The re-run was stopped before something that can be neither copied nor undone."""

    def __init__(
        self, reason: Reason, stack: Instructions = (), package: str | None = None
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.stack = stack
        """`(f_code, f_lasti)`, outermost first; empty if no line is to blame."""
        self.package = package
        """Allowing this package would let the re-run go on."""


class OutOfTimeError(Exception):
    """The budget is spent."""


class Restart(Exception):
    """More has to be copied or imported. `widen` sees to it, once the state is restored."""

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
