"""Choose what to run again: the failing cell with the cells it depends on, or just its loop."""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType

from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.resuming import LoopBody
from ipy_inplace.source.index import Instruction, SourceIndex, is_top_level
from ipy_inplace.source.ownership import is_library, is_users_module
from ipy_inplace.source.text import LOOPS

_MOST_LOOPS = 3


@dataclass(frozen=True, eq=False)
class Cells:
    """Whole cells, each from the bindings and random state noted before it."""

    runs: tuple[CellRun, ...]

    @property
    def description(self) -> str:
        labels = [run.unit.label for run in self.runs]
        return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))


Plan = Cells | LoopBody


def related_runs(
    history: Sequence[CellRun], namespace: Mapping[str, object], left_out: Collection[CellRun]
) -> list[CellRun]:
    """The last run, after the earlier ones that are tied to it through the user's variables."""

    def variables(run: CellRun) -> set[str]:
        return {name for name in run.unit.names if _can_hold_state(name, namespace)}

    *earlier, last = history
    runnable = [
        run
        for run in earlier
        if run not in left_out and run.unit.plain.tree
        if not (run.failed and run.unit.text == last.unit.text)
    ]
    # Without notes of the random state, seeding it again is the next best thing.
    chosen = {last, *(run for run in runnable if run.random is None and "seed" in run.unit.text)}
    names = variables(last)
    while tied := [run for run in runnable if run not in chosen and variables(run) & names]:
        chosen.update(tied)
        names.update(*map(variables, tied))
    return [run for run in history if run in chosen]


def _can_hold_state(name: str, namespace: Mapping[str, object]) -> bool:
    if name not in namespace:
        return name not in sys.modules["builtins"].__dict__
    value = namespace[name]
    if type(value) in (type, FunctionType, BuiltinFunctionType):
        value = sys.modules.get(value.__module__, value)
    if isinstance(value, ModuleType):
        return is_users_module(value)
    return True


def loop_bodies(
    frames: Sequence[FrameType],
    path: Sequence[Instruction],
    sources: SourceIndex,
    namespace: Mapping[str, object],
    cell: int | None,
) -> Iterator[LoopBody]:
    """The loops that a traceback passes through, innermost first."""
    found = 0
    for depth in reversed(range(len(frames))):
        frame, code = frames[depth], frames[depth].f_code
        site = None if is_library(code.co_filename) else sources.site(path[: depth + 1], cell)
        node = site and sources.node(site)
        module = sys.modules.get(frame.f_globals.get("__name__", ""))
        is_notebook = frame.f_globals is namespace
        if not (site and node and (is_notebook or (module and vars(module) is frame.f_globals))):
            continue
        if not is_top_level(code) and (code.co_name[0] == "<" or not site.function):
            continue
        unit = sources.unit(site)
        loops = [node for node in unit.nodes if isinstance(node, LOOPS)]
        variables = dict(frame.f_locals) if site.function else None
        for loop in unit.loops(node):
            suspends = any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in ast.walk(loop))
            if not suspends and found < _MOST_LOOPS:
                found += 1
                home = None if is_notebook else module
                body = LoopBody(unit, loops.index(loop), site.line, home, variables)
                yield from [replace(body, pinned=True)] * body.has_draws + [body]
