"""Carry out one program on a copy, with its edits and without what is left out."""

from __future__ import annotations

import ast
import asyncio
import builtins
import functools
import inspect
import itertools
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from ipy_inplace.core.journal import ABSENT
from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.observe.observer import LiveRun
from ipy_inplace.run.cell_snapshot import UNBOUND, CellRun
from ipy_inplace.run.cells import Cells
from ipy_inplace.run.leaving_out import ANNOUNCE, UNAVAILABLE, LeftOut
from ipy_inplace.run.steps import PASSES, Call, Resumed, Step
from ipy_inplace.sandbox.run import OnCopy
from ipy_inplace.source.bytecode import RESUME, nested_code
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.ownership import is_library, users_file
from ipy_inplace.source.plain import RUN_SCRIPT
from ipy_inplace.source.text import Source

Program = Cells | Step
Edits = Mapping[str, Source]
"""Edited cells and files, by their `key`."""
NO_EDITS: Edits = MappingProxyType({})
StandIns = Mapping[str, Sequence[Source]]
"""For the `key` of a text that live functions may come from, the texts that they are to have."""


class Execution:
    """The state of one run that outlasts the sandbox starting it again."""

    def __init__(
        self,
        program: Program,
        edits: Edits,
        stand_ins: StandIns,
        left_out: LeftOut,
        namespace: dict[str, Any],
        history: Sequence[CellRun],
        sources: SourceIndex,
    ) -> None:
        self.cell: CellRun | None = None
        """The cell that is running, or was when the run ended."""
        self.failed_cells: set[CellRun] = set()
        self.passes = 0
        """How many passes of a step were begun."""
        self.program, self._edits, self._left_out = program, edits, left_out
        self._namespace, self._sources, self._stand_ins = namespace, sources, stand_ins
        self._runs = program.runs if isinstance(program, Cells) else ()
        self._span = _from_first_to_last(self._runs, history)
        self.returned: object = None
        """What a call gave back. Its caller would have it, so it lives until the run is over."""
        # A file that has changed since would give the re-run other code than the user's run had.
        self._reloaded = list(filter(sources.holds, _first_imported(self._runs, history)))
        self.callers = () if isinstance(program, Cells) else program.callers
        self._compiled: dict[Source, CodeType] = {}

    def bindings(self, tensors: Mapping[int, Any]) -> dict[str, object]:
        """Return what the cells' names were bound to before they first ran."""
        bindings = {} if isinstance(self.program, Cells) else dict(self.program.bindings)
        for run in self._runs[::-1]:
            noted = run.bindings(self._namespace, tensors).items()
            bindings |= {
                n: ABSENT if v is UNBOUND else v for n, v in noted if n in run.source.names
            }
        for source in (self._version(run.source) for run in self._runs):
            for name in source.plain.skipped_targets | self._left_out.assigned_names(source):
                bindings.pop(name, None)
        return bindings

    def edit_function(self, function: FunctionType) -> None:
        """Give an existing function, and so the existing instances, the edited code."""
        if not (self._edits or self._stand_ins or self._left_out.is_any):
            return
        source, _ = self._sources.locate(function.__code__) or (None, None)
        if source is None:
            return
        is_changed = source.key in self._edits or self._left_out.touches(source)
        for text in self._stand_ins.get(source.key, [source] if is_changed else []):
            twin = self._sources.counterpart(function.__code__, self._code(text))
            if twin and twin.co_freevars == function.__code__.co_freevars:
                function.__code__ = twin
                return

    def perform(self, on_copy: OnCopy, live: LiveRun) -> BaseException | None:
        """Run the program, and return what its last part raised.

        Earlier cells may fail, as they did.
        """
        program = self.program
        on_copy.set(builtins, UNAVAILABLE, on_copy.unavailable(Reason(Refusal.LEFT_OUT_RESULT)))
        on_copy.set(builtins, ANNOUNCE, functools.partial(_announce, live))
        on_copy.set(builtins, RUN_SCRIPT, self._run_script)
        if widgets := sys.modules.get("ipywidgets"):  # it would show the error and swallow it
            on_copy.set(on_copy.copy(widgets.Output), "__exit__", lambda *_: None)
        if isinstance(program, Call):
            return on_copy.attempt(functools.partial(self._call, program, on_copy))
        if isinstance(program, Resumed):
            return on_copy.attempt(functools.partial(self._resume, program, on_copy))
        for module in map(on_copy.copy, self._reloaded):
            if source := self._sources.file(str(module.__file__)):
                on_copy.attempt(functools.partial(evaluate, self._code(source), vars(module)))
        error = None
        for run in self._span:
            if run not in self._runs:
                for listener in live.on_skipped_cell:
                    listener(run.source)
                continue
            self.cell = run
            if run.random:
                run.random.restore()
            code = self._code(run.source)
            error = on_copy.attempt(functools.partial(evaluate, code, self._namespace))
            self.failed_cells.update([run] if error else [])
        return error

    def _version(self, source: Source) -> Source:
        if source.file:  # a module's own code may run again too
            source = self._stand_ins.get(source.key, [source])[0]
        return self._edits.get(source.key, source)

    def _code(self, source: Source) -> CodeType:
        version = self._version(source)
        if not self._left_out.touches(version) or version.plain.tree is None:
            return self._sources.compile(version)
        if version not in self._compiled:
            body = self._left_out.rewritten(version, version.plain.tree.body)
            self._compiled[version] = self._sources.compile(version, ast.Module(body, []))
        return self._compiled[version]

    def _count_passes(self, most: int) -> Iterator[int]:
        for self.passes in range(1, most + 1):
            yield self.passes

    def _call(self, call: Call, on_copy: OnCopy) -> None:
        function, args, kwargs = on_copy.copy(call.parts())
        for _ in self._count_passes(call.passes):
            self.returned = function(*args, **kwargs)

    def _resume(self, step: Resumed, on_copy: OnCopy) -> None:
        version, filename = self._version(step.source), step.frame.f_code.co_filename
        tree = step.tree(version, functools.partial(self._left_out.rewritten, version))
        if is_library(filename):
            code = compile(tree, filename, "exec", dont_inherit=True)
        else:
            code = self._sources.compile(version, tree)
        on_copy.set(builtins, PASSES, self._count_passes(step.passes))
        if (variables := step.variables) is None:
            evaluate(code, step.frame.f_globals)
            return
        (maker,) = (part for part in nested_code(code) if part.co_name == RESUME)
        function = FunctionType(maker, step.frame.f_globals)(step.frame.f_locals.get("__class__"))
        function(**{name: on_copy.copy(value, name) for name, value in variables.items()})

    def _run_script(self, line: str) -> None:
        """Stand in for `%run`, as far as it runs a Python file."""
        expanded = sys.modules["IPython"].get_ipython().var_expand(line, depth=1)
        words = split_command(expanded, is_posix=os.name != "nt")
        arguments = list(itertools.dropwhile(lambda word: word.startswith("-"), words))
        path = arguments[0] if arguments else ""
        source = self._sources.file(path) or self._sources.file(path + ".py")
        if source is None or source.plain.tree is None:
            raise FileNotFoundError(f"%run {line} is not a Python file")
        shares = "-i" in words[: len(words) - len(arguments)]
        scope = self._namespace if shares else {"__name__": "__main__", "__file__": source.file}
        before, sys.argv = sys.argv, arguments
        try:
            evaluate(self._code(source), scope)
        finally:
            sys.argv = before
            self._namespace.update({k: v for k, v in scope.items() if not k.startswith("__")})


def _announce(live: LiveRun, names: Sequence[str]) -> None:
    for listener in live.on_left_out:
        listener(sys._getframe(1), names)


def _from_first_to_last(runs: Sequence[CellRun], history: Sequence[CellRun]) -> Sequence[CellRun]:
    """Return `runs`, with the runs of the history that lie between them."""
    return history[history.index(runs[0]) : history.index(runs[-1]) + 1] if runs else ()


def split_command(line: str, is_posix: bool) -> list[str]:
    """Split a line as `%run` does: on Windows, a backslash is part of a path."""
    return (
        shlex.split(line) if is_posix else [w.strip("\"'") for w in shlex.split(line, posix=False)]
    )


def evaluate(code: CodeType, scope: dict[str, Any]) -> None:
    result = eval(code, scope)
    if code.co_flags & inspect.CO_COROUTINE:
        # The kernel's own loop is waiting for us, so top-level `await` needs another.
        outer, loop = asyncio._get_running_loop(), asyncio.new_event_loop()
        task = asyncio.current_task(outer) if outer else None
        if outer and task:  # from Python 3.14 on, a thread is in one task at a time
            asyncio.tasks._leave_task(outer, task)
        asyncio._set_running_loop(None)
        try:
            loop.run_until_complete(result)
        finally:
            loop.close()
            asyncio._set_running_loop(outer)
            if outer and task:
                asyncio.tasks._enter_task(outer, task)


def _first_imported(runs: Sequence[CellRun], history: Sequence[CellRun]) -> list[ModuleType]:
    """Return the user's modules that `runs` were the first to import, and so found in a fresh
    state.
    """
    first: dict[str, CellRun] = {}
    for run in history if runs else ():
        for name in _imports(run.source) if "import" in run.source.text else ():
            first.setdefault(name, run)
    modules = (sys.modules.get(name) for name, run in first.items() if run in runs)
    return [module for module in modules if module and users_file(module)]


def _imports(source: Source) -> Iterator[str]:
    for node in source.nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
