"""Swap copies into the places that keep their identity: globals, classes and functions.

It goes by need. When a piece of code is first called, whatever it mentions is swapped, whether it
is the user's or a library's.
"""

from __future__ import annotations

import enum
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ipy_inplace.core.journal import ABSENT, Journal, rebind, refill
from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.observe import lines
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.copy import kinds, native
from ipy_inplace.sandbox.copy.copier import ATOMS, Copier, CopyRule
from ipy_inplace.sandbox.copy.memory import Lessons, Memory
from ipy_inplace.sandbox.copy.monkeypatches import Monkeypatches
from ipy_inplace.sandbox.copy.parking import Parking
from ipy_inplace.sandbox.copy.placeholders import Placeholder
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.outcomes import Restart
from ipy_inplace.sandbox.owners import HEAP_TYPE, is_users_class, mentioned_globals
from ipy_inplace.sandbox.packages import Trust, package_of
from ipy_inplace.source.bytecode import nested_code
from ipy_inplace.source.ownership import (
    is_library,
    is_users_function,
    is_users_globals,
    is_users_module,
    module_globals,
)
from ipy_inplace.torch_api import state as torch_state

# torch.compile keeps its code among the globals of the function.
_COMPILER_GLOBALS = ("__compiled_fn", "__resume_at", "__import_", "__builtins_dict", "___")


@dataclass
class _Scope:
    """The globals of the notebook, or of one of the user's modules."""

    live: dict[str, Any]
    originals: dict[str, Any]
    stand_ins: dict[str, Placeholder] = field(default_factory=dict)
    """For the names that no code has mentioned so far."""
    reached: set[str] = field(default_factory=set)


class Swap:
    """Every change goes into the journal."""

    def __init__(
        self,
        control: Control,
        journal: Journal,
        lessons: Lessons,
        parking: Parking,
        rules: Mapping[Any, CopyRule],
        swapped_packages: set[str],
    ) -> None:
        own: dict[Any, CopyRule] = {
            type: self._class,
            FunctionType: self._function,
            ModuleType: self._module,
        }
        self.memory = Memory(lessons, parking)
        self.on_function: Callable[[FunctionType], object] = lambda function: None
        """Told of each function of the user's that the re-run can reach."""
        self.real_functions: Mapping[int, list[FunctionType]] = {}
        self._copier = Copier(control, self.memory, journal, {**kinds.RULES, **rules, **own})
        self._control, self._journal, self._lessons = control, journal, lessons
        self._swapped_packages = swapped_packages
        self._monkeypatches = Monkeypatches(journal)
        self._scopes: dict[int, _Scope] = {}
        self._kept_modules: set[int] = set()
        self._namespace: dict[str, Any] = {}
        self._lock = threading.RLock()
        streams = sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
        for shared in (*streams, sys.path, sys.argv, sys.modules, sys.meta_path, warnings.filters):
            self._copier.remember(shared, shared)
        journal.on_undo(self._copier.memo.clear)  # until then, weak references stay alive

    def begin(self, namespace: dict[str, Any], bindings: Mapping[str, object]) -> None:
        """`bindings` stand in for what the namespace has under those names."""
        self._namespace = namespace
        bound = {**namespace, **bindings}
        self._scope(namespace, {k: v for k, v in bound.items() if v is not ABSENT})
        for registry in torch_state.global_hooks():
            self._swap_contents(self._copier.remember(registry, registry))
        self._finish()

    def take(self, value: Any, name: str | None = None) -> Any:
        """The re-run's own version of a value."""
        taken: list[Any] = []
        with self._lock:
            if self._copier.is_busy:  # an object that is being rebuilt imports something
                return value if issubclass(type(value), ModuleType) else self._copier.copy(value)
            self._copier.later(lambda: taken.append(self._copier.copy(value)), name)
            if issubclass(type(value), ModuleType):
                self._keep_module(module_globals(value))
            self._finish()
        return taken[0]

    def on_first_call(self, frame: FrameType) -> bool:
        """Swap what the frame's code can reach from its globals. True if nothing ever will be."""
        code, scope = frame.f_code, frame.f_globals
        is_own = not is_library(code.co_filename) and self._is_users_scope(scope)
        if not is_own and self._is_base(scope.get("__name__")):
            return True
        with self._lock:
            if is_own:
                self._reach(self._scope(scope), mentioned_globals(code))
            else:
                self._keep_module(scope)
            self._finish()
            self._keep_mentioned_modules(code, scope, is_own)
            self._finish()
            if is_own:
                self._monkeypatches.expect(code)
                self._swap_unreached(frame)
        return False

    def _swap_unreached(self, frame: FrameType) -> None:
        """Swap the state of a function that only an unswapped package holds, as `logging` may."""
        memo, functions = self._copier.memo, self.real_functions.get(id(frame.f_code), ())
        if functions and not any(id(function) in memo for function in functions):
            name = frame.f_code.co_name
            for kind in (type(value) for value in frame.f_locals.values() if id(value) not in memo):
                if any(vars(base).get(name) is each for base in kind.__mro__ for each in functions):
                    self._control.refuse(Reason(Refusal.UNCOPIED_OBJECT, kind.__name__))
            self.take(list(functions))
            variables = frame.f_locals  # it has its defaults already
            variables.update({name: memo.get(id(v), v) for name, v in variables.items()})

    def show_copies(self) -> None:
        """Bind the other names of what has been copied anyway, for the report to choose from."""
        for scope in self._scopes.values():
            for name, stand_in in scope.stand_ins.items():
                copy = self._copier.memo.get(id(scope.originals[name]), stand_in)
                if scope.live.get(name) is stand_in:
                    scope.live[name] = copy

    def _finish(self) -> None:
        with lines.unheard(), torch_state.plain_torch():
            self._copier.finish()
        if overlaps := self.memory.overlaps:
            self._control.end(Restart(functools.partial(self._lessons.note_overlaps, overlaps)))

    def _is_base(self, module: object) -> bool:
        return self._control.packages.trust(module) is Trust.BASE

    def _is_users_scope(self, scope: dict[str, Any]) -> bool:
        return scope is self._namespace or is_users_globals(scope)

    def _scope(self, live: dict[str, Any], originals: dict[str, Any] | None = None) -> _Scope:
        if id(live) not in self._scopes:
            scope = _Scope(live, dict(live) if originals is None else originals)
            self._scopes[id(live)] = scope
            self._copier.remember(live, live)
            for name, value in scope.originals.items():
                if not _is_machinery(name) and not self._holds_no_state(value):
                    scope.stand_ins[name] = Placeholder(functools.partial(self._use, scope, name))
            self._journal.on_undo(refill, live, dict(live))
            refill(live, scope.originals | scope.stand_ins)
        return self._scopes[id(live)]

    def _use(self, scope: _Scope, name: str) -> object:
        """Code has come by a variable without mentioning it, as through `globals()`."""
        original = scope.originals[name]
        return self.take(original, name) if current() is self._control else original

    def _reach(self, scope: _Scope, names: Iterable[str]) -> None:
        def swap(name: str) -> None:
            copy = self._copier.copy(scope.originals[name])
            if scope.live.get(name) is scope.stand_ins.get(name, scope.originals[name]):
                scope.live[name] = copy

        for name in sorted((set(names) - scope.reached) & scope.originals.keys(), key=str):
            scope.reached.add(name)
            if not _is_machinery(name):
                with self._copier.keeping(False):
                    variable = name if scope.live is self._namespace else None
                    self._copier.later(functools.partial(swap, name), variable)

    def _swap_contents(self, container: dict[Any, Any]) -> None:
        def swap() -> None:
            copies = self._copier.copy(dict(container))
            self._journal.keep_contents(container)
            refill(container, copies)

        self._copier.later(swap)

    def _keep_module(self, scope: dict[str, Any]) -> None:
        """A library's globals stay its own objects, and get their contents back afterwards."""
        name = scope.get("__name__")
        if id(scope) in self._kept_modules or self._is_base(name):
            return
        self._kept_modules.add(id(scope))
        if self._is_users_scope(scope) or native.is_native_module(scope):
            return
        self._swapped_packages.add(package_of(name))
        self._copier.remember(scope, scope)

        def swap() -> None:
            self._journal.keep_contents(scope)
            for key, value in list(scope.items()):
                if not _is_machinery(key) and (copy := self._copier.copy(value)) is not value:
                    scope[key] = copy

        with self._copier.keeping():
            self._copier.later(swap)

    def _keep_mentioned_modules(self, code: CodeType, scope: dict[str, Any], is_own: bool) -> None:
        """As in `package.module.STATE.append(x)`, which calls no code of that module."""
        names = {name for part in nested_code(code) for name in part.co_names}
        pending, seen = [scope], {id(scope)}
        for found in pending:
            for name in names & found.keys():
                value = found[name]
                if issubclass(type(value), ModuleType):
                    if id(inner := module_globals(value)) not in seen:
                        seen.add(id(inner))
                        pending.append(inner)
                        self._keep_module(inner)
                elif is_own and found is not scope and type(value) in (list, dict, set):
                    with self._copier.keeping():  # the user's own, kept on a library's module
                        self._copier.later(functools.partial(self._copier.copy, value))

    def _module(self, copier: Copier, module: ModuleType) -> Any:
        live = module_globals(module)
        if live is self._namespace:
            return module
        if is_users_module(module):
            self._reach(self._scope(live), list(live))
        elif self._is_base(live.get("__name__")):
            self._monkeypatches.named.append(module)
        return native.guarded(self._control, module)

    def _class(self, copier: Copier, cls: type) -> Any:
        is_users = is_users_class(cls)
        if not is_users and self._is_base(cls.__module__):
            # A class that was made for one instance, as `parametrize` does, is part of its state.
            module = sys.modules.get(str(cls.__module__))
            if module and cls.__qualname__.partition(".")[0] in module_globals(module):
                self._monkeypatches.named.append(cls)
            elif cls.__flags__ & HEAP_TYPE and not copier.is_keeping:
                self._journal.on_undo(_restore_class, cls, dict(vars(cls)))
            return cls

        def swap_attributes() -> None:
            for related in (type(cls), *cls.__bases__):
                copier.copy(related)
            self._journal.on_undo(_restore_class, cls, dict(vars(cls)))
            if isinstance(cls, enum.EnumMeta):  # its members keep their identity
                members: Iterable[enum.Enum] = cls.__members__.values() if is_users else ()
                for member in members:
                    self._swap_contents(vars(member))
            for name, value in list(vars(cls).items()):
                is_fixed = _is_machinery(name) or isinstance(cls, enum.EnumMeta)
                if is_fixed and not callable(value) and not hasattr(type(value), "__get__"):
                    continue
                if (copy := copier.copy(value)) is not value:
                    rebind(cls, name, copy)

        if is_users or not native.is_native_class(cls):
            with copier.keeping(not is_users):
                copier.later(swap_attributes)
        return native.guarded(self._control, cls)

    def _function(self, copier: Copier, function: FunctionType) -> Any:
        if is_users_function(function):
            if self._is_users_scope(function.__globals__):
                self._journal.keep(function, "__code__")
                self.on_function(function)
                self._reach(self._scope(function.__globals__), mentioned_globals(function.__code__))
                with copier.keeping(False):
                    copier.later(functools.partial(self._swap_function_state, function))
            return function
        wrapped = vars(function).get("__wrapped__")
        if id(wrapped) in self._control.replacements:
            return copier.copy(wrapped)
        if function.__closure__ and not copier.is_keeping and not _is_defined_by_library(function):
            return self._rebuilt_closure(copier, function)
        has_state = function.__closure__ or function.__defaults__ or function.__kwdefaults__
        is_base = self._is_base(function.__module__)
        if (has_state or vars(function)) and not (is_base and _is_defined_by_library(function)):
            with copier.keeping():
                copier.later(functools.partial(self._swap_function_state, function))
        return function

    def _swap_function_state(self, function: FunctionType) -> None:
        copier = self._copier
        for attribute in ("__defaults__", "__kwdefaults__"):
            value = getattr(function, attribute)
            if (copy := copier.copy(value)) is not value:
                self._journal.set(function, attribute, copy)
        if vars(function) or not copier.is_keeping:
            self._swap_contents(vars(function))
        for cell in function.__closure__ or ():
            if id(cell) not in copier.memo:
                copier.remember(cell, cell)
                value = _cell_value(cell)
                self._journal.on_undo(_fill_cell, cell, value)
                if not isinstance(value, type) or is_users_class(value):  # `super()` needs its own
                    _fill_cell(cell, copier.copy(value))

    def _rebuilt_closure(self, copier: Copier, function: FunctionType) -> FunctionType:
        """A library's closure may hold the user's objects, so it is rebuilt around their copies."""
        closure = function.__closure__ or ()
        fresh = [cell for cell in closure if id(cell) not in copier.memo]
        for cell in fresh:
            copier.remember(cell, CellType())
        cells = tuple(copier.memo[id(cell)] for cell in closure)
        copy = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        copier.remember(function, copy)
        for cell in fresh:
            _fill_cell(copier.memo[id(cell)], copier.copy(_cell_value(cell)))
        for attribute in ("__qualname__", "__module__", "__doc__"):
            setattr(copy, attribute, getattr(function, attribute))
        for attribute in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(copy, attribute, copier.copy(getattr(function, attribute)))
        return copy

    def _holds_no_state(self, value: Any) -> bool:
        kind = type(value)
        if kind is BuiltinFunctionType:
            is_function = value.__self__ is None or isinstance(value.__self__, ModuleType)
            return is_function and not native.is_closed(self._control.packages, value)
        if kind is FunctionType:
            return not is_users_function(value) and _is_defined_by_library(value)
        if issubclass(kind, ModuleType):
            return self._is_base(module_globals(value).get("__name__"))
        if issubclass(kind, type):
            return self._is_base(value.__module__) and not is_users_class(value)
        return kind in ATOMS


def _is_machinery(name: object) -> bool:
    if not isinstance(name, str) or not name.strip("_"):
        return False
    return name.startswith(_COMPILER_GLOBALS) or (name.startswith("__") and name.endswith("__"))


def _is_defined_by_library(function: FunctionType) -> bool:
    found: Any = sys.modules.get(function.__module__)
    if found is None or is_users_module(found):
        return False
    if "<locals>" in function.__qualname__:
        return any(value is function for value in function.__globals__.values())
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return getattr(found, "__func__", found) is function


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
