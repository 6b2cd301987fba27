"""Match the runs that the kernel knows with the cells that the editor shows."""

from __future__ import annotations

from dataclasses import replace

from ipy_inplace.core.records import Edit, Screen, ShownCell
from ipy_inplace.source.text import Source


def shown_cell(screen: Screen, run: Source) -> ShownCell | None:
    """A run from before the extension was loaded has no id, so its text and number have to tell."""
    if run.cell_id:
        return next((cell for cell in screen if cell.id == run.cell_id), None)

    def likeness(cell: ShownCell) -> tuple[bool, bool]:
        return cell.text.strip() == run.text.strip(), cell.number == run.cell

    return max((cell for cell in screen if any(likeness(cell))), key=likeness, default=None)


def placed(edit: Edit, screen: Screen) -> Edit | None:
    """Return an edit with the id of its cell, or None if the user has typed there since."""
    cell = shown_cell(screen, Source(edit.original, cell=edit.cell, cell_id=edit.cell_id))
    if edit.file or cell is None:
        return edit
    if cell.text.strip() not in (edit.original.strip(), edit.source.strip()):
        return None
    return replace(edit, cell_id=cell.id, original=cell.text)
