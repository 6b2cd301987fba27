"""Whole cells as a program, and which cells belong together."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType

from ipy_inplace.core.outcomes import Extent, Part
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.notebook import Notebook
from ipy_inplace.source.ownership import is_users_module
from ipy_inplace.source.syntax.statements import DEFINITIONS, IMPORTS, top_statements
from ipy_inplace.source.syntax.variables import bound_names, read_first


@dataclass(frozen=True, eq=False)
class Cells:
    """Whole cells, each from the bindings and random state noted before it."""

    runs: tuple[CellRun, ...]

    @property
    def seconds(self) -> float:
        """How long they took the first time, as far as that was noted."""
        return sum(run.seconds or 0 for run in self.runs)

    @property
    def growth(self) -> int:
        """How many bytes they took, as far as that was noted."""
        return sum(run.growth or 0 for run in self.runs)

    @property
    def extent(self) -> Extent:
        return Extent(Part.CELLS, tuple(run.source.label for run in self.runs))


def related_runs(
    history: Sequence[CellRun], namespace: Mapping[str, object], left_out: Collection[CellRun]
) -> list[CellRun]:
    """Return the last run, after the earlier ones that share variables with it."""

    def variables(run: CellRun) -> set[str]:
        return {name for name in run.source.names if _can_hold_state(name, namespace)}

    *earlier, last = history
    runnable = [
        run
        for run in earlier
        if run not in left_out and run.source.plain.tree
        if not (run.failed and run.source.text == last.source.text)
    ]
    # Without notes of the random state, seeding it again is the next best thing.
    chosen = {last, *(run for run in runnable if run.random is None and "seed" in run.source.text)}
    names = variables(last)
    while tied := [run for run in runnable if run not in chosen and variables(run) & names]:
        chosen.update(tied)
        names.update(*map(variables, tied))
    return [run for run in history if run in chosen]


def is_past(run: CellRun, notebook: Notebook) -> bool:
    """Whether a run has failed or been replaced, so that a fix need not hold for it.

    One that only defines things stays, since a model may have been built from it.
    """
    if notebook.newest(run.source).cell == run.source.cell:
        return run.failed
    return not all(isinstance(s, (*DEFINITIONS, *IMPORTS)) for s in top_statements(run.source))


def since_last_start(runs: Sequence[CellRun], namespace: Mapping[str, object]) -> list[CellRun]:
    """Return the runs without those at the beginning whose variables have all been made anew."""
    held = [
        {n for n in run.source.names & namespace.keys() if _can_hold_state(n, namespace)}
        for run in runs
    ]
    touched = list(itertools.accumulate(held, operator.or_))
    fresh: set[str] = set()
    for start in range(len(runs) - 1, 0, -1):
        body = top_statements(runs[start].source)
        fresh = fresh.union(*map(bound_names, body)) - read_first(body)
        if touched[start - 1] <= fresh:
            return [run for n, run in enumerate(runs) if n >= start or not held[n]]
    return list(runs)


def _can_hold_state(name: str, namespace: Mapping[str, object]) -> bool:
    if name not in namespace:
        return name not in sys.modules["builtins"].__dict__
    value = namespace[name]
    if type(value) in (type, FunctionType, BuiltinFunctionType):
        value = sys.modules.get(value.__module__, value)
    if isinstance(value, ModuleType):
        return is_users_module(value)
    return True
