"""Note what the code that a run does not reach could have read.

That is a statement which was left out, a branch which was never taken, a cell which was not run
again, and the rest of a function that was stopped in its loop.
"""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from ipy_inplace.core.judgement import Sight
from ipy_inplace.diagnosis.lookup import tensors_within, values_of, variables_of
from ipy_inplace.observe import lines
from ipy_inplace.observe.events import Backward, Listener
from ipy_inplace.observe.observer import LiveRun
from ipy_inplace.observe.progress import Coverage, LineKey
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.sandbox.unwinding import own_frames
from ipy_inplace.source.bytecode import RESUMED, is_return
from ipy_inplace.source.syntax.branches import may_leave
from ipy_inplace.source.syntax.statements import head, head_lines
from ipy_inplace.source.syntax.variables import outermost_variables
from ipy_inplace.source.text import Source
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.verify.operations import Glimpse, OperationRecorder

_BRANCHES = (ast.If, ast.Match)


class _Guarded(NamedTuple):
    """A statement that runs only if a condition lets it."""

    lines: frozenset[LineKey]
    label: str
    variables: list[ast.AST]


class Glimpses(Listener):
    """Follows a trial beside `memory`, whose storages it speaks of."""

    def __init__(self, live: LiveRun, memory: OperationRecorder) -> None:
        self._memory, self._sources, self._tracker = memory, live.sources, live.tracker
        self._left_out: list[Glimpse] = []
        self._branches: list[tuple[_Guarded, Glimpse]] = []
        self._guards: dict[tuple[int, int], tuple[CodeType, list[_Guarded]]] = {}
        self._around: dict[Stack, list[FrameType]] = {}
        self._unfinished: set[FrameType] = set()
        self._running: set[FrameType] = set()
        """Those that a backward call ran under, until they return by themselves."""
        live.on_left_out.append(partial(live.tracker.guarded, self._note_left_out))
        live.on_skipped_cell.append(partial(live.tracker.guarded, self._note_cell, live.namespace))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with lines.on_every_thread(self._on_line), self._tracker.stream.listening(self):
                yield
        finally:
            self._unfinished |= self._running
            self._running.clear()
            self._around.clear()
            _refresh(self._unfinished)

    def finish(self, coverage: Coverage) -> list[Glimpse]:
        """Let go of the frames, and return the glimpses of the code that never ran."""
        self._unfinished.clear()
        never = [g for guarded, g in self._branches if coverage.ran.isdisjoint(guarded.lines)]
        return sorted([*self._left_out, *never], key=lambda glimpse: glimpse.position)

    def _note_left_out(self, frame: FrameType, names: Sequence[str]) -> None:
        with lines.unheard():
            tensors = _tensors_named(names, variables_of(frame))
            _refresh(own_frames(frame))
            site = self._sources.site([(frame.f_code, frame.f_lasti)])
        uses = None if tensors is None else self._memory.uses(tensors)
        label = site.label if site else "?"
        self._left_out.append(Glimpse(self._memory.position, label, Sight.LEFT_OUT, uses))

    def _note_cell(self, namespace: Mapping[str, object], cell: Source) -> None:
        self._memory.keep(_tensors_named(cell.names, namespace))

    def _on_line(self, frame: FrameType, event: str, argument: object) -> None:
        # A frame that is unwound has this event too.
        if event == "return" and frame in self._running and is_return(frame.f_code, frame.f_lasti):
            self._running.remove(frame)
        if event != "line":
            return
        key = id(frame.f_code), frame.f_lineno
        if key not in self._guards:
            self._guards[key] = frame.f_code, self._tracker.guarded(self._guarded_by, frame) or []
        if guarded := self._guards[key][1]:
            self._tracker.guarded(self._note_branches, frame, guarded)

    def _note_branches(self, frame: FrameType, guarded: list[_Guarded]) -> None:
        variables = variables_of(frame)
        for each in guarded:
            values = (value for node in each.variables for value in values_of(node, variables))
            if uses := self._memory.uses(tensors_in(values)):
                glimpse = Glimpse(self._memory.position, each.label, Sight.BRANCH, uses)
                self._branches.append((each, glimpse))

    def _guarded_by(self, frame: FrameType) -> list[_Guarded]:
        """Return the statements that a condition on the frame's line decides about."""
        source, placement = self._sources.locate(frame.f_code) or (None, None)
        line = placement.get(frame.f_lineno, (0,))[0] if placement else frame.f_lineno
        nodes = source.nodes_on_line.get(line, ()) if source else ()
        branch = next((n for n in nodes if isinstance(n, _BRANCHES) and n.lineno == line), None)
        if source is None or branch is None:
            return []
        inside = [n for n in ast.walk(branch) if isinstance(n, ast.stmt) and n is not branch]
        if may_leave(branch):
            block = source.block(branch)
            rest = (n for later in block[block.index(branch) + 1 :] for n in ast.walk(later))
            inside += [n for n in rest if isinstance(n, ast.stmt)]
        return [_guarded(source, statement, line) for statement in inside]

    def around_backward(self, backward: Backward) -> AbstractContextManager[None]:
        """Keep the locals of each function that would go on after the run is stopped."""
        frames, stack = list(own_frames(sys._getframe())), backward.stack
        before, self._around[stack] = self._around.get(stack, []), frames
        self._unfinished.update(
            f for f in frames if f in before or f.f_code.co_name.endswith(RESUMED)
        )
        return contextlib.nullcontext()

    def after_backward(self, backward: Backward) -> None:
        self._running.update(self._around[backward.stack])


def _guarded(source: Source, statement: ast.stmt, condition_line: int) -> _Guarded:
    # On the line of its condition, a statement cannot be told to have run.
    numbers = [number for number in head_lines(statement) if number != condition_line]
    return _Guarded(
        frozenset((source.key, number) for number in numbers),
        f"{source.label}:{statement.lineno}",
        outermost_variables(head(statement)),
    )


def _tensors_named(
    names: Iterable[str], variables: Mapping[str, object]
) -> list[torch.Tensor] | None:
    return tensors_within(variables[name] for name in names if name in variables)


def _refresh(frames: Iterable[FrameType]) -> None:
    """Drop old values of locals, which a look at them keeps alive before Python 3.13."""
    for frame in frames:
        frame.f_locals  # noqa: B018
