"""The code as it was when it failed, and what the user has made of it since."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ipy_inplace.core.records import ReportData
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source import versions
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.statements import DEFINITIONS, top_statements
from ipy_inplace.source.syntax.variables import bound_names
from ipy_inplace.source.text import Source


class Revision(NamedTuple):
    """A cell or file from before the failure, and one that has since taken its place."""

    old: Source
    text: str
    """That of `old` with the edit."""
    new: Source
    text_before: str
    """That of `new` without the edit. Either may hold more than the other."""


class Baseline:
    """Texts and a report, but none of the user's objects."""

    def __init__(self, runs: Sequence[CellRun], report: ReportData, last: Baseline | None) -> None:
        self.report = replace(report, events=(), sources={})
        self.cell = runs[-1].source
        self._runs = [(run, run.source) for run in runs]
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

    def revisions(self, runs: Sequence[CellRun]) -> list[Revision]:
        """Return what the user has edited since the failure, given all runs so far."""
        found: dict[Source, Revision] = {}
        before = [source for _, source in self._runs]
        shown = versions.on_screen(before)
        known = set(before)
        for new in versions.on_screen([run.source for run in runs]):
            if new in known or not _code(new):
                continue
            for old, text, _, text_before in _revisions_by(new, shown):
                if old in found and text != new.text:  # another of its definitions
                    text = versions.with_definitions_of(Source(found[old].text), new)
                found[old] = Revision(old, text, new, text_before)
        for old in self._files:
            if (now := Source.read(old.file or "")) is not None:
                found[old] = Revision(old, now.text, now, old.text)
        edited = [r for r in found.values() if r.text != r.old.text]
        edited = [r for r in edited if _code(r.old) != _code(Source(r.text))]
        # The model may have been made from a still older run of an edited cell.
        return [*edited, *(r for each in edited for r in _for_older_runs(each, before))]


def _code(source: Source) -> list[str]:
    """Return what a source does, whatever its comments and magics."""
    body = top_statements(source) if source.plain.tree or not source.file else [ast.Break()]
    return [ast.dump(statement) for statement in body if not isinstance(statement, ast.Pass)]


def _revisions_by(new: Source, shown: Sequence[Source]) -> Iterator[Revision]:
    """Yield the cells that a new one replaces.

    They are found by the cell's id; else by likeness; else by the functions that it defines.
    """
    old = next((cell for cell in shown if versions.is_same_cell(cell, new.replaces or new)), None)
    if old is None:
        alike = max(reversed(shown), key=lambda cell: versions.likeness(cell, new))
        is_part = _defined(new) and _bound(alike) - _bound(new) and _bound(new) <= _bound(alike)
        old = alike if versions.likeness(alike, new) and not is_part else None
    if old is not None:
        yield Revision(old, new.text, new, old.text)
        return
    for cell in shown:
        if _defined(cell) & _defined(new):
            texts = versions.with_definitions_of(cell, new), versions.with_definitions_of(new, cell)
            yield Revision(cell, texts[0], new, texts[1])


def _for_older_runs(revision: Revision, before: Sequence[Source]) -> Iterator[Revision]:
    old = revision.old
    for cell in before if old.cell_id else ():
        if cell.cell_id == old.cell_id and cell.text != old.text:
            text = versions.merged(old.text, revision.text, cell.text)
            yield from [revision._replace(old=cell, text=text)] if text else []


def _defined(source: Source) -> set[str]:
    return {s.name for s in top_statements(source) if isinstance(s, DEFINITIONS)}


def _bound(source: Source) -> set[str]:
    return {name for statement in top_statements(source) for name in bound_names(statement)}
