"""Where a long run is ended, so that the reference and a trial are equally far on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from ipy_inplace.observe.log import origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.source.bytecode import line_of
from ipy_inplace.source.ownership import is_library
from ipy_inplace.torch_api.nodes import Node

ITERATIONS = 2
_FURTHER_CALLS = 30
"""A small model is followed this far past the failure, since more faults may lie ahead."""


class End(NamedTuple):
    """Where a run was stopped."""

    calls: int
    """How many backward calls it had made."""
    is_before_forward: bool
    """Otherwise it was stopped at the next backward call."""


class StopRule:
    """Ends a run between two iterations, where code that was only reordered has caught up.

    An iteration is over when a line of the forward pass runs again after its last backward call.
    Where no such line is the user's, the next iteration's first backward call has to do.
    """

    def __init__(self, failing_call: int, is_large: bool, end: End | None) -> None:
        """With an `end`, it stops just there. Otherwise it stops soon after the failing call."""
        self._failing_call, self._end = failing_call, end
        self._further = 0 if is_large else _FURTHER_CALLS
        self._calls = 0
        self._first_seen: dict[Stack, int] = {}
        self._repeats: Counter[Stack] = Counter()
        self._next: dict[Stack | None, Stack] = {}
        self._latest: Stack | None = None
        self._forward: set[Stack] = set()
        self._forward_lines: set[tuple[int, int]] = set()
        """Empty until the last iteration's backward calls are done."""

    def allows_backward(self, stack: Stack) -> bool:
        """Count a backward call, or return False if the run has to stop before it."""
        if self._has_enough(stack):
            return False
        self._first_seen.setdefault(stack, self._calls)
        self._calls += 1
        self._repeats[stack] += self._calls >= self._failing_call
        self._next[self._latest], self._latest = stack, stack
        self._forward_lines = set()
        return True

    def note_graph(self, nodes: Iterable[Node]) -> None:
        self._forward.update(origin.stack for node in nodes if (origin := origin_of(node)))

    def after_backward(self) -> None:
        if self._end:
            is_last = self._end == (self._calls, True)
        else:
            expected = self._next.get(self._latest)
            is_last = expected is not None and self._has_enough(expected)
        if is_last:
            self._forward_lines = set(filter(None, map(_own_line, self._forward)))

    def allows_line(self, frame: FrameType) -> bool:
        lines = self._forward_lines
        return not lines or (id(frame.f_code), frame.f_lineno) not in lines

    def _has_enough(self, next_call: Stack) -> bool:
        if self._end:
            return self._calls == self._end.calls
        repeats = self._repeats[next_call]
        if repeats < ITERATIONS or self._calls < self._failing_call + self._further:
            return False
        repeated = (stack for stack, count in self._repeats.items() if count > 1)
        # The first call may belong to a loop that is over.
        is_overdue = repeats >= 2 * (ITERATIONS + self._further)
        return is_overdue or next_call is min(repeated, key=self._first_seen.__getitem__)


def _own_line(stack: Stack) -> tuple[int, int] | None:
    own = (each for each in stack.instructions[::-1] if not is_library(each[0].co_filename))
    return next(((id(code), line_of(code, lasti)) for code, lasti in own), None)
