"""Pin a write that torch cannot see, by checking a few suspect tensors after every line."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ipy_inplace.observe import lines
from ipy_inplace.observe.log import Log
from ipy_inplace.observe.saves import Pending, Save
from ipy_inplace.observe.stacks import Stack, Stacks
from ipy_inplace.source.ownership import is_library

OUTSIDE_TORCH = "a write outside torch"
_MOST_SUSPECTS = 64


class LinePoller:
    """Blames the line after which a watched tensor has other values."""

    def __init__(self, log: Log, stacks: Stacks, on_change: Callable[[Save], None]) -> None:
        self.other_threads = False
        """Whether another thread could be the writer, in which case no line is blamed."""
        self._log = log
        self._stacks = stacks
        self._on_change = on_change
        self._suspects: list[weakref.ref[Pending]] = []
        self._last: Stack | None = None
        self._tracing: contextlib.ExitStack | None = None

    def watch(self, pending: Pending) -> None:
        if len(self._suspects) < _MOST_SUSPECTS:
            self._suspects.append(weakref.ref(pending))
        # A debugger or a coverage tool keeps its place.
        if self._tracing is None and lines.is_free():
            self._last = self._stacks.take(sys._getframe())
            self._tracing = contextlib.ExitStack()
            self._tracing.enter_context(lines.listening(self._on_line))
            lines.arm()

    def stop(self) -> None:
        tracing, self._tracing = self._tracing, None
        if tracing:
            tracing.close()

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> None:
        alive = [p for ref in self._suspects if (p := ref()) and not p.save.changed]
        self._suspects = [weakref.ref(pending) for pending in alive]
        for save in (pending.save for pending in alive):
            if save.checksum_now() != save.checksum:
                save.changed = True
                if self._last and not self.other_threads and not _runs_elsewhere():
                    save.culprit = self._log.write(
                        save.history, OUTSIDE_TORCH, self._last, None, None
                    )
                    self._on_change(save)
        self._last = self._stacks.take(frame.f_back if event == "return" else frame)
        if not alive:
            self.stop()


def _own_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if not is_library(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _runs_elsewhere() -> bool:
    others = (f for thread, f in sys._current_frames().items() if thread != threading.get_ident())
    return any(next(_own_frames(frame), None) for frame in others)
