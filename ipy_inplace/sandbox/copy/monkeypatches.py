"""Undo what the user's code assigns to the modules, classes and objects of libraries."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from ipy_inplace.core.journal import ABSENT, Journal, rebind
from ipy_inplace.sandbox.copy.placeholders import Placeholder
from ipy_inplace.sandbox.owners import HEAP_TYPE, is_users, names_in
from ipy_inplace.source.ownership import module_globals

_ASSIGNMENTS = frozenset({"STORE_ATTR", "DELETE_ATTR"})
_STEPS = frozenset(
    {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_NAME", "IMPORT_FROM"}
)


class Monkeypatches:
    """For torch, NumPy and the standard library, whose state is not put back as a whole."""

    def __init__(self, journal: Journal) -> None:
        self.named: list[Any] = []
        """What the user's variables are bound to of theirs."""
        self._journal = journal
        self._kept: dict[int, dict[str, Any]] = {}
        self._assigned: set[str] = set()

    def expect(self, code: CodeType) -> None:
        """Note the state of everything that the names in the user's code lead to."""
        words, assigned = names_in(code, _STEPS), names_in(code, _ASSIGNMENTS)
        if not assigned and "setattr" not in words:
            return
        self._assigned |= assigned
        pending, seen = [*self.named, *map(sys.modules.get, words & sys.modules.keys())], set()
        while pending:
            owner = pending.pop()
            if id(owner) not in seen and _is_patchable(owner):
                seen.add(id(owner))
                attributes = self._keep(owner)
                pending += [attributes[word] for word in words & attributes.keys()]
            elif not issubclass(type(owner), (type, ModuleType, Placeholder)):
                for name in assigned:  # as in `decimal.DefaultContext.prec = 5`
                    if inspect.getattr_static(owner, name, ABSENT) is not ABSENT:
                        read = partial(getattr, owner, name, None)
                        self._journal.keep_setting(read, partial(setattr, owner, name))

    def _keep(self, owner: Any) -> dict[str, Any]:
        if id(owner) not in self._kept:
            before = self._kept[id(owner)] = dict(module_globals(owner))
            self._journal.on_undo(self._restore, owner, before)
        return self._kept[id(owner)]

    def _restore(self, owner: Any, before: dict[str, Any]) -> None:
        # Any other change is the library's own, such as a lazy import, and has to stay.
        now = dict(module_globals(owner))
        changed = {name for name, value in now.items() if value is not before.get(name, ABSENT)}
        for name in changed | (before.keys() - now.keys()):
            if name in self._assigned or is_users(now.get(name)):
                rebind(owner, name, before.get(name, ABSENT))


def _is_patchable(owner: Any) -> bool:
    if issubclass(type(owner), type):
        return bool(owner.__flags__ & HEAP_TYPE) and not is_users(owner)
    return issubclass(type(owner), ModuleType) and not is_users(owner)
