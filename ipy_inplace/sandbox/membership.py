"""Which threads belong to a re-run. The guards let all others pass."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Iterator
from threading import get_ident
from typing import Any

_members: dict[int, Any] = {}
"""For each thread of a re-run, that re-run's `Control`."""
_excused: set[int] = set()
_IGNORED = (
    "builtins.id",
    "object.__getattr__",
    "sys._getframe",
    "sys.settrace",
    "sys.addaudithook",
)


def current() -> Any:
    ident = get_ident()
    return None if ident in _excused else _members.get(ident)


def is_outsider(ident: int | None) -> bool:
    return ident is not None and ident not in _members


@contextlib.contextmanager
def member_of(control: object) -> Iterator[None]:
    try:
        _members[get_ident()] = control
        yield
    finally:
        _members.pop(get_ident(), None)


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """Let this thread past the guards, to do the sandbox's own work."""
    was_excused = get_ident() in _excused
    try:
        excuse(True)
        yield
    finally:
        excuse(was_excused)


def excuse(is_excused: bool) -> None:
    (_excused.add if is_excused else _excused.discard)(get_ident())


class _AuditEvents:
    """Gets each event as an assignment to the attribute of that name."""


class _FirstSight:
    """Gets each event as a look-up, and gives `_AuditEvents` a property for any new one."""

    def __getattr__(self, event: str) -> None:
        def on_event(owner: object, arguments: tuple[Any, ...]) -> None:
            if (control := current()) and control.on_audit_event:
                control.on_audit_event(event, arguments)

        setter: Any = operator.is_ if event in _IGNORED else on_event
        setattr(_AuditEvents, event, property(None, setter))
        setattr(self, event, None)


@functools.cache
def install_audit_hook() -> None:
    """An audit hook cannot be removed, so it waits until the first re-run.

    It is built of native parts, so that an ignored event runs no Python code. Some come with each
    call of `id`. And if Python 3.11 switches threads while it announces `sys.settrace`, that call
    fails in every other thread.
    """
    first_sight = _FirstSight()
    for event in _IGNORED:
        getattr(first_sight, event)
    sys.addaudithook(functools.partial(getattr, first_sight))
    sys.addaudithook(functools.partial(setattr, _AuditEvents()))
