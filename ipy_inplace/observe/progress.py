"""Observers of how far a re-run gets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from ipy_inplace.observe import lines
from ipy_inplace.observe.events import Backward
from ipy_inplace.observe.observer import LiveRun, Observer

_ENDS_OF_LOOPS = (StopIteration, StopAsyncIteration)

LineKey = tuple[str, int]
"""A source's key, and a line of the version that ran."""


class BackwardLimit(Observer[None]):
    """Ends a run that has made this many backward calls. Unlike a clock, it ends all runs alike."""

    def __init__(self, most: int) -> None:
        self._most = most

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        self._counts, self._stop = live.tracker.log.counts, live.stop
        try:
            yield
        finally:
            del self._stop

    def around_backward(self, backward: Backward) -> contextlib.AbstractContextManager[None]:
        if self._counts["backward"] >= self._most:
            self._stop()
        return contextlib.nullcontext()


@dataclass
class Coverage:
    ran: set[LineKey] = field(default_factory=set)
    raised: dict[LineKey, str] = field(default_factory=dict)
    """The message of an error that passed each line, whether or not it was caught later."""


class Lines(Observer[Coverage]):
    """Which lines of the user's code ran, and which raised."""

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        self._codes: dict[int, CodeType] = {}
        self._ran: set[tuple[int, int]] = set()
        self._raised: dict[tuple[int, int], str] = {}
        with lines.on_every_thread(self._note):
            yield

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        line = id(frame.f_code), frame.f_lineno
        if line not in self._ran:
            self._ran.add(line)
            self._codes[line[0]] = frame.f_code
        error = argument[1] if event == "exception" else None
        if isinstance(error, Exception) and not isinstance(error, _ENDS_OF_LOOPS):
            self._raised[line] = " ".join(part for part in error.args if isinstance(part, str))

    def result(self, live: LiveRun, error: BaseException | None) -> Coverage:
        located = {key: live.sources.locate(code) for key, code in self._codes.items()}
        coverage = Coverage()
        for key, number in self._ran:
            if found := located[key]:
                source, placement = found
                line = source.key, placement.get(number, (0,))[0] if placement else number
                coverage.ran.add(line)
                if (key, number) in self._raised:
                    coverage.raised[line] = self._raised[key, number]
        return coverage
