"""The code as it was when it failed, and what the user has made of it since."""

from __future__ import annotations

import ast
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ipy_inplace.apply import files
from ipy_inplace.core.records import Edit, ReportData
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source import versions
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.notebook import Notebook, defined_names
from ipy_inplace.source.syntax.statements import top_statements
from ipy_inplace.source.text import Source


class Revision(NamedTuple):
    """A cell or file from before the failure, and one that has since taken its place."""

    old: Source
    text: str
    """That of `old` with the edit."""
    new: Source
    """On screen. It may hold more than `old` did, or only some of its definitions."""


class Baseline:
    """Texts and a report, but none of the user's objects."""

    def __init__(
        self, runs: Sequence[CellRun], report: ReportData, last: Baseline | None, has_raised: bool
    ) -> None:
        self.has_raised = has_raised
        self.report = replace(report, events=(), sources={})
        self.cell = runs[-1].source
        self._runs = [(run, run.source) for run in runs]
        self.notebook = Notebook([run.source for run in runs])
        sites = [site for f in report.findings[:1] for site in (f.saved, f.culprit) if site]
        frames = [frame for site in sites for frame in site.own_frames]
        self.graph_cells = {self.cell.cell, *(n for fix in report.fixes for n in fix.graph_cells)}
        self.graph_cells.update(site.own_frames[0].cell for site in sites if site.own_frames)
        index = SourceIndex()
        for frame in frames:  # a script is among no modules
            if frame.file:
                index.file(frame.file)
        # A file that was edited but not imported again has failed with the text that it had before.
        stale: Container[str | None] = report.changed_files
        earlier = {file.file: file for file in last._files if file.file in stale} if last else {}
        self._files: list[Source] = [earlier.get(file.file, file) for file in index.users_files()]

    def history(self) -> list[CellRun]:
        """Return the runs with their texts of then, which `%inplace apply` may have replaced."""
        return [replace(run, source=source) for run, source in self._runs]

    def is_failing_cell(self, cell: Source) -> bool:
        """Whether it is the cell that failed, or an edit or a copy of it."""
        return versions.is_same_cell(cell, self.cell) or bool(versions.likeness(cell, self.cell))

    def mended_files(self, report: ReportData) -> list[Edit]:
        """Return the offered edits that are on disk, while the kernel still has the old code."""
        edits = (edit for fix in self.report.fixes for edit in fix.edits)
        return [e for e in edits if e.file in report.changed_files and files.holds(e, e.source)]

    def later(self, now: Notebook) -> list[Source]:
        """Return the runs since the failure, and the texts that Apply has given to earlier ones."""
        known = set(self.notebook.runs)
        return [run for run in now.runs if run not in known]

    def revisions(self, now: Notebook) -> list[Revision]:
        """Return what the user has edited since the failure."""
        found: dict[Source, Revision] = {}
        for new in self.later(now):
            for old in self.replaced_by(new, now) if now.newest(new) is new and _code(new) else ():
                text = new.text
                if not (now.newest(old) is new or versions.is_edit_of(old, new)):
                    so_far = Source(found[old].text) if old in found else old
                    text = versions.with_definitions_of(so_far, new)
                found[old] = Revision(old, text, new)
        for old in self._files:
            if (saved := Source.read(old.file or "", old.folders)) is not None:
                found[old] = Revision(old, saved.text, saved)
        edited = [r for r in found.values() if r.text != r.old.text]
        return [r for r in edited if _code(r.old) != _code(Source(r.text))]

    def replaced_by(self, new: Source, now: Notebook) -> list[Source]:
        """Return the cells of the failure that a later run stands for.

        That is its own cell; else the one that it is a copy of; else those whose functions and
        classes it defines again.
        """
        cells = self.notebook.cells[::-1]
        own = (cell for cell in cells if now.newest(cell) is now.newest(new))
        copied = (cell for cell in cells if versions.is_edit_of(cell, new))
        old = next(own, None) or max(copied, key=partial(versions.likeness, new), default=None)
        return [old] if old else [c for c in cells if defined_names(c) & defined_names(new)]


def _code(source: Source) -> list[str]:
    """Return what a source does, whatever its comments and magics."""
    body = top_statements(source) if source.plain.tree or not source.file else [ast.Break()]
    return [ast.dump(statement) for statement in body if not isinstance(statement, ast.Pass)]
