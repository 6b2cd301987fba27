"""Drive a real IPython shell, or a real kernel."""

import gc
import textwrap

import nbformat
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient
from traitlets.config import Config

import ipy_inplace
from ipy_inplace.torch_api import state

IMPORTS = "import torch\nfrom torch import nn\ntorch.manual_seed(0);"


class Shell:
    IMPORTS = IMPORTS

    def __init__(self, capsys):
        InteractiveShell.clear_instance()
        config = Config({"HistoryManager": {"enabled": False}})
        self.ipython = InteractiveShell.instance(config=config)
        self.ipython._showtraceback = lambda *_: None
        self.variables = self.ipython.user_ns
        self.printed = ""
        self._capsys = capsys

    def run(self, *cells, dedent=True):
        """The last cell's result. `printed` holds what all of them printed."""
        self._capsys.readouterr()
        for cell in cells:
            text = textwrap.dedent(cell).removeprefix("\n") if dedent else cell
            result = self.ipython.run_cell(text, store_history=True)
        self.printed = "".join(self._capsys.readouterr())
        assert "Error in callback" not in self.printed, self.ipython.get_exception_only()
        return result

    @property
    def report(self):
        return ipy_inplace.last_report()

    @property
    def finding(self):
        return self.report.findings[0]

    def forget_failure(self):
        """Older torch leaves a failed checkpoint's hooks on for as long as its traceback lives."""
        if saved_tensors_hooks():
            self.ipython.run_cell("1 / 0")
            gc.collect()

    def start_afresh(self):
        """For each example of a property-based test: a re-run goes back no further than here."""
        self.ipython.magics_manager.registry["InplaceMagics"].handler.history.runs.clear()
        self.run(IMPORTS)

    def close(self):
        self.forget_failure()
        ipy_inplace.unload_ipython_extension(self.ipython)
        self.ipython.restore_sys_module_state()
        InteractiveShell.clear_instance()


def place(site):
    """A cell's number or a file's name, and the line."""
    return site and (site.cell or site.label.partition(":")[0], site.line)


def span(site):
    return site.split()[1]


def saved_tensors_hooks():
    return state._saved_tensors_hooks()


def kernel_client(cells, folder):
    sources = [textwrap.dedent(cell).removeprefix("\n") for cell in cells]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
    resources = {"metadata": {"path": str(folder)}}
    return NotebookClient(notebook, timeout=120, allow_errors=True, resources=resources)


def in_kernel(cells, folder):
    """The outputs of each cell."""
    return [cell.outputs for cell in kernel_client(cells, folder).execute().cells]


def text_of(outputs):
    return "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
