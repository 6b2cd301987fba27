"""How far the failing loop had got, and how it can go on from there."""

from __future__ import annotations

import ast
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from ipy_inplace.apply.cell_text import LineMap
from ipy_inplace.apply.holdings import Holdings
from ipy_inplace.core.outcomes import Progress
from ipy_inplace.core.places import Frame
from ipy_inplace.core.records import Finding
from ipy_inplace.diagnosis.lookup import values_of
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.notebook import Notebook
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.editing import Replacement, SourceNode
from ipy_inplace.source.syntax.statements import head, top_statements
from ipy_inplace.source.syntax.variables import bound_names, made_names, used_names, written_names
from ipy_inplace.source.text import LOOPS, Source

_RANGES = ("range", "trange")
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub}


class Resumption(NamedTuple):
    """How a loop over a range goes on where it stopped."""

    progress: Progress
    edit: Replacement
    """It makes the range start there."""
    feeds: set[str]
    """The variables whose values may go into the failing backward. A history is none."""


@dataclass(frozen=True)
class Stop:
    """Where the failing cell stopped."""

    cell: Source
    statement: ast.stmt
    """The top-level one that raised."""
    is_in_loop: bool = False
    """Some loop of the user's may have been past its first pass."""
    resumption: Resumption | None = None


def stop_of(
    findings: Sequence[Finding],
    runs: Sequence[CellRun],
    sources: SourceIndex,
    lines: LineMap,
    holdings: Holdings,
) -> Stop | None:
    """`sources` have the text that failed."""
    site = next((finding.backward or finding.needed for finding in findings), None)
    if site is None or not (on_line := lines.under([site])):
        return None
    frames, loop = site.own_frames or (site,), on_line[-1]
    (cell,) = lines.after.now([frames[0].cell])
    run = next(run for run in runs if run.source.cell == frames[0].cell)
    if not run.failed:  # a silent fault has let it run to its end
        return Stop(cell, loop)
    later, used = runs[runs.index(run) + 1 :], lines.after.definitions.reached(loop)
    is_as_left = run.source is cell and not _trains_or_rebuilds(later, holdings.models(used))
    if is_as_left and isinstance(loop, ast.For) and (call := _range_of(loop)):
        name, namespace = ast.unparse(loop.target), holdings.namespace
        reached = _value_before(later, name, namespace)
        first = _value(call.args[0], namespace) if call.args[1:] else 0
        if reached is not None and reached == first:
            return Stop(cell, loop)
        if reached is not None and (progress := _progress(name, reached, call, used, holdings)):
            start, value = SourceNode(cell, call.args[0]), str(progress.value)
            edit = start.replace(value) if call.args[1:] else start.prefix(f"{value}, ")
            feeds = _feeding(loop, _statements_at(frames[0], sources), lines.after)
            return Stop(cell, loop, True, Resumption(progress, edit, feeds))
    around = (each for frame in frames for each in _statements_at(frame, sources))
    return Stop(cell, loop, any(isinstance(each, LOOPS) for each in around))


def _range_of(loop: ast.For) -> ast.Call | None:
    """Return the range that a loop counts through, if its end is still what it was."""
    if not isinstance(loop.target, ast.Name):
        return None
    call = loop.iter
    if isinstance(call, ast.Call) and called_name(call) == "tqdm" and call.args:
        call = call.args[0]
    if not isinstance(call, ast.Call) or called_name(call) not in _RANGES:
        return None
    if not call.args or any(isinstance(each, ast.Starred) for each in call.args):
        return None
    changed = set().union(*map(_changed_names, loop.body))
    ends = set().union(*map(used_names, call.args[1:] or call.args))
    is_steady = loop.target.id not in changed | ends and not ends & changed
    return call if is_steady else None


def _trains_or_rebuilds(runs: Sequence[CellRun], models: set[str]) -> bool:
    body = (statement for run in runs for statement in top_statements(run.source))
    return any(made_names(each) & models or ".backward(" in ast.unparse(each) for each in body)


def _value_before(
    runs: Sequence[CellRun], name: str, namespace: Mapping[str, object]
) -> int | None:
    """Return a counter as it was before the runs, which may have bound it anew."""
    user = next((run for run in runs if name in run.source.names), None)
    value = (user.bindings(namespace, {}) if user else namespace).get(name)
    return value if type(value) is int else None


def _value(node: ast.expr, namespace: Mapping[str, object]) -> int | None:
    """Return a bound such as `config.epochs + 1`, if that takes no call of the user's code."""
    if isinstance(node, ast.BinOp) and (operation := _ARITHMETIC.get(type(node.op))):
        left, right = _value(node.left, namespace), _value(node.right, namespace)
        return None if left is None or right is None else operation(left, right)
    values = [node.value] if isinstance(node, ast.Constant) else [*values_of(node, namespace)]
    return values[0] if len(values) == 1 and type(values[0]) is int else None


def _statements_at(frame: Frame, sources: SourceIndex) -> list[ast.stmt]:
    """Return a frame's statement, and then those around it."""
    source = sources.file(frame.file) if frame.file else sources.notebook.run(frame.cell)
    span = (frame.line, frame.column), (frame.end_line, frame.end_column)
    if source is None or (node := source.node_at(*span)) is None:
        return []
    return [each for each in (node, *source.ancestors(node)) if isinstance(each, ast.stmt)]


def _progress(
    name: str, reached: int, call: ast.Call, used: set[str], holdings: Holdings
) -> Progress | None:
    """Return the pass to go on with. That is the failed one, unless a scheduler has begun on it."""
    bounds = [_value(each, holdings.namespace) for each in call.args]
    if None in bounds:
        return Progress(name, reached)
    passes = range(*cast(list[int], bounds))
    if reached not in passes:
        return None
    ahead = holdings.holding(used, partial(_has_begun_pass, passes, reached))
    return Progress(name, reached + passes.step, min(ahead)) if ahead else Progress(name, reached)


def _has_begun_pass(passes: range, reached: int, value: Any) -> bool:
    """Whether it is a scheduler that would run out of steps if the failed pass ran again."""
    if not is_running_scheduler(value) or not (total := vars(value).get("total_steps")):
        return False
    # A range that starts later is the rest of one that was counted from 0 or from 1.
    counts = [len(passes)] if passes.start <= 1 else [passes.stop, passes.stop - 1]
    each = next((total // count for count in counts if total % count == 0), 0)
    missing = each * len(passes[passes.index(reached) :]) - (total - value.last_epoch)
    return bool(0 < missing <= each)


def is_running_scheduler(value: object) -> bool:
    is_scheduler = issubclass(type(value), torch.optim.lr_scheduler.LRScheduler)
    return is_scheduler and vars(value).get("last_epoch", 0) > 0


def _feeding(loop: ast.stmt, failing: Sequence[ast.stmt], notebook: Notebook) -> set[str]:
    """Follow the variables of the failing statement back through the loop."""
    reached = notebook.definitions.reached
    # A method is called by way of an instance, so any class may have a part in it.
    everything = (s for cell in notebook.cells for s in top_statements(cell))
    classes = [ast.Name(s.name, ast.Load()) for s in everything if isinstance(s, ast.ClassDef)]
    wanted = set().union(*map(reached, [*map(head, failing[:1]), *classes]))
    parts = [head(node) for node in ast.walk(loop) if isinstance(node, ast.stmt)]
    while more := [part for part in parts if _changed_names(part) & wanted]:
        wanted.update(*map(reached, more))
        parts = [part for part in parts if part not in more]
    return wanted


def _changed_names(statement: ast.stmt) -> set[str]:
    return bound_names(statement) | written_names(statement)
