"""Which threads belong to a re-run. The guards let all others pass."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from threading import get_ident
from typing import Any

_members: dict[int, Any] = {}
"""For each thread of a re-run, that re-run's `Control`."""
_excused: set[int] = set()
_FREQUENT = frozenset({"builtins.id", "object.__getattr__", "sys._getframe"})


def current() -> Any:
    ident = get_ident()
    return None if ident in _excused else _members.get(ident)


@contextlib.contextmanager
def member_of(control: object) -> Iterator[None]:
    try:
        _members[get_ident()] = control
        yield
    finally:
        _members.pop(get_ident(), None)


@contextlib.contextmanager
def excused(is_excused: bool = True) -> Iterator[None]:
    """Let this thread past the guards, to do the sandbox's own work."""
    was_excused = get_ident() in _excused
    try:
        excuse(is_excused)
        yield
    finally:
        excuse(was_excused)


def excuse(is_excused: bool) -> None:
    (_excused.add if is_excused else _excused.discard)(get_ident())


@functools.cache
def install_audit_hook() -> None:
    """An audit hook cannot be removed, so it waits until the first re-run."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _FREQUENT or not _members:
            return
        if (control := current()) and control.on_audit_event:
            control.on_audit_event(event, arguments)

    sys.addaudithook(audit)
