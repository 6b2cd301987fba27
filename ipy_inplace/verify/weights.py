"""See whether running the cells of a graph again would keep the trained weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

from ipy_inplace.core.places import Frame, Site
from ipy_inplace.core.records import WeightSource
from ipy_inplace.observe.events import Backward
from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.run.cells import Cells
from ipy_inplace.run.execution import Edits
from ipy_inplace.run.runner import Runner
from ipy_inplace.source.syntax.statements import top_statements
from ipy_inplace.source.syntax.variables import binds
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.tensors import unobserved

_MOST_SECONDS = 2.0


def weight_sources(
    runner: Runner, cells: Cells, edits: Edits, failure: Site | None
) -> tuple[WeightSource, ...] | None:
    """Run the cells up to the failing statement's first backward. Return None if that fails."""
    if failure is None or not cells.runs:
        return None
    before, observer = dict(runner.left_out.reasons), _WeightSources(failure.own_frames[0])
    found = runner.run(cells, edits, [observer], limit=_MOST_SECONDS)[observer]
    # An assignment that was left out may be the one that loads a model.
    sites = [each.site for each in runner.left_out.reasons.values() if each.site]
    nodes = ((runner.sources.source_of(site), runner.sources.node(site)) for site in sites)
    has_gap = any(node and binds(source.statement(node)) for source, node in nodes)
    runner.left_out.reasons = before
    return None if has_gap else found


class _WeightSources(Observer[tuple[WeightSource, ...]]):
    def __init__(self, failing: Frame) -> None:
        """`failing` is the outermost frame of the failure."""
        self._failing = failing

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        self._found: set[WeightSource] | None = None
        self._live = live
        try:
            yield
        finally:
            del self._live

    def result(self, live: LiveRun, error: BaseException | None) -> tuple[WeightSource, ...] | None:
        return (
            None
            if self._found is None
            else tuple(sorted(self._found, key=lambda each: (each.cell or 0, each.line)))
        )

    def around_backward(self, backward: Backward) -> AbstractContextManager[None]:
        live = self._live
        cell, line = _top(live, backward.stack)
        if cell == self._failing.cell and self._is_under_failing(live, line):
            self._note(live, backward)
            live.stop()
        return contextlib.nullcontext()

    def _note(self, live: LiveRun, backward: Backward) -> None:
        self._found = set()
        with unobserved():
            leaves = graph.leaves(backward.nodes)
            weights = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
            histories = list(filter(None, map(live.tracker.log.known, weights)))
        for history in histories:
            made = [history.origin] if history.origin else []
            for entry in [*made, *(w for w in history.writes if not w.operation.endswith(".step"))]:
                self._found.add(WeightSource(*_top(live, entry.stack), entry.event == "made"))

    def _is_under_failing(self, live: LiveRun, line: int) -> bool:
        statements = top_statements(live.sources.source_of(self._failing))
        return any(s.lineno <= line and self._failing.line <= s.end_lineno for s in statements)


def _top(live: LiveRun, stack: Stack) -> tuple[int | None, int]:
    """Return the cell and the line, in the user's own text, that a stack starts from."""
    frames = live.sources.frames(stack.instructions, live.cell)
    if not frames:
        return None, 0
    source = live.sources.source_of(frames[0])
    known = (old for new, old in source.original_lines.items() if new <= frames[0].line)
    return source.cell, max(known, default=1)
