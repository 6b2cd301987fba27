"""Attach to a shell, and detach without leaving anything behind."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell

from ipy_inplace.core.own_errors import own_errors_as_one_line
from ipy_inplace.entry import latest
from ipy_inplace.entry.ipython.gradcheck import without_gradcheck_line
from ipy_inplace.entry.ipython.magics import InplaceMagics

_NAME = InplaceMagics.__name__


def load(shell: InteractiveShell) -> None:
    unload(shell)
    magics = InplaceMagics(shell)
    shell.register_magics(magics)
    shell.events.register("pre_run_cell", magics.handler.before_cell)
    shell.events.register("post_run_cell", magics.handler.after_cell)
    shell.input_transformers_cleanup.append(without_gradcheck_line)
    with own_errors_as_one_line("look at the last error"):
        if failure := magics.handler.last_failure():
            cell = failure[0].source.label
            print(f"{cell} failed with an in-place error. Run `%inplace replay` to find the line.")


def unload(shell: InteractiveShell) -> None:
    manager = shell.magics_manager
    magics = manager.registry.pop(_NAME, None)
    if magics is None:
        return
    magics.handler.stop()
    magics.handler.set_guard(False)
    shell.events.unregister("pre_run_cell", magics.handler.before_cell)
    shell.events.unregister("post_run_cell", magics.handler.after_cell)
    shell.input_transformers_cleanup.remove(without_gradcheck_line)
    shell.configurables.remove(magics)
    for kind, table in magics.magics.items():
        for name in table:
            manager.magics[kind].pop(name, None)
    latest.remember(None)
