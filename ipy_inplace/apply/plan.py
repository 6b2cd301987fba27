"""Turn edits into a fix that can be made by hand: the texts on screen, and the cells to re-run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ipy_inplace.apply.by_hand import cells_to_rerun, makes_weights
from ipy_inplace.apply.holdings import Holdings
from ipy_inplace.core.records import Edit, Fix
from ipy_inplace.source import versions
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.notebook import Notebook
from ipy_inplace.source.ownership import module_name
from ipy_inplace.source.text import Source


class Workaround(NamedTuple):
    """The user's own attempt to end the error, in one cell or file."""

    old: Source
    """As it failed."""
    shown: Source
    without: str
    """The text of `old`, with only those of the user's changes that are no part of the attempt."""


def planned_fix(
    edited: Mapping[str, Source],
    sources: SourceIndex,
    graph_cells: Sequence[int | None],
    edits_setup: bool,
) -> Fix:
    """Return a fix with its edits and the cells to re-run, but no verdict and no words yet."""
    ran = [cell for cell in sources.cells if cell.cell in graph_cells]
    graph = sources.notebook.now(graph_cells)
    # Without cell ids, identical cells cannot be told apart, and were all edited.
    twins = [cell.edited(edited[cell.key].text) for cell in ran if cell.key in edited]
    edits = edits_on_screen([*edited.values(), *twins], sources.notebook)
    rerun = cells_to_rerun(edited.values(), edits, graph, sources, edits_setup)
    return Fix(
        edits=edits,
        rerun=cell_numbers(rerun),
        rebuilds=makes_weights(rerun, Holdings(sources.namespace)),
        graph_cells=cell_numbers(graph),
        edits_setup=edits_setup,
    )


def cell_numbers(cells: Iterable[Source]) -> tuple[int, ...]:
    return tuple(sorted({cell.cell for cell in cells if cell.cell}))


def edits_on_screen(edited: Iterable[Source], notebook: Notebook) -> tuple[Edit, ...]:
    """Return one edit for each file, and for each cell one edit of its newest text."""
    edits: dict[object, Edit] = {}
    made: set[object] = set()
    for version in edited:
        if version.original is None:
            continue
        ran = version.original
        shown = notebook.newest(ran)
        if not shown.cell_id and shown.text == ran.text:
            shown = ran
        # A second merge would repeat the lines that it adds at the end.
        if (change := (shown.file or shown.cell, ran.text, version.text)) in made:
            continue
        made.add(change)
        edit = edits.get(shown.file or shown.cell) or edit_of(shown, shown.text)
        if ran.text != shown.text and all(ran.text != older.original for older in edit.older):
            edit = replace(edit, older=(*edit.older, edit_of(ran, version.text)))
        text = versions.merged(ran.text, version.text, edit.source)
        if text is not None and (ran is shown or Source(text).plain.tree):
            edit = replace(edit, source=text)
        edits[shown.file or shown.cell] = edit
    return tuple(sorted(edits.values(), key=lambda edit: edit.cell or 0))


def edit_of(source: Source, text: str) -> Edit:
    return Edit(
        cell=source.cell,
        file=source.file,
        cell_id=source.cell_id,
        encoding=source.encoding,
        folders=source.folders,
        module=module_name(source.file),
        original=source.text,
        source=text,
    )


def in_place_of(fix: Fix, workarounds: Sequence[Workaround], notebook: Notebook) -> Fix | None:
    """Return a fix as edits of the present text, which also take the user's workarounds out.

    Return None if it collides with one of their other changes.
    """
    planned = {edit.file or edit.cell: edit for edit in fix.edits}
    edits = dict(planned)
    for old, shown, without in workarounds:
        own = planned.get(old.file or old.cell) or edit_of(old, old.text)
        if (text := versions.merged(own.original, own.source, without)) is None:
            return None
        is_same = old.file or notebook.newest(old) is shown
        if is_same:
            edits.pop(old.file or old.cell, None)
        present = Source(edits[shown.cell].source) if shown.cell in edits else shown
        text = text if is_same else versions.carried_over(old, text, present)
        # The model may have been built from any of the texts that were tried in between.
        between = (run for run in notebook.earlier(shown) if (run.cell or 0) >= (old.cell or 0))
        older = (*(own.older if is_same else ()), *(edit_of(run, text) for run in between))
        edits[shown.file or shown.cell] = replace(edit_of(shown, text), older=older)
    rerun = notebook.now([*fix.rerun, *(edit.cell for edit in edits.values())])
    ordered = sorted(edits.values(), key=lambda edit: edit.cell or 0)
    return replace(fix, edits=tuple(ordered), rerun=cell_numbers(rerun))
