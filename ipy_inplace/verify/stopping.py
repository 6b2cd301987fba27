"""Where a long run is ended, so that the reference and a trial are equally far on."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from ipy_inplace.observe.log import origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.source.bytecode import Instruction, line_of
from ipy_inplace.source.ownership import is_library
from ipy_inplace.torch_api.nodes import Node

_MOST_TURNS = 16
"""An iteration is not waited for beyond this many backward calls."""

_Call = tuple[Stack, frozenset[int]]


class Window(NamedTuple):
    """How far a run is followed past its failure. By default, to the end of that iteration."""

    iterations: int = 1
    further_calls: int = 0
    seconds: float = 0
    """No more than this is spent on the further calls."""
    by_turn: bool = False
    """One backward line may serve several optimizers in turn, within one iteration."""


WIDE = Window(iterations=2, further_calls=30, seconds=1.5)
"""More faults may lie ahead."""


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

    def __init__(self, failing_call: int, window: Window, end: End | None) -> None:
        """With an `end`, it stops just there. Otherwise it stops soon after the failing call."""
        self._failing_call, self._window, self._end = failing_call, window, end
        self._deadline = math.inf
        self._calls = 0
        self._first_seen: dict[_Call, int] = {}
        self._repeats: Counter[_Call] = Counter()
        self._next: dict[_Call | None, _Call] = {}
        self._latest: _Call | None = None
        self._forward: set[Stack] = set()
        self._forward_lines: dict[tuple[int, int], int] = {}
        """The last forward instruction on each. Empty until the last backward call is done."""

    def allows_backward(self, stack: Stack, parameters: frozenset[int]) -> bool:
        """Count a backward call, or return False if the run has to stop before it."""
        call = stack, parameters if self._window.by_turn else frozenset()
        if self._has_enough(call):
            return False
        self._first_seen.setdefault(call, self._calls)
        self._calls += 1
        if self._calls >= self._failing_call:
            self._repeats[call] += 1
            self._deadline = min(self._deadline, time.monotonic() + self._window.seconds)
        self._next[self._latest], self._latest = call, call
        self._forward_lines = {}
        return True

    def note_graph(self, nodes: Iterable[Node]) -> None:
        self._forward.update(origin.stack for node in nodes if (origin := origin_of(node)))

    def after_backward(self) -> None:
        if self._end:
            is_last = self._end == (self._calls, True)
        else:
            expected = self._next.get(self._latest)
            is_first = self._window == Window() and self._calls >= self._failing_call
            is_last = self._has_enough(expected) if expected else is_first
        if is_last and self._latest:
            own = filter(None, (_own_call(stack, self._latest[0]) for stack in self._forward))
            self._forward_lines = {
                (id(code), line_of(code, lasti)): lasti
                for code, lasti in sorted(own, key=lambda instruction: instruction[1])
            }

    def allows_line(self, frame: FrameType) -> bool:
        """A loop returns to its head for each pass, but not to the operations that stand there."""
        lines = self._forward_lines
        return not lines or frame.f_lasti > lines.get((id(frame.f_code), frame.f_lineno), -1)

    def _has_enough(self, next_call: _Call) -> bool:
        if self._end:
            return self._calls == self._end.calls
        iterations, further_calls = self._window[:2]
        past = self._calls - self._failing_call
        if past < 0 or (past < further_calls and time.monotonic() < self._deadline):
            return False
        # The first call may belong to a loop that is over, or no two calls may be alike.
        if past >= further_calls + iterations * _MOST_TURNS:
            return True
        repeated = (call for call, count in self._repeats.items() if count >= iterations)
        first = min(repeated, key=self._first_seen.__getitem__, default=None)
        return next_call == first or self._repeats[next_call] >= 2 * (iterations + further_calls)


def _own_call(forward: Stack, backward: Stack) -> Instruction | None:
    """Return the user's first call on the way to a forward operation that backward is not under."""
    pairs = itertools.zip_longest(forward.instructions, backward.instructions)
    apart = (ours for ours, _ in itertools.dropwhile(lambda pair: pair[0] == pair[1], pairs))
    own = (each for each in apart if each and not is_library(each[0].co_filename))
    return next(own, None)
