"""`%inplace`, `%%gradcheck` and the settings."""

from __future__ import annotations

import itertools
import math
import os
import sys
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import cell_magic, line_magic, magics_class

from ipy_inplace.entry import latest
from ipy_inplace.entry.ipython.handler import Handler
from ipy_inplace.entry.ipython.settings import Settings
from ipy_inplace.records import Edit, Fix, source_label

_USAGE = "use %inplace [on | off | watch | replay [--budget SECONDS] [--allow PACKAGE…] | fix [N]]"
_STATUS = {
    "on": "ipy_inplace is on: a cell that fails with an in-place error gets a report.",
    "off": "ipy_inplace is off: only cells with %%gradcheck get a report.",
    "watch": "ipy_inplace is watching: every cell is tracked as it runs.",
}


@magics_class
class InplaceMagics(Settings):
    """The magics, and the handler that they steer."""

    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell=shell)
        self.handler = Handler(shell, self)

    @cell_magic
    def gradcheck(self, line: str, cell: str) -> None:
        """Check a cell for in-place faults; this is not torch.autograd.gradcheck.

        Usage: %%gradcheck [--strict]

        The cell runs once, for real, under tracking. The report names in-place errors, gradients
        that are wrong without an error, and tensors that a later backward would fail on.
        Tracking carries over from one such cell to the next.

        --strict  Raise at the write itself, so that %debug opens in the guilty frame.
        """
        if line.strip() in ("", "--strict"):
            raise UsageError("%%gradcheck works only at the top of a cell")
        raise UsageError(f"%%gradcheck takes --strict or nothing, not {line.strip()!r}")

    @line_magic
    def inplace(self, line: str) -> None:
        """Show the last report again, or control ipy_inplace.

        %inplace                            the last report, or the status
        %inplace on                         diagnose failing cells (the default)
        %inplace off                        do nothing
        %inplace watch                      track every cell, so that the lines need no re-run
        %inplace replay [--budget SECONDS]  re-run the last failure now
        %inplace replay --allow PACKAGE…    and let it call these packages for real
        %inplace fix [N]                    hand over the patched code of fix N

        Settings: %config InplaceMagics
        """
        match line.partition("#")[0].replace("=", " ").split():
            case []:
                self._show_again()
            case ["on" | "off" | "watch" as mode]:
                if mode != "watch":
                    self.handler.stop()
                self.handler.mode = mode
                print(_STATUS[mode])
            case ["replay", *options]:
                self._replay(options)
            case ["fix"]:
                self._hand_over(1)
            case ["fix", number]:
                self._hand_over(_positive(number, int, "fix"))
            case _:
                raise UsageError(f"{line.strip()!r} is not understood; {_USAGE}")

    def _show_again(self) -> None:
        if report := latest.last_report():
            self.handler.new_output().finish(report)
        else:
            print(_STATUS[self.handler.mode], "There is no report yet.")

    def _replay(self, options: list[str]) -> None:
        budget, allow = self.budget, list(self.allow)
        while options:
            match options:
                case ["--budget", seconds, *options]:
                    budget = _positive(seconds, float, "--budget")
                case ["--allow", *rest] if rest and not rest[0].startswith("-"):
                    names = list(itertools.takewhile(lambda word: not word.startswith("-"), rest))
                    allow += map(_package, names)
                    options = rest[len(names) :]
                case _:
                    raise UsageError(f"{' '.join(options)!r} is not understood; {_USAGE}")
        failure = self.handler.last_failure()
        if failure is None:
            print("The last error was no in-place error. Run the failing cell again.")
        else:
            self.handler.replay(*failure, budget, allow)

    def _hand_over(self, number: int) -> None:
        report = latest.last_report()
        fixes = report.fixes if report else ()
        if number > len(fixes):
            have = f"the last report has {len(fixes)}" if report else "there is no report yet"
            raise UsageError(f"there is no fix {number}: {have}")
        fix = fixes[number - 1]
        print(f"Fix {number} ({fix.verdict}): {fix.title}.")
        cells = [edit for edit in fix.edits if edit.cell is not None]
        for edit in fix.edits:
            if edit.cell is None:
                _print_diff(edit)
        # A front end takes only one new cell per run.
        for edit in cells[:-1]:
            print(f"Replace {source_label(edit.cell, None)} with:\n\n{edit.source.rstrip()}\n")
        if cells:
            self.shell.set_next_input(cells[-1].source.rstrip("\n"), replace=False)
            print(f"The new cell below replaces {source_label(cells[-1].cell, None)}.")
        print(_next_step(fix))
        if fix.rebuilds:
            print("That builds the model anew, so save trained weights first.")


def _positive(text: str, kind: Any, option: str) -> Any:
    try:
        if 0 < (number := kind(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise UsageError(f"{option} takes a positive number, not {text!r}")


def _package(name: str) -> str:
    if name not in sys.modules or "." in name:
        raise UsageError(f"--allow takes the import name of a package that is in use, not {name!r}")
    return name


def _print_diff(edit: Edit) -> None:
    from ipy_inplace.display.diff import unified_diff

    file = os.path.realpath(edit.file or "")
    # `git apply` counts paths from the top of a checkout, and from the working folder elsewhere.
    root = next((p for p in Path(file).parents if (p / ".git").exists()), None)
    root = root or (Path.cwd() if Path(file).is_relative_to(Path.cwd()) else Path(file).parent)
    print(f"Save this diff, and run `git apply` on it in {root}:\n")
    print(unified_diff(edit, Path(file).relative_to(root).as_posix()))


def _next_step(fix: Fix) -> str:
    if any(edit.cell is None for edit in fix.edits):
        return "Then reload the module or restart the kernel, and run the cells that use it again."
    return f"Then run {', '.join(source_label(cell, None) for cell in fix.rerun)} again."
