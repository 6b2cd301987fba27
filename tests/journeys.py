"""A user in front of a real kernel, who reads what the magics say and does just that."""

import gc
import re

import pytest
from casebook import Notebook
from real_kernel import PRELUDE, TIME_LIMIT_S

# Starting a kernel and importing torch costs more than a whole case. Freezing what the earlier
# cases imported keeps each search for objects as short as in a new kernel.
_FORGET = """
def _forget(folder):
    import gc, os, sys, torch, ipy_inplace.fixes.search
    ipy_inplace.fixes.search._TRIALS_FOR_OTHERS = 0  # only the first fix is applied
    shell = get_ipython()
    shell.extension_manager.unload_extension("ipy_inplace")
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(os.getcwd()):
            del sys.modules[name]
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    for owner in (torch.nn.modules.module, sys.modules["torch.optim.optimizer"]):
        for name, hooks in vars(owner).items():
            if name.startswith("_global_") and isinstance(hooks, dict):
                hooks.clear()
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    shell.InteractiveTB.set_mode("Minimal")
    torch.set_anomaly_enabled(False)
    sys.last_exc = sys.last_value = sys.last_traceback = shell.InteractiveTB.tb = None
    os.chdir(folder)
    sys.path_importer_cache.clear()
    shell.reset(new_session=True)
    gc.collect()
    gc.freeze()
"""
_MODELS = (
    "{name: id(value) for name, value in globals().items() if not name.startswith('_') and ("
    "isinstance(value, __import__('torch').optim.Optimizer) or "
    "isinstance(value, __import__('torch').nn.Module) and list(value.parameters()))}"
)


@pytest.fixture(autouse=True)
def quick_reports(shell, monkeypatch):
    """For a shell in this process: no search goes on past the best fix, or the test's objects."""
    monkeypatch.setattr("ipy_inplace.fixes.search._TRIALS_FOR_OTHERS", 0)
    shell.ipython.magics_manager.registry["InplaceMagics"].budget = 300  # for a busy machine
    gc.freeze()
    yield
    gc.unfreeze()


def run_as(shell, cell_id, text):
    """In a shell of this process, as a front end that sends ids would."""
    return shell.ipython.run_cell(text.strip("\n"), store_history=True, cell_id=cell_id)


def code_to_go_on(shell):
    """The cell that Apply has handed over, without its guard."""
    _, code = shell.ipython.rl_next_input.split("Run All trains once\n")
    return re.sub(r"(?m)^    ", "", code)


def start_over(kernel, folder):
    """As in a new kernel, whose working folder is `folder`."""
    replies = kernel.replies(kernel.send(f"{_FORGET}\n_forget({str(folder)!r})", silent=True))
    assert not [content for kind, content in replies if kind == "error"]
    kernel.runs.clear()
    kernel.cells.clear()
    settings = ("widget = 'off'", "replay = True", "budget = 300")
    kernel.ok(PRELUDE + "".join(f"%config InplaceMagics.{each}\n" for each in settings))


def run_case(kernel, case: Notebook, folder):
    """Up to the first error, which it returns the run of. A cell's id is `cell-` and its index."""
    for name, text in case.files.items():
        (folder / name).write_text(text)
    has_no_error = case.header["family"] == "silent" or "no-error" in case.header["tags"]
    for index, text in enumerate(case.cells):
        run = kernel.run("%%gradcheck\n" * has_no_error + text, f"cell-{index}")
        if run.error:
            break
    return run


def models(kernel):
    """The identity of each module and optimizer that has a name."""
    return kernel.value(_MODELS)


def magic(kernel, line):
    """What it printed, and the text of the cell that it added, if any."""
    run = kernel.ok(line)
    reply = kernel.client.get_shell_msg(timeout=TIME_LIMIT_S)["content"]
    while reply.get("execution_count") != run.number:
        reply = kernel.client.get_shell_msg(timeout=TIME_LIMIT_S)["content"]
    return run.printed, next((item["text"] for item in reply.get("payload", ())), None)


def apply_and_go_on(kernel, number=1):
    """Returns the sentence with the next step, and the runs that following it made."""
    edits = kernel.report()["fixes"][number - 1]["edits"]
    printed, new_cell = magic(kernel, f"%inplace apply {number}")
    step = printed[printed.rindex("Next:") :]
    if "run the new cell" in step:
        return step, [kernel.run(new_cell)]
    texts = {edit["cell"]: edit["source"] for edit in edits}
    named = [kernel.runs[int(n)] for n in re.findall(r"In\[(\d+)\]", step)]
    return step, [kernel.run(texts.get(run.number, run.code), run.cell_id) for run in named]
