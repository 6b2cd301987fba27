"""The sentences on taking a fix over: by hand, by `%inplace apply` and by its button."""

from __future__ import annotations

from collections.abc import Sequence

from ipy_inplace.core.outcomes import HalfWritten, NextRun
from ipy_inplace.core.places import source_label
from ipy_inplace.core.records import Edit, Fix, ReportData
from ipy_inplace.display.wording import notes
from ipy_inplace.display.wording.prose import counted, listing, quoted

UNDO = "Undo"
NOTHING_TO_UNDO = "There is nothing to undo: no fix is applied."
NOT_APPLIED = "This fix has been taken back already."
OLD_REPORT = "This report is no longer the latest one. Nothing was changed."
BUSY = "A cell is running. Nothing was changed: try again when it has ended."
LATER_FIX_FIRST = "A later fix is applied on top of this one: take that back first."
UNANSWERED = (
    "The kernel has not answered, so nothing has changed yet. It may be busy; if it was restarted, "
    "run the cell again for a new report."
)
NO_KERNEL = (
    "Nothing was changed: the kernel that made this report is gone, or its widget has not loaded. "
    "Run the cell again, or %inplace apply."
)


def stopped(report: ReportData) -> str | None:
    if not report.stopped:
        return None
    if report.is_check:
        return "Stopped. `%inplace check` starts again."
    return "Stopped early. `%inplace replay`, or running the cell again, starts the diagnosis anew."


def labels(cells: Sequence[int]) -> str:
    return listing([source_label(cell, None) for cell in cells])


def button(fix: Fix) -> str:
    return {"verified": "Apply", "runs": "Apply (not verified)"}.get(
        fix.verdict, "Apply (untested)"
    )


def ways(fix: Fix, number: int, has_magics: bool) -> list[str]:
    """How to take the fix over: at once if that can be done here, and by hand."""
    if not has_magics and not fix.rerun:
        return ["Make the edit, and run the code again."]
    command = quoted("%inplace apply" if number == 1 else f"%inplace apply {number}")
    return [*([f"{command} puts it to work now."] if has_magics else []), by_hand(fix)]


def reload_command(edits: Sequence[Edit]) -> str | None:
    return notes.reload_command(edit.module for edit in edits)


def by_hand(fix: Fix) -> str:
    reload = f", run {command}" if (command := reload_command(fix.edits)) else ""
    rerun = f" and re-run {labels(fix.rerun)}" if fix.rerun else ""
    caution = ", which builds the model anew" if fix.rebuilds else ""
    older = [part.label for edit in fix.edits for part in edit.older]
    stale = (
        f" The code that failed is still that of the earlier run {listing(older)}." if older else ""
    )
    return f"By hand: make the edit{reload}{rerun}{caution}.{stale}"


def after_edit(fix: Fix) -> str:
    """For `%inplace fix`."""
    cells = ", ".join(source_label(cell, None) for cell in fix.rerun)
    reload = f"run {command}, and " if (command := reload_command(fix.edits)) else ""
    caution = (
        " That builds the model anew; `%inplace apply` may spare you that." if fix.rebuilds else ""
    )
    return f"Then {reload}run {cells or 'the code'} again.{caution}"


def partial_gradients(report: ReportData) -> str | None:
    if not (names := report.partial_gradients):
        return None
    some = [*map(quoted, names[:2]), *([f"{len(names) - 2:,} more"] if names[2:] else [])]
    return (
        f"The failed backward left partial gradients in {listing(some)}: clear them with "
        "`zero_grad()`, unless your loop does so before its backward."
    )


def has_changed(edit: Edit) -> str:
    return f"{_name(edit)} has changed in the meantime, so it was left alone. Nothing was changed."


def cannot_write(edit: Edit, error: OSError | UnicodeError) -> str:
    reason = getattr(error, "strerror", None) or error
    outcome = "Nothing was changed."
    if isinstance(error, HalfWritten):
        outcome = f"It may be half written. Its old text is in {quoted(error.filename)}."
    return f"{_name(edit)} cannot be written ({reason}). {outcome}"


def failed(error: Exception) -> str:
    return f"That ended in {quoted(f'{type(error).__name__}: {error}'[:160])}. Nothing was changed."


def already_applied(number: int) -> str:
    return f"Fix {number} of this report is applied already. `%inplace undo` takes it back."


def is_at_work(number: int) -> str:
    return f"Fix {number} has been applied. `%inplace undo` takes it back."


def applied(fix: Fix, number: int, switched: int, mended: Sequence[Edit]) -> str:
    verdict = "verified" if fix.verdict == "verified" else "not verified"
    layers = f" Switched {counted(switched, 'existing layer')} over." if switched else ""
    saved = _written([edit for edit in fix.edits if edit not in mended], "Saved")
    on_disk = f" On disk, {listing([*map(_name, mended)])} had it already." if mended else ""
    return f"Applied fix {number} ({verdict}).{saved}{on_disk}{layers}"


def undone(fix: Fix, number: int) -> str:
    return f"Took fix {number} back.{_written(fix.edits, 'Restored')}"


def _written(edits: Sequence[Edit], verb: str) -> str:
    names = [_name(edit) for edit in edits if edit.file]
    return f" {verb} {listing(names)}." if names else ""


def _name(edit: Edit) -> str:
    return quoted(edit.label) if edit.file else edit.label


def next_step(left: NextRun, edits: Sequence[Edit]) -> str:
    """The one thing that is left to do."""
    cells, models = labels(left.cells), listing([*map(quoted, left.builds)])
    kept = " Your weights stay." if left.keeps_weights else ""
    if left.makes_weights:
        kept = " That code makes its weights anew."
    if left.code is not None:
        why = "would start over" if left.goes_on_at else "cannot simply be repeated"
        why = f"would build {models} anew" if models else why
        return f"Next: run the new cell, and not {cells}, which {why}.{_loop(left)}{kept}"
    command = reload_command(edits) if left.reload else None
    reload = f"run {command}, and " if command else ""
    edited = (edit.cell for edit in edits if edit.source != edit.original)
    text = ", with the new text" if any(cell in left.cells for cell in edited) else ""
    caution = f" That builds {models} anew, so save trained weights first." if models else ""
    return f"Next: {reload}run {cells or 'the code'} again{text}.{caution}{_loop(left)}{kept}"


def _loop(left: NextRun) -> str:
    if progress := left.goes_on_at:
        said = f" It goes on at {quoted(f'{progress.variable} = {progress.value}')}"
        if progress.scheduler:
            said += f", since {quoted(progress.scheduler)} has counted a part of the failed pass"
        return f"{said}."
    if left.schedulers:
        return f" The loop starts over, unlike {listing([*map(quoted, left.schedulers)])}."
    return " The loop starts over." if left.starts_over else ""


def printed_cell(edit: Edit) -> str:
    return f"Replace {edit.label} with:\n\n{edit.source.rstrip()}\n"


def new_cell(edit: Edit) -> str:
    return f"The new cell below replaces {edit.label}."


def handovers(name: str) -> dict[str, str]:
    """What the button says of one text, by what the front end let it do."""
    return {
        "edited": f"Edited {name}.",
        "added": f"Cells cannot be edited from here, so a new cell has the text for {name}.",
        "copied": f"Cells cannot be edited from here, so the text for {name} was copied: paste it.",
        "shown": f"Cells cannot be edited from here. The text for {name} is below.",
    }


NEW_CELL_HANDOVERS = {
    "added": "Added a cell to go on with.",
    "copied": "The code to go on with was copied: paste it into a new cell.",
    "shown": "The code to go on with is below: put it into a new cell.",
}
