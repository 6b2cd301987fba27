"""What the Apply button of a report asks the kernel, and what it is told."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ipy_inplace.core.records import Fix, Handover, Screen
from ipy_inplace.display.wording import applying
from ipy_inplace.display.wording.prose import prose_parts


class ButtonState(NamedTuple):
    applied: int = 0
    """The number of the report's fix that is at work, or 0."""
    is_latest: bool = True
    """Only the latest report's fixes can be applied."""


class UndoButton(NamedTuple):
    """One that stands outside its report."""

    fix: Fix
    number: int
    report_id: str


class Buttons(Protocol):
    """The kernel's side. A report is known by its `fixes`."""

    def state(self, fixes: Sequence[Fix]) -> ButtonState: ...

    def click(
        self, fixes: Sequence[Fix], number: int, is_undo: bool, screen: Screen = ()
    ) -> Handover: ...


def reply(handover: Handover) -> dict[str, Any]:
    """As `static/apply.js` reads it."""
    texts = [
        {
            "cellId": edit.cell_id,
            "original": edit.original,
            "text": edit.source,
            "said": applying.handovers(edit.label),
        }
        for edit in handover.edits
    ]
    if handover.code is not None:
        after = handover.after_cell_id
        texts.append({"after": after, "text": handover.code, "said": applying.NEW_CELL_HANDOVERS})
    return {
        "said": list(prose_parts(handover.said)),
        "texts": texts,
        "next": list(prose_parts(handover.next_step)),
    }
