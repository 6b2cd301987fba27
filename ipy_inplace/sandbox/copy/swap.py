"""Swap copies into the places that keep their identity: globals, classes and functions.

It goes by need. When a piece of code is first called, whatever it mentions is swapped, whether it
is the user's or a library's.
"""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ipy_inplace.core.journal import ABSENT, Journal, refill
from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.observe import lines
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.copy import kinds, native
from ipy_inplace.sandbox.copy.copier import ATOMS, Copier, CopyRule
from ipy_inplace.sandbox.copy.definitions import (
    is_defined_by_library,
    is_machinery,
    library_function,
    swap_class,
    swap_function_state,
)
from ipy_inplace.sandbox.copy.memory import Memory
from ipy_inplace.sandbox.copy.placeholders import Placeholder, views_of_sys
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.outcomes import Restart
from ipy_inplace.sandbox.owners import is_users_class, names_in
from ipy_inplace.sandbox.packages import package_of
from ipy_inplace.source.bytecode import nested_code
from ipy_inplace.source.ownership import (
    is_library,
    is_users_function,
    is_users_globals,
    is_users_module,
    module_globals,
)
from ipy_inplace.torch_api import state as torch_state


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
        memory: Memory,
        rules: Mapping[Any, CopyRule],
        real_functions: Mapping[int, list[FunctionType]],
    ) -> None:
        own: Any = {type: swap_class, FunctionType: self._function, ModuleType: self._module}
        self.memory = memory
        self.on_function: Callable[[FunctionType], object] = lambda function: None
        """Told of each function of the user's that the re-run can reach."""
        self._copier = Copier(control, self.memory, journal, {**kinds.RULES, **rules, **own})
        self._control, self._journal, self._real_functions = control, journal, real_functions
        self._views = views_of_sys(self.take)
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
            self._copier.remember(registry, registry)
            self._copier.later(functools.partial(self._copier.swap_parts, registry))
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
        return self._views.get(id(value), taken[0])

    def on_first_call(self, frame: FrameType) -> bool:
        """Swap what the frame's code can reach from its globals. True if nothing ever will be."""
        code, scope = frame.f_code, frame.f_globals
        is_own = not is_library(code.co_filename) and self._is_users_scope(scope)
        if not is_own and self._control.packages.is_base(scope.get("__name__")):
            return True
        with self._lock:
            if is_own:
                self._reach(self._scope(scope), names_in(code))
            else:
                self._keep_module(scope)
            self._finish()
            self._keep_mentioned_modules(code, scope, is_own)
            self._finish()
            if is_own:
                self._copier.monkeypatches.expect(code)
                self._swap_unreached(frame)
        return False

    def _swap_unreached(self, frame: FrameType) -> None:
        """Swap the state of a function that only an unswapped package holds, as `logging` may."""
        memo, functions = self._copier.memo, self._real_functions.get(id(frame.f_code), ())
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
            lessons = self.memory.lessons
            self._control.end(Restart(functools.partial(lessons.note_overlaps, overlaps)))

    def _is_users_scope(self, scope: dict[str, Any]) -> bool:
        return scope is self._namespace or is_users_globals(scope)

    def _scope(self, live: dict[str, Any], originals: dict[str, Any] | None = None) -> _Scope:
        if id(live) not in self._scopes:
            scope = _Scope(live, dict(live) if originals is None else originals)
            self._scopes[id(live)] = scope
            self._copier.remember(live, live)
            for name, value in scope.originals.items():
                if not is_machinery(name) and not self._holds_no_state(value):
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
                scope.live[name] = self._views.get(id(copy), copy)

        for name in sorted((set(names) - scope.reached) & scope.originals.keys(), key=str):
            scope.reached.add(name)
            if not is_machinery(name):
                with self._copier.keeping(False):
                    variable = name if scope.live is self._namespace else None
                    self._copier.later(functools.partial(swap, name), variable)

    def _keep_module(self, scope: dict[str, Any]) -> None:
        """A library's globals stay its own objects, and get their contents back afterwards."""
        name = scope.get("__name__")
        if id(scope) in self._kept_modules or self._control.packages.is_base(name):
            return
        self._kept_modules.add(id(scope))
        if self._is_users_scope(scope) or native.is_native_module(scope):
            return
        self._control.swapped_packages.add(package_of(name))
        self._copier.remember(scope, scope)

        def swap() -> None:
            self._journal.keep_contents(scope)
            for key, value in list(scope.items()):
                if not is_machinery(key) and (copy := self._copier.copy(value)) is not value:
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
        elif self._control.packages.is_base(live.get("__name__")):
            self._copier.monkeypatches.named.append(module)
        return native.guarded(self._control, module)

    def _function(self, copier: Copier, function: FunctionType) -> Any:
        if not is_users_function(function):
            return library_function(copier, function)
        if self._is_users_scope(function.__globals__):
            self._journal.keep(function, "__code__")
            self.on_function(function)
            self._reach(self._scope(function.__globals__), names_in(function.__code__))
            with copier.keeping(False):
                copier.later(functools.partial(swap_function_state, copier, function))
        return function

    def _holds_no_state(self, value: Any) -> bool:
        kind = type(value)
        if kind is BuiltinFunctionType:
            is_function = value.__self__ is None or isinstance(value.__self__, ModuleType)
            return is_function and not native.is_closed(self._control.packages, value)
        if kind is FunctionType:
            return not is_users_function(value) and is_defined_by_library(value)
        if issubclass(kind, ModuleType):
            return self._control.packages.is_base(module_globals(value).get("__name__"))
        if issubclass(kind, type):
            return self._control.packages.is_base(value.__module__) and not is_users_class(value)
        return kind in ATOMS
