"""Undo what the user's code assigns to the modules and classes of libraries."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from ipy_inplace.replay.sandbox.journal import ABSENT, Journal, rebind
from ipy_inplace.replay.sandbox.owners import HEAP_TYPE, is_users, module_globals


def keep_libraries(journal: Journal, named: Iterable[Any], words: set[str]) -> None:
    """Cover the `named` modules and classes, and those that `words` lead to from them."""
    pending, seen = list(named), set()
    while pending:
        owner = pending.pop()
        if id(owner) in seen or (isinstance(owner, type) and not owner.__flags__ & HEAP_TYPE):
            continue
        seen.add(id(owner))
        before = dict(_attributes(owner))
        journal.on_undo(_restore, owner, before, words)
        members = (before[word] for word in words & before.keys())
        pending += [member for member in members if issubclass(type(member), (type, ModuleType))]


def _attributes(owner: Any) -> Any:
    return vars(owner) if isinstance(owner, type) else module_globals(owner)


def _restore(owner: Any, before: dict[str, Any], words: set[str]) -> None:
    # Any other change is the library's own, such as a lazy import, and has to stay.
    for name, value in list(_attributes(owner).items()):
        old = before.get(name, ABSENT)
        if value is not old and (is_users(value) or (name in words and old is not ABSENT)):
            rebind(owner, name, old)
