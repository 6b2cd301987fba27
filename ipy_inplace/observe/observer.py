"""What an observer of a re-run is, and what it may look at."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Generic, NoReturn, TypeVar

import torch

from ipy_inplace.observe.events import Listener
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.text import Source

T = TypeVar("T")


@dataclass(frozen=True)
class LiveRun:
    """A re-run in progress. It holds copies, so nothing of it may be kept."""

    namespace: dict[str, Any]
    sources: SourceIndex
    cell: int | None
    tracker: Tracker
    stop: Callable[[], NoReturn]
    """Ends the run, which then counts as finished."""
    is_copy: Callable[[torch.UntypedStorage], bool]
    """Whether a storage stands for one of the user's."""
    on_left_out: list[Callable[[FrameType, Sequence[str]], None]] = field(default_factory=list)
    """Each is called where a statement is left out, with the names that the statement reads."""
    on_skipped_cell: list[Callable[[Source], None]] = field(default_factory=list)
    """Each is called in place of a cell that the user ran at that point, and this run does not."""


class Observer(Listener, Generic[T]):
    """Follows one re-run, and turns what it saw into plain data.

    A run starts again when more has to be copied or left out, so `watch` begins afresh each time.
    While `watch` lasts, it hears the run's events.
    """

    needs_values = False
    """Whether the tracker has to note every save, and compare its values."""

    def watch(self, live: LiveRun) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def result(self, live: LiveRun, error: BaseException | None) -> T | None:
        """Called once the code has ended, while the copies are still in place."""
        return None
