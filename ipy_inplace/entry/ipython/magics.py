"""`%inplace`, `%%gradcheck` and the settings."""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import cell_magic, line_magic, magics_class

from ipy_inplace.core.records import Edit, Fix, Handover
from ipy_inplace.entry import latest
from ipy_inplace.entry.ipython.handler import Handler
from ipy_inplace.entry.ipython.settings import Settings

_USAGE = (
    "use %inplace [on | off | watch | guard [off] | apply [N] | undo | fix [N] | "
    "(replay | check) [--budget SECONDS] [--allow PACKAGE…]]"
)
_STATUS = {
    "on": "ipy_inplace is on: a cell that fails with an in-place error gets a report.",
    "off": "ipy_inplace is off: only cells with %%gradcheck get a report.",
    "watch": "ipy_inplace is watching: every cell is tracked as it runs.",
}
_GUARD = {
    True: "The guard is on: a step that would read a NaN or an infinity raises instead.",
    False: "The guard is off.",
}


@magics_class
class InplaceMagics(Settings):
    """The magics, and the handler that they steer."""

    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell=shell)
        self.handler = Handler(shell, self)
        self.handler.set_guard(self.guard)
        self.observe(lambda change: self.handler.set_guard(change["new"]), "guard")

    @cell_magic
    def gradcheck(self, line: str, cell: str) -> None:
        """Check whether a cell trains; this is not torch.autograd.gradcheck.

        Usage: %%gradcheck [--strict]

        The cell runs once, for real, under tracking. The report names in-place errors, gradients
        that are wrong or missing, and steps that do not do their work.
        Tracking carries over from one such cell to the next.

        --strict  Raise at the write itself, so that %debug opens in the guilty frame, and at the
                  first backward call that gives a non-finite gradient.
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
        %inplace guard [off]                stop a step that would read a non-finite gradient
        %inplace replay [--budget SECONDS]  re-run the last failure now
        %inplace replay --allow PACKAGE…    and let it call these packages for real
        %inplace apply [N]                  put fix N to work now, and keep the weights
        %inplace undo                       take the last apply back
        %inplace fix [N]                    only hand over the patched code of fix N
        %inplace check                      compare your own edit with the code that failed

        Settings: %config InplaceMagics
        """
        match line.partition("#")[0].replace("=", " ").split():
            case []:
                self._show_again()
            case ["on" | "off" | "watch" as mode]:
                if mode != "watch":
                    self.handler.stop()
                self.handler.mode = mode
                self.guard = self.guard and mode != "off"
                print(_STATUS[mode])
            case ["guard"] | ["guard", "on" | "off"] as words:
                self.guard = words[-1] != "off"
                if self.guard and self.handler.mode == "off":
                    self.handler.mode = "on"
                print(_GUARD[self.guard])
            case ["replay", *options]:
                self._replay(*self._rerun_options(options))
            case ["check", *options]:
                self.handler.check(*self._rerun_options(options))
            case ["fix" | "apply" as command]:
                self._take_fix(command, 1)
            case ["fix" | "apply" as command, number]:
                self._take_fix(command, _positive(number, int, command))
            case ["undo"]:
                self._conclude(self.handler.applier.undo())
            case _:
                raise UsageError(f"{line.strip()!r} is not understood; {_USAGE}")

    def _show_again(self) -> None:
        if report := latest.last_report():
            self.handler.reporter.new_output().finish(report)
        else:
            guard = [_GUARD[True]] if self.guard else []
            print(_STATUS[self.handler.mode], *guard, "There is no report yet.")

    def _rerun_options(self, options: list[str]) -> tuple[float, list[str]]:
        """The budget, and the packages to allow."""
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
        return budget, allow

    def _replay(self, budget: float, allow: list[str]) -> None:
        failure = self.handler.last_failure()
        if failure is None:
            print("The last error was no in-place error. Run the failing cell again.")
        else:
            self.handler.replay(*failure, budget, allow)

    def _take_fix(self, command: str, number: int) -> None:
        offer = self.handler.applier.offer
        if offer is None or not offer.fixes:  # as when Run All meets a command that was left in
            print("There is no fix on offer, so nothing was changed.")
        elif number > len(offer.fixes):
            raise UsageError(f"there is no fix {number}: the last report has {len(offer.fixes)}")
        elif command == "fix":
            self._show_fix(offer.fixes[number - 1], number)
        else:
            self._conclude(self.handler.applier.apply(offer, number))

    def _show_fix(self, fix: Fix, number: int) -> None:
        from ipy_inplace.display.wording import applying

        print(f"Fix {number} ({fix.verdict}): {fix.title}.")
        for edit in fix.edits:
            if edit.file:
                _print_diff(edit)
        self._hand_over([edit for edit in fix.edits if not edit.file], None)
        print(applying.after_edit(fix))

    def _conclude(self, handover: Handover) -> None:
        if handover.is_refusal:
            raise UsageError(handover.said)  # so that Run All does not go on as if it had worked
        print(handover.said)
        self._hand_over(handover.edits, handover.code)
        if handover.next_step:
            print(handover.next_step)

    def _hand_over(self, edits: Sequence[Edit], code: str | None) -> None:
        from ipy_inplace.display.wording import applying

        # A front end takes only one new cell per run.
        for edit in edits if code else edits[:-1]:
            print(applying.printed_cell(edit))
        if code or edits:
            self.shell.set_next_input(code or edits[-1].source.rstrip("\n"), replace=False)
        if edits and not code:
            print(applying.new_cell(edits[-1]))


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
    from ipy_inplace.display.diff import printable_diff
    from ipy_inplace.source.ownership import working_folder

    file = os.path.realpath(edit.file or "")
    # `git apply` counts paths from the top of a checkout, and from the working folder elsewhere.
    root = next((p for p in Path(file).parents if (p / ".git").exists()), None)
    here = Path(working_folder() or file)
    root = root or (here if here in Path(file).parents else Path(file).parent)
    print(f"Save this diff, and run `git apply` on it in {root}:\n")
    print(printable_diff(edit, Path(file).relative_to(root).as_posix()))
