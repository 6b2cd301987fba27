"""Run a plan inside the sandbox, with or without edits."""

from __future__ import annotations

import ast
import asyncio
import functools
import inspect
import itertools
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ipy_inplace.run.cell_snapshot import UNBOUND, CellRun
from ipy_inplace.run.plans import Cells, Plan
from ipy_inplace.run.resuming import PASSES, LoopBody
from ipy_inplace.sandbox import ABSENT, Stage
from ipy_inplace.source.index import SourceIndex, nested_code
from ipy_inplace.source.ownership import users_file
from ipy_inplace.source.syntax import RUN_SCRIPT
from ipy_inplace.source.text import Source

Edited = Mapping[str, Source]
"""Edited cells and files, by their `key`."""


class Performance:
    def __init__(
        self,
        plan: Plan,
        edited: Edited,
        namespace: dict[str, Any],
        history: Sequence[CellRun],
        sources: SourceIndex,
    ) -> None:
        self.current: CellRun | None = None
        """The cell that is running, or was when the run ended."""
        self._plan, self._edited = plan, edited
        self._namespace, self._catalog = namespace, sources
        self._runs = plan.runs if isinstance(plan, Cells) else ()
        self._reloaded = _first_imported(self._runs, history)

    def needs(self) -> dict[str, Any]:
        """The arguments that tell the sandbox what to copy."""
        plan = self._plan
        units = [run.unit for run in self._runs] if isinstance(plan, Cells) else [plan.unit]
        bindings: dict[str, object] = {}
        for run in self._runs[::-1]:
            noted = run.bindings().items()
            bindings |= {n: ABSENT if v is UNBOUND else v for n, v in noted if n in run.unit.names}
        for name in itertools.chain(*(unit.plain.skipped_targets for unit in units)):
            bindings.pop(name, None)
        extras: dict[str, object] = {module.__name__: module for module in self._reloaded}
        if isinstance(plan, LoopBody):
            extras |= {"<module>": plan.module, "<locals>": plan.variables}
        else:
            extras |= {"<script>": [m for unit in units for m in self._script_modules(unit)]}
        names = {name for unit in units for name in self._version(unit).names}
        return {"names": names | self._added_names(), "bindings": bindings, "extras": extras}

    def _added_names(self) -> set[str]:
        edits = self._edited.values()
        return {name for unit in edits for name in unit.names if unit.cell is not None}

    def _script_modules(self, unit: Source) -> list[ModuleType]:
        """A script that is `%run` reaches the user's modules through its own imports."""
        has_script = RUN_SCRIPT in unit.names
        return [m for m in list(sys.modules.values()) if has_script and users_file(m)]

    def perform(self, stage: Stage) -> BaseException | None:
        """What the last step raised. Earlier cells may fail, as they may have the first time."""
        self._swap_edited_functions(stage)
        if widgets := sys.modules.get("ipywidgets"):  # it would show the error and swallow it
            stage.set(widgets.Output, "__exit__", lambda *_: None)
        if isinstance(self._plan, LoopBody):
            return stage.attempt(functools.partial(self._repeat, self._plan, stage))
        for module in self._reloaded:
            if unit := self._catalog.file(str(module.__file__)):
                stage.attempt(functools.partial(self._execute, unit, vars(module)))
        self._namespace[RUN_SCRIPT] = self._run_script
        error = None
        for run in self._runs:
            self.current = run
            if run.random:
                run.random.restore()
            error = stage.attempt(functools.partial(self._execute, run.unit, self._namespace))
        return error

    def _version(self, unit: Source) -> Source:
        edited = self._edited.get(unit.key)
        return unit if edited is None else edited

    def _execute(self, unit: Source, scope: dict[str, Any]) -> None:
        evaluate(self._catalog.compile(self._version(unit)), scope)

    def _run_script(self, line: str) -> None:
        """`%run`, as far as it runs a Python file."""
        words = shlex.split(line)
        arguments = list(itertools.dropwhile(lambda word: word.startswith("-"), words))
        path = arguments[0] if arguments else ""
        unit = self._catalog.file(path) or self._catalog.file(path + ".py")
        if unit is None or unit.plain.tree is None:
            raise FileNotFoundError(f"%run {line} is not a Python file")
        shares = "-i" in words[: len(words) - len(arguments)]
        scope = self._namespace if shares else {"__name__": "__main__", "__file__": unit.file}
        before, sys.argv = sys.argv, arguments
        try:
            self._execute(unit, scope)
        finally:
            sys.argv = before
            self._namespace.update({k: v for k, v in scope.items() if not k.startswith("__")})

    def _repeat(self, plan: LoopBody, stage: Stage) -> None:
        unit = self._version(plan.unit)
        scope = self._namespace if plan.module is None else vars(plan.module)
        variables: Any = stage.extras["<locals>"]
        scope[PASSES] = plan.passes()
        evaluate(self._catalog.compile(unit, plan.tree(unit)), scope)
        if variables is not None:
            scope.pop(plan.function_name())(**variables)

    def _swap_edited_functions(self, stage: Stage) -> None:
        """Existing functions, and so existing instances, take on the edits."""
        for function in stage.functions if self._edited else ():
            twin = self._edited_code(function)
            if twin and twin.co_freevars == function.__code__.co_freevars:
                stage.set(function, "__code__", twin)

    def _edited_code(self, function: FunctionType) -> CodeType | None:
        code = function.__code__
        unit, placement = self._catalog.locate(code) or (None, None)
        if unit is None or unit.key not in self._edited:
            return None
        line = placement.get(code.co_firstlineno, (0,))[0] if placement else code.co_firstlineno
        # The whole unit is compiled, since a method compiled alone would lose `super()`.
        old, new = (
            [c for c in nested_code(self._catalog.compile(u)) if c.co_qualname == code.co_qualname]
            for u in (unit, self._version(unit))
        )
        pairs = zip(old, new, strict=False)
        return next((twin for before, twin in pairs if before.co_firstlineno == line), None)


def evaluate(code: CodeType, scope: dict[str, Any]) -> None:
    result = eval(code, scope)
    if code.co_flags & inspect.CO_COROUTINE:
        # The kernel's own loop is waiting for us, so top-level `await` needs another.
        outer, loop = asyncio._get_running_loop(), asyncio.new_event_loop()
        asyncio._set_running_loop(None)
        try:
            loop.run_until_complete(result)
        finally:
            loop.close()
            asyncio._set_running_loop(outer)


def _first_imported(runs: Sequence[CellRun], history: Sequence[CellRun]) -> list[ModuleType]:
    """The user's modules that `runs` were the first to import, and so found in a fresh state."""
    first: dict[str, CellRun] = {}
    for run in history if runs else ():
        for name in _imports(run.unit) if "import" in run.unit.text else ():
            first.setdefault(name, run)
    modules = (sys.modules.get(name) for name, run in first.items() if run in runs)
    return [module for module in modules if module and users_file(module)]


def _imports(unit: Source) -> Iterator[str]:
    for node in unit.nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
