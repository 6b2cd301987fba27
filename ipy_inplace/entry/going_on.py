"""Whether a cell that goes on with an interrupted training has anything to go on with."""

from __future__ import annotations

from ipy_inplace.source.text import Source

interrupted: dict[str, Source] = {}
"""The failed runs that a fix was applied to, by label, until their cells run again."""


def resumes(cell: str) -> bool:
    """Whether this kernel holds the training that stopped in `cell`, such as "In[4]".

    Apply puts this test around the code to go on with. After a restart, Run All trains in the
    original cell, and so must not train again in that one.
    """
    if cell not in interrupted:
        print(f"Skipped: no training from {cell} is left to go on with. You can delete this cell.")
    return cell in interrupted
