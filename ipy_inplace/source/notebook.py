"""The one model of the notebook: which cells are on screen, and which runs each has had."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from ipy_inplace.source.syntax.statements import DEFINITIONS, top_statements
from ipy_inplace.source.syntax.variables import Definitions, bound_names
from ipy_inplace.source.text import Source


class Notebook:
    """Works out the cells from their runs, since a kernel sees nothing else.

    A cell's id tells which run replaces which. A run from before the extension was loaded has
    none, nor has one in a terminal. It gives way to a later run with the same text, or with all
    of its definitions and variables.
    """

    def __init__(self, runs: Sequence[Source]) -> None:
        self.runs = runs
        self._replaced_by: dict[Source, Source] = {}
        shown: dict[tuple[str | None, str | None], Source] = {}
        definers: dict[Source, tuple[set[str], set[str]]] = {}
        for run in runs:
            keys = (run.cell_id, None), (None, run.text)
            replaced = [shown.pop(key) for key in keys if key in shown]
            if (definers or not run.cell_id) and (defined := defined_names(run)):
                bound = set().union(*map(bound_names, top_statements(run)))
                replaced += (old for old, (d, b) in definers.items() if d <= defined and b <= bound)
                definers |= {} if run.cell_id else {run: (defined, bound)}
            for old in replaced:
                self._replaced_by[old] = run
                definers.pop(old, None)
                shown.pop((None, old.text), None)
            shown[keys[0] if run.cell_id else keys[1]] = run
        self.cells = [run for run in runs if run not in self._replaced_by]
        """The newest run of each cell, in the order in which they ran."""

    def newest(self, run: Source) -> Source:
        """Return the run that is on screen in the place of this one."""
        if run not in self._replaced_by and run.cell:  # it may be a text that Apply has replaced
            run = self.run(run.cell) or run
        while run in self._replaced_by:
            run = self._replaced_by[run]
        return run

    def run(self, number: int | None) -> Source | None:
        """Return the run that has the label `In[number]`."""
        return self._numbered.get(number)

    def now(self, numbers: Iterable[int | None]) -> list[Source]:
        """Return the cells that are on screen in the place of these runs."""
        found = {self.newest(run) for run in map(self.run, numbers) if run}
        return [cell for cell in self.cells if cell in found]

    def earlier(self, cell: Source) -> list[Source]:
        """Return the runs that this one has replaced. Objects from them may still be alive."""
        return [run for run in self._replaced_by if self.newest(run) is cell]

    @cached_property
    def definitions(self) -> Definitions:
        return Definitions(self.cells)

    @cached_property
    def _numbered(self) -> dict[int | None, Source]:
        return {run.cell: run for run in self.runs if run.cell}


def defined_names(source: Source) -> set[str]:
    """Return the functions and classes at its top level."""
    may_have = "def" in source.text or "class" in source.text  # parsing every cell takes long
    found = top_statements(source) if may_have else ()
    return {statement.name for statement in found if isinstance(statement, DEFINITIONS)}
