"""Name the line behind PyTorch's in-place error, a loss that does not fall, or a NaN.

In IPython, `%load_ext ipy_inplace`. Elsewhere, `with ipy_inplace.watch():`, or
`ipy-inplace train.py`. Importing this package imports neither torch nor IPython.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipy_inplace.entry.going_on import resumes
from ipy_inplace.entry.latest import last_report
from ipy_inplace.entry.watch import watch
from ipy_inplace.report import Report

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__all__ = [
    "Report",
    "last_report",
    "load_ipython_extension",
    "resumes",
    "unload_ipython_extension",
    "watch",
]


def load_ipython_extension(shell: InteractiveShell) -> None:
    from ipy_inplace.entry.ipython.extension import load

    load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from ipy_inplace.entry.ipython.extension import unload

    unload(shell)
