"""Put a fix to work in the running session and in the user's files, and take it back."""

from __future__ import annotations

import ast
import re
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import GeneratorType
from typing import Any

import torch

from ipy_inplace.apply import files, layers
from ipy_inplace.apply.cell_text import LineMap, statements_of
from ipy_inplace.apply.holdings import Holdings
from ipy_inplace.apply.live import Update, globals_of, users_functions
from ipy_inplace.apply.progress import stop_of
from ipy_inplace.apply.resume import next_run
from ipy_inplace.apply.skipping import Unfinished
from ipy_inplace.core.causes import InferenceTensor
from ipy_inplace.core.journal import Journal
from ipy_inplace.core.outcomes import NextRun
from ipy_inplace.core.records import Edit, Finding, Fix
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.statements import IMPORTS
from ipy_inplace.source.text import FUNCTIONS, Source
from ipy_inplace.source.versions import is_same_cell

_HOOK = re.compile(r"\.register_\w*hook\(")


class NotApplied(Exception):
    """Nothing was changed, because the text to edit is no longer there or cannot be written."""

    def __init__(self, edit: Edit, write_error: OSError | UnicodeError | None = None) -> None:
        super().__init__(edit.label)
        self.edit, self.write_error = edit, write_error


@dataclass(frozen=True)
class Applied:
    """A fix that is at work. It keeps none of the user's objects alive."""

    fix: Fix
    next_run: NextRun
    switched: tuple[tuple[weakref.ref[torch.nn.Module], str], ...]
    """Layers, each with the setting that was turned off."""
    mended: tuple[Edit, ...]
    """The edits that were in their files beforehand."""


def apply(
    fix: Fix, findings: Sequence[Finding], runs: Sequence[CellRun], namespace: dict[str, object]
) -> Applied:
    """Put all of a fix to work, or nothing. From then on, `runs` have the cells' new text."""
    with _Change(fix.edits, runs, namespace) as change:
        unfinished, switches = _unfinished(fix, findings, change)
        change.perform()
        for layer, name in switches:
            change.journal.set(layer, name, False)
        sources = SourceIndex([run.source for run in runs], namespace)
        lines = LineMap(change.sources.notebook, sources.notebook)
        stop = stop_of(findings, runs, change.sources, lines, change.holdings)
        scripts = _scripts(findings, sources)
        left = next_run(fix, findings, lines, unfinished, change.holdings, stop, scripts)
    switched = tuple((weakref.ref(layer), name) for layer, name in switches)
    return Applied(fix, left, switched, tuple(change.mended))


def undo(applied: Applied, runs: Sequence[CellRun], namespace: dict[str, object]) -> None:
    """Make the edits in reverse, also in whatever was defined from the new text since."""
    with _Change([*map(reverse, applied.fix.edits)], runs, namespace) as change:
        change.perform()
        for reference, name in applied.switched:
            if (layer := reference()) is not None:
                change.journal.set(layer, name, True)


def reverse(edit: Edit) -> Edit:
    older = tuple(map(reverse, edit.older))
    return replace(edit, source=edit.original, original=edit.source, older=older)


class _Change:
    """Edits that fit the cells and files as they are now. An error takes back what was done."""

    def __init__(
        self, edits: Sequence[Edit], runs: Sequence[CellRun], namespace: dict[str, object]
    ) -> None:
        self.journal, self.holdings = Journal(), Holdings(namespace)
        self.namespace, self._edits, self._runs = namespace, edits, runs
        self.sources = SourceIndex([run.source for run in runs], namespace)
        self.mended: list[Edit] = []
        """The edits of files that have their new text already."""

    def __enter__(self) -> _Change:
        old = [(version, text) for edit in self._edits for version, text in self._versions(edit)]
        functions = users_functions()
        self.updates = [Update(version, text, self.sources, functions) for version, text in old]
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.sources.close()
        if error is not None:
            self.journal.undo()

    def _versions(self, edit: Edit) -> Iterator[tuple[Source, str]]:
        if edit.file:
            source = self.sources.file(edit.file)
            if source and files.holds(edit, edit.source):  # the live code may still be the old one
                self.mended.append(edit)
                self.sources.use_file(source := replace(source, text=edit.original))
            elif source is None or not files.holds(edit, edit.original):
                raise NotApplied(edit)
            yield source, edit.source
            return
        cells = self.sources.cells
        for shown in self.sources.notebook.now([edit.cell]):
            if shown.text not in (edit.original, edit.source):
                raise NotApplied(edit)
        for part in (*edit.older, edit):
            named = Source(part.original, cell_id=part.cell_id)
            same = (c for c in cells[::-1] if c.text == named.text and is_same_cell(c, named))
            if part.source != part.original and (cell := next(same, None)):
                yield cell, part.source

    def perform(self) -> None:
        for edit in self._edits:
            if edit.file and edit not in self.mended:
                try:
                    files.write(edit, edit.source)
                except (OSError, UnicodeError) as error:
                    raise NotApplied(edit, error) from None
                self.journal.on_undo(files.write, edit, edit.original)
        for update in self.updates:
            update.perform(self.journal)
            # Later reports then point into the new text, and re-run that.
            for run in self._runs if update.old.file is None else ():
                if run.source.text == update.old.text and is_same_cell(run.source, update.old):
                    is_last = run.source is update.old
                    twin = replace(
                        run.source, text=update.new.text, modules={}, replaces=run.source
                    )
                    self.journal.set(run, "source", update.new if is_last else twin)

    def code_afterwards(self) -> layers.Scopes:
        new = {update.old: update.new for update in self.updates}
        everything = (*self.sources.notebook.cells, *self.sources.users_files())
        return [(new.get(s, s), globals_of(s, self.namespace) or {}) for s in everything]


def _unfinished(
    fix: Fix, findings: Sequence[Finding], change: _Change
) -> tuple[Unfinished, list[layers.Switch]]:
    """Sort the edits that new code alone does not carry out: switches, and all the rest."""
    left, switches = Unfinished(), []
    everywhere, holdings = change.code_afterwards(), change.holdings
    functions, is_setup_found = set(), False
    for update in change.updates:
        left.definitions |= update.missed
        left.reload |= bool(update.missed and update.old.file)
        left.variables |= holdings.holding(holdings.names, partial(_runs_old_code, update))
        for old, new in update.changes:
            path, scope = update.path(old, new), update.scope or change.namespace
            found = layers.switches(layers.Edited(update.old, old, new, scope), everywhere)
            switches += found or []
            left.has_old_hook |= bool(fix.edits_setup and old and _HOOK.search(ast.unparse(old)))
            if found is not None or isinstance(new, FUNCTIONS):
                is_setup_found = True
            elif new is None or isinstance(new, IMPORTS):
                continue
            elif not path and update.old.file:
                left.reload |= update.scope is not None
            elif not path:
                around = {new, *update.new.ancestors(new)}
                left.statements |= around.intersection(statements_of(update.new))
            elif path[1:] and path[-1] == "__init__":
                is_setup_found = True
                left.variables |= (made := holdings.instances(path[-2]))
                left.definitions.update(path[:1] if made else ())
            else:
                functions.add((path[0], update.old.file))
    if fix.edits_setup and not is_setup_found:  # then it is in a function that builds something
        left.definitions.update(name for name, _ in functions)
        left.reload |= any(file for _, file in functions)
    if fix.edits_setup and any(isinstance(finding.cause, InferenceTensor) for finding in findings):
        left.variables |= holdings.holding(holdings.names, _is_inference_tensor)
    return left, switches


def _is_inference_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.is_inference()


def _runs_old_code(update: Update, value: object) -> bool:
    """Whether a value cannot take new code, like a generator that has begun, or TorchScript."""
    if type(value) is GeneratorType:
        return value.gi_code in update.retired
    if issubclass(type(value), torch.jit.ScriptModule):
        edited = {name for change in update.changes for name in update.path(*change)}
        return getattr(value, "original_name", None) in edited
    return False


def _scripts(findings: Sequence[Finding], sources: SourceIndex) -> list[Source]:
    """Return the files that `%run` starts from their top."""
    frames = [frame for f in findings[:1] if f.needed for frame in f.needed.own_frames]
    files = (sources.file(frame.file) for frame in frames if frame.file and not frame.function)
    return list(filter(None, files))
