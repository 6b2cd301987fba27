"""Whether the host has the memory to run cells again.

A full device raises an error, but a full host has the kernel killed. So this is asked beforehand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ipy_inplace.run.cell_snapshot import CellRun, memory_in_use
from ipy_inplace.sandbox.copy.capacity import free_bytes
from ipy_inplace.source.notebook import Notebook

_USABLE = 0.75
"""Of the free memory. The rest is for copies, and for what a cell frees before it ends."""


def too_large(
    runs: Sequence[CellRun], history: Sequence[CellRun], notebook: Notebook
) -> CellRun | None:
    """Return the largest of the runs, if together they may need more memory than is free."""
    # A cell frees what it made the last time, so only its first run may show the growth.
    needs = {notebook.newest(run.source): 0.0 for run in runs}
    for run in history:
        if (cell := notebook.newest(run.source)) in needs:
            needs[cell] = max(needs[cell], math.inf if run.growth is None else run.growth)
    # The cells from before the extension was loaded may have made all that the process holds.
    needed = sum(filter(math.isfinite, needs.values()))
    needed += memory_in_use() if math.inf in needs.values() else 0
    if needed <= _USABLE * free_bytes(torch.device("cpu")):
        return None
    return max(runs, key=lambda run: needs[notebook.newest(run.source)])
