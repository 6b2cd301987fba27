"""Swap copies into the places that keep their identity: globals, classes and functions."""

from __future__ import annotations

import enum
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ipy_inplace.records import quoted
from ipy_inplace.sandbox import bystanders, kinds, torch_state
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.copying import ATOMS, Copier, Rule
from ipy_inplace.sandbox.journal import ABSENT, Journal, rebind, refill
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.memory import Memory
from ipy_inplace.sandbox.outcomes import Restart
from ipy_inplace.sandbox.owners import is_users_class, is_users_function, mentioned_globals
from ipy_inplace.sandbox.placeholders import Placeholder
from ipy_inplace.source.ownership import (
    is_library,
    is_users_globals,
    is_users_module,
    module_globals,
)

_EXACT_RESTARTS = 3
# torch.compile keeps its code among the globals of the function, and its cache outlives a re-run.
_COMPILER_GLOBALS = ("__compiled_fn", "__resume_at", "__import_", "__builtins_dict", "___")


@dataclass
class Missed:
    """What earlier passes used although no code mentions it."""

    names: set[str] = field(default_factory=set)
    modules: list[ModuleType] = field(default_factory=list)

    def __contains__(self, name: str) -> bool:
        return name in self.names or len(self.names) > _EXACT_RESTARTS


@dataclass
class _Scope:
    live: dict[str, Any]
    originals: dict[str, Any]
    reached: set[str] = field(default_factory=set)
    copies: dict[str, Any] = field(default_factory=dict)


class Swap:
    """Copies everything first, and changes nothing until `apply`."""

    def __init__(
        self, control: Control, memory: Memory, missed: Missed, rules: Mapping[Any, Rule]
    ) -> None:
        own: dict[Any, Rule] = {
            type: self._class,
            FunctionType: self._function,
            ModuleType: self._module,
        }
        self.copier = Copier(control, memory, {**kinds.RULES, **rules, **own})
        self.functions: list[FunctionType] = []
        self.whole_modules: set[int] = set()
        self.libraries: list[Any] = []
        """The library modules and classes that the user's code can reach by name."""
        self._control = control
        self._missed = missed
        self._scopes: dict[int, _Scope] = {}
        self._classes: list[type] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._cells: list[tuple[CellType, object]] = []
        self._contents: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._namespace: dict[str, Any] = {}
        self._lent: set[str] = set()
        streams = sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
        for shared in (*streams, sys.path, sys.argv, sys.modules):
            self.copier.remember(shared, shared)

    def prepare(
        self,
        namespace: dict[str, Any],
        names: Collection[str],
        bindings: Mapping[str, object],
        extras: Mapping[str, object],
    ) -> dict[str, object]:
        """Make the copies, and return those of `extras`."""
        self._namespace = namespace
        bound = {**namespace, **bindings}
        scope = self._scope(namespace, {k: v for k, v in bound.items() if v is not ABSENT})
        for registry in torch_state.global_hooks():
            self._in_place(self.copier.remember(registry, registry))
        self._reach(scope, names)
        copies = _Scope({}, dict(extras))
        self._reach(copies, extras)
        self.copier.later(lambda: self.copier.copy(self._missed.modules))
        self.copier.finish()
        return copies.copies

    def apply(self, journal: Journal) -> None:
        for scope in self._scopes.values():
            lent = self._lend(scope)
            journal.on_undo(_restore_globals, scope.live, dict(scope.live), lent)
            swapped = {name: self._stand_in(scope, name) for name in scope.originals}
            _restore_globals(scope.live, swapped, lent)
        for cls in self._classes:
            journal.on_undo(_restore_class, cls, dict(vars(cls)))
        for target, attribute, value in self._attributes:
            journal.set(target, attribute, value)
        for cell, value in self._cells:
            journal.on_undo(_fill_cell, cell, _cell_value(cell))
            _fill_cell(cell, value)
        for container, contents in self._contents:
            journal.keep_contents(container)
            refill(container, contents)

    def expect(self, *codes: CodeType) -> None:
        """Decline code that would rebind a global under a running thread."""
        for code in codes:
            if self._lent and not is_library(code.co_filename):
                self._refuse(self._lent & bystanders.rebound_by(code))

    def _scope(self, live: dict[str, Any], originals: dict[str, Any] | None = None) -> _Scope:
        if id(live) not in self._scopes:
            scope = _Scope(live, dict(live) if originals is None else originals)
            self._scopes[id(live)] = scope
            self.copier.remember(live, live)
            self._reach(scope, [name for name in scope.originals if name in self._missed])
        return self._scopes[id(live)]

    def _reach(self, scope: _Scope, names: Iterable[str]) -> None:
        def copy(name: str) -> None:
            if name in scope.originals:
                scope.copies[name] = self.copier.copy(scope.originals[name])
            if is_users_module(sys.modules.get(name)):  # it may be the subject of an import
                self.copier.copy(sys.modules[name])

        is_top = scope.live is self._namespace or id(scope.live) not in self._scopes
        for name in sorted(set(names) - scope.reached, key=str):
            if not (_is_machinery(name) and id(scope.live) in self._scopes):
                scope.reached.add(name)
                self.copier.later(lambda name=name: copy(name), name if is_top else None)  # type: ignore[misc]

    def _in_place(self, container: dict[Any, Any]) -> None:
        def copy() -> None:
            self._contents.append((container, self.copier.copy(dict(container))))

        self.copier.later(copy)

    def _module(self, copier: Copier, module: ModuleType) -> ModuleType:
        live = module_globals(module)
        self.whole_modules.add(id(module))
        if live is self._namespace:
            return module
        if is_users_module(module):
            self._reach(self._scope(live), list(live))
        else:
            self.libraries.append(module)
        return module

    def _class(self, copier: Copier, cls: type) -> type:
        copier.remember(cls, cls)
        if not is_users_class(cls):
            # A class that was made for one instance, as `parametrize` does, is part of its state.
            module = sys.modules.get(str(cls.__module__))
            is_named = module and cls.__qualname__.partition(".")[0] in module_globals(module)
            (self.libraries if is_named else self._classes).append(cls)
            return cls

        def copy_attributes() -> None:
            copier.copy([type(cls), *cls.__bases__])
            if isinstance(cls, enum.EnumMeta):  # its members keep their identity
                members: Iterable[enum.Enum] = cls.__members__.values()
                for member in members:
                    self._in_place(vars(member))
            for name, value in list(vars(cls).items()):
                is_fixed = _is_machinery(name) or isinstance(cls, enum.EnumMeta)
                if is_fixed and not callable(value) and not hasattr(value, "__get__"):
                    continue
                if (copy := copier.copy(value)) is not value:
                    self._attributes.append((cls, name, copy))

        self._classes.append(cls)
        copier.later(copy_attributes)
        return cls

    def _function(self, copier: Copier, function: FunctionType) -> Any:
        if not is_users_function(function):
            return self._library_function(copier, function)

        def copy_state() -> None:
            for attribute in ("__defaults__", "__kwdefaults__", "__code__"):
                value = getattr(function, attribute)
                self._attributes.append((function, attribute, copier.copy(value)))
            self._in_place(vars(function))
            for cell in function.__closure__ or ():
                if id(cell) not in copier.memo:
                    copier.remember(cell, cell)
                    value = _cell_value(cell)
                    self._cells.append((cell, copier.copy(value)))

        live = function.__globals__
        if live is self._namespace or is_users_globals(live):
            self.functions.append(function)
            self._reach(self._scope(live), mentioned_globals(function.__code__))
            copier.later(copy_state)
        return function

    def _library_function(self, copier: Copier, function: FunctionType) -> Any:
        """A library's closure may hold the user's objects, so it is rebuilt around their copies."""
        wrapped = vars(function).get("__wrapped__")
        if id(wrapped) in self._control.replacements:  # IPython's own `open`
            return copier.copy(wrapped)
        if not function.__closure__ or _is_defined_by_library(function):
            return function
        fresh = [cell for cell in function.__closure__ if id(cell) not in copier.memo]
        for cell in fresh:
            copier.remember(cell, CellType())
        cells = tuple(copier.memo[id(cell)] for cell in function.__closure__)
        copy = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        copier.remember(function, copy)
        for cell in fresh:
            _fill_cell(copier.memo[id(cell)], copier.copy(_cell_value(cell)))
        for attribute in ("__qualname__", "__module__", "__doc__", "__annotations__"):
            setattr(copy, attribute, getattr(function, attribute))
        for attribute in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(copy, attribute, copier.copy(getattr(function, attribute)))
        return copy

    def _stand_in(self, scope: _Scope, name: str) -> object:
        value, control, missed = scope.originals[name], self._control, self._missed
        if name in scope.copies:
            return scope.copies[name]
        if id(value) in self.copier.memo:
            return self.copier.memo[id(value)]
        if _is_machinery(name) or _holds_no_state(value):
            return value

        def use() -> object:
            if current() is control:
                control.end(Restart(lambda: missed.names.add(name)))
            return value

        return Placeholder(use)

    def _lend(self, scope: _Scope) -> set[str]:
        """The globals that a running thread uses stay real, so the re-run can have none of them."""
        lent = bystanders.names_in_use(scope.live)
        self._refuse(
            {n for n in lent & scope.copies.keys() if scope.copies[n] is not scope.originals[n]}
        )
        self._lent |= lent
        return lent

    def _refuse(self, contested: Collection[str]) -> None:
        if contested:
            self._control.decline(f"a thread that is still running uses {quoted(min(contested))}")


def _is_machinery(name: object) -> bool:
    if not isinstance(name, str) or not name.strip("_"):
        return False
    return name.startswith(_COMPILER_GLOBALS) or (name.startswith("__") and name.endswith("__"))


def _holds_no_state(value: Any) -> bool:
    kind = type(value)
    if kind is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    if kind is FunctionType:
        return not is_users_function(value) and _is_defined_by_library(value)
    if issubclass(kind, ModuleType):
        return not is_users_module(value)
    return kind in ATOMS or (issubclass(kind, type) and not is_users_class(value))


def _is_defined_by_library(function: FunctionType) -> bool:
    found: Any = sys.modules.get(function.__module__)
    if found is None or is_users_module(found):
        return False
    if "<locals>" in function.__qualname__:
        return any(value is function for value in function.__globals__.values())
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return getattr(found, "__func__", found) is function


def _restore_globals(live: dict[str, Any], contents: dict[str, Any], lent: set[str]) -> None:
    contents = {name: value for name, value in contents.items() if name not in lent or name in live}
    for name, value in list(live.items()):
        is_compiled = isinstance(name, str) and name.startswith(_COMPILER_GLOBALS) and name != "___"
        if name in lent or is_compiled:
            contents[name] = value
    refill(live, contents)


def _restore_class(cls: type, attributes: dict[str, Any]) -> None:
    for name in vars(cls).keys() | attributes.keys():
        if vars(cls).get(name, ABSENT) is not attributes.get(name, ABSENT):
            rebind(cls, name, attributes.get(name, ABSENT))


def _cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _fill_cell(cell: CellType, value: object) -> None:
    cell.cell_contents = value
    if value is ABSENT:
        del cell.cell_contents
