"""A re-run that fails as the original did."""

from __future__ import annotations

from dataclasses import dataclass

from ipy_inplace.core.outcomes import Deviation, MatchLevel
from ipy_inplace.core.places import Site
from ipy_inplace.diagnosis.diagnose import Diagnosis
from ipy_inplace.reproduce.certainty import Certainty
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.cells import Cells
from ipy_inplace.run.execution import Program


@dataclass
class Reproduction:
    """A program that fails as the user's run did, and the diagnosis of that."""

    program: Program
    diagnosis: Diagnosis
    match: MatchLevel
    backward_calls: int
    """How many had been made when it failed."""
    deviations: tuple[Deviation, ...]
    certainty: Certainty
    """Whether the original run is known to have made the same write."""
    is_silent: bool = False
    seconds: float = 0
    failed_cells: frozenset[CellRun] = frozenset()

    @property
    def is_certain(self) -> bool:
        return self.certainty.is_certain

    @property
    def rank(self) -> tuple[bool, bool, MatchLevel]:
        return self.diagnosis.is_complete, self.is_certain, self.match

    @property
    def is_settled(self) -> bool:
        return self.rank >= (True, True, MatchLevel.SAME_GRAPH)

    @property
    def write(self) -> object:
        written = self.diagnosis.faults[0].finding.written
        return written and written.place

    def without_other_faults(self) -> Cells | None:
        """Return the program less the earlier cells with faults of their own, if it has any.

        No fix of this failure would mend those, and so none would pass.
        """
        if not isinstance(self.program, Cells):
            return None
        first, *others = (fault.finding for fault in self.diagnosis.faults)
        own = {_cell_of(site) for site in (first.saved, first.blamed, first.needed)}
        faulty = {_cell_of(finding.needed) for finding in others}
        faulty.update(run.source.cell for run in self.failed_cells)
        *earlier, last = self.program.runs
        rest = [run for run in earlier if run.source.cell not in faulty - own]
        return Cells((*rest, last)) if rest != earlier else None


def _cell_of(site: Site | None) -> int | None:
    """Return the cell that was running."""
    return site.own_frames[0].cell if site and site.own_frames else None
