"""Give the live functions, classes and modules the code of an edited cell or file."""

from __future__ import annotations

import ast
import gc
import itertools
import linecache
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from types import CodeType, FunctionType, MethodType
from typing import Any, cast

from ipy_inplace.core.journal import Journal
from ipy_inplace.diagnosis.names import reachable
from ipy_inplace.source.bytecode import nested_code
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.ownership import (
    is_users_function,
    is_users_module,
    module_globals,
    module_of,
)
from ipy_inplace.source.syntax.statements import (
    IMPORTS,
    changed_statements,
    qualified_name,
    top_statements,
)
from ipy_inplace.source.syntax.variables import bound_names
from ipy_inplace.source.text import FUNCTIONS, Source

_WRAPPED = ("__wrapped__", "__func__", "func", "fget")
_serial = itertools.count(1)


def users_functions() -> list[FunctionType]:
    """Return every function of the user's, also those in an old class, a hook or a closure."""
    everything = [*gc.get_objects(), *(_from_modules() if gc.get_freeze_count() else ())]
    return list(dict.fromkeys(filter(is_users_function, everything)))


def _from_modules() -> Iterator[object]:
    """Yield the functions in the user's modules, which the collector misses after `gc.freeze`."""
    scopes = [module_globals(m) for m in list(sys.modules.values()) if is_users_module(m)]
    values = [value for _, value in reachable(scopes, with_private=True)]
    kinds = {value if issubclass(type(value), type) else type(value) for value in values}
    members = [member for kind in kinds for base in kind.__mro__ for member in vars(base).values()]
    wrappers = (FunctionType, MethodType, staticmethod, classmethod, property, cached_property)
    for value in (*values, *members):
        if type(value) in wrappers:
            yield from (value, _unwrapped(value))


def globals_of(source: Source, namespace: dict[str, object]) -> dict[str, Any] | None:
    """Return a source's globals, or None for a file that is no imported module."""
    if source.file is None:
        return namespace
    return module_globals(module) if (module := module_of(source.file)) else None


class Update:
    """The step from one text of a cell or file to another. Making it changes nothing yet."""

    def __init__(
        self, old: Source, text: str, sources: SourceIndex, functions: Sequence[FunctionType]
    ) -> None:
        self.old = old
        self.new = replace(old, text=text, modules={})
        if old.file is None:
            name = f"<applied {next(_serial)} to {old.label}>"
            self.new = replace(self.new, compiled_as=name, replaces=old)
        self.changes = list(changed_statements(old, self.new))
        self.namespace = cast(dict[str, Any], sources.namespace)
        self.scope = globals_of(old, self.namespace)
        self.missed: set[str] = set()
        """The top-level names of edited functions that cannot take the new code."""
        self.retired: set[CodeType] = set()
        """The old code of the edited functions."""
        self._swaps: list[tuple[FunctionType, CodeType]] = []
        self._plan(sources, functions)

    def _plan(self, sources: SourceIndex, functions: Sequence[FunctionType]) -> None:
        whole = self._compile(top_statements(self.new))
        edited = {".".join(self.path(*change)) for change in self.changes}
        for function in functions:
            code = function.__code__
            source, _ = sources.locate(code) or (None, None)
            if source is None or (source.file, source.text) != (self.old.file, self.old.text):
                continue
            twin = sources.counterpart(code, whole)
            is_edited = code.co_qualname.replace(".<locals>", "") in edited
            if is_edited:
                self.retired.update(nested_code(code))
            if twin and twin.co_freevars == code.co_freevars:
                self._swaps.append((function, twin))
            elif is_edited:
                self.missed.add(code.co_qualname.partition(".")[0])

    def path(self, old: ast.stmt, new: ast.stmt) -> list[str]:
        """Return the classes and functions around a change."""
        return qualified_name(self.old, old) if old else qualified_name(self.new, new)

    def _compile(self, body: list[ast.stmt]) -> CodeType:
        name = self.new.compiled_as or self.new.file or ""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            return compile(ast.Module(body, []), name, "exec", flags, dont_inherit=True)

    def perform(self, journal: Journal) -> None:
        if name := self.new.compiled_as:  # for tracebacks, the debugger and TorchScript
            linecache.cache[name] = (0, None, [f"{line}\n" for line in self.new.plain.lines], name)
        for function, code in self._swaps:
            journal.on_undo(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        if self.scope is None:
            return
        for statement in self._to_execute(self.scope):
            before = {name: self.scope.get(name) for name in bound_names(statement)}
            journal.keep_contents(self.scope)
            exec(self._compile([statement]), self.scope)
            for name, value in before.items():  # as left by `from helper import name`
                if value is not None and self.namespace.get(name) is value:
                    journal.keep_contents(self.namespace)
                    self.namespace[name] = self.scope[name]
        for old, new in self.changes:
            if old and isinstance(new, FUNCTIONS) and len(path := self.path(old, new)) == 1:
                self._decorate(self.scope.get(path[0]), new, journal)

    def _to_execute(self, scope: dict[str, object]) -> Iterator[ast.stmt]:
        """Yield new imports and helpers, and functions that a decorator has replaced."""
        added = [new for _, new in self.changes]
        around = {path[0] for change in self.changes if (path := self.path(*change))}
        for statement in top_statements(self.new):
            if isinstance(statement, (*IMPORTS, *FUNCTIONS)) and statement in added:
                yield statement
            elif isinstance(statement, FUNCTIONS) and statement.name in around & scope.keys():
                is_opaque = statement.decorator_list and not _unwrapped(scope[statement.name])
                yield from [statement] if is_opaque else []

    def _decorate(self, owner: Any, method: Any, journal: Journal) -> None:
        """Apply a method's decorators again. Executing its `def` alone would lose `super()`."""
        value: Any = isinstance(owner, type) and _unwrapped(vars(owner).get(method.name))
        if value:
            for decorator in reversed(method.decorator_list):
                value = eval(ast.unparse(decorator), self.scope, dict(vars(owner)))(value)
            if hasattr(value, "__set_name__"):
                value.__set_name__(owner, method.name)
            journal.set(owner, method.name, value)


def _unwrapped(value: object) -> FunctionType | None:
    """Return the user's own function under its decorators."""
    for _ in range(20):
        if is_users_function(value):
            return _unwrapped(vars(value).get("__wrapped__")) or value
        value = next(filter(None, (getattr(value, name, None) for name in _WRAPPED)), None)
    return None
