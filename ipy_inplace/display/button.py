"""What the Apply button of a report asks the kernel, and what it is told."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ipy_inplace.core.records import Fix, Handover
from ipy_inplace.display.wording import applying
from ipy_inplace.display.wording.prose import prose_parts

OnButton = Callable[[Sequence[Fix], int, bool, Mapping[str, str] | None], Handover]
"""Takes a report's fixes, the number of one, whether to undo it, and the editor's texts by id."""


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
        "done": handover.is_done,
        "said": list(prose_parts(handover.said)),
        "texts": texts,
        "next": list(prose_parts(handover.next_step)),
    }
