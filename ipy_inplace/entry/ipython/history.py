"""The cells that have run, with what was noted before each."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING, Any

from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.text import Source

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from ipy_inplace.source.notebook import Notebook
_NOTED_CELLS = 100
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_GLOBAL = re.compile(r"\bglobal\s+([\w, ]+)")


def earlier_runs(shell: InteractiveShell) -> list[CellRun]:
    """From IPython's own history, which has the text alone."""
    return [CellRun(Source(t, cell=n)) for n, t in enumerate(_texts(shell)) if n and t.strip()]


def _texts(shell: InteractiveShell) -> list[str]:
    return shell.history_manager.input_hist_raw if shell.history_manager else []


def runs_of_current_shell() -> list[CellRun]:
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return earlier_runs(shell) if shell else []


class CellHistory:
    def __init__(self, shell: InteractiveShell) -> None:
        self.runs = earlier_runs(shell)
        self._shell = shell
        self._globals = {n for run in self.runs for n in _declared_global(run.source.text)}

    def begin(self, info: Any) -> CellRun:
        text: str = info.raw_cell
        # Some versions of IPython count a cell before it runs, and others afterwards.
        number = self._shell.execution_count
        number -= bool(info.store_history) and len(_texts(self._shell)) == number - 1
        source = Source(text, cell=number, cell_id=getattr(info, "cell_id", None))
        # A function that the cell calls may rebind these without the cell naming them.
        self._globals |= _declared_global(text)
        run = CellRun.before(source, {*_NAME.findall(text), *self._globals}, self._shell.user_ns)
        self.runs.append(run)
        if len(self.runs) > _NOTED_CELLS:
            self.runs[-_NOTED_CELLS - 1].forget()
        return run

    def notebook(self) -> Notebook:
        from ipy_inplace.source.notebook import Notebook

        return Notebook([run.source for run in self.runs])

    def up_to(self, run: CellRun) -> list[CellRun]:
        return self.runs[: self.runs.index(run) + 1]


def _declared_global(text: str) -> set[str]:
    return {name for names in _GLOBAL.findall(text) for name in _NAME.findall(names)}
