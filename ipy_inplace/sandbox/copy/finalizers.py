"""Keep the finalizers of copies, and of what the re-run made, away from the real state."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import weakref
from types import FunctionType, GeneratorType
from typing import Any

from ipy_inplace.core.journal import Journal, replaced
from ipy_inplace.sandbox.owners import is_users
from ipy_inplace.source.ownership import is_library, is_users_function

_MOST_IMMORTALS = 2000
"""Python 3.12 counts its few hundred immortal objects as frozen. Any real heap is far larger."""


def finalizer_of(cls: type) -> FunctionType | None:
    found = next((vars(base)["__del__"] for base in cls.__mro__ if "__del__" in vars(base)), None)
    return found if isinstance(found, FunctionType) else None


def disarm(instance: object) -> None:
    """See to it that `__del__` never runs for this instance.

    Python finalizes an object only once, so this finalizes it now with a method that skips it.
    """
    finalizer, skipped = finalizer_of(type(instance)), id(instance)
    if finalizer:
        with replaced(type(instance), "__del__", lambda it: id(it) == skipped or finalizer(it)):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(instance))


class NewObjects:
    """Tells what a re-run made from what was there before.

    The user's own garbage is not finalized under the guards. Where the collector can hide what
    exists, collecting or listing the rest takes no time.
    """

    def __init__(self, journal: Journal) -> None:
        journal.on_undo(gc.enable if gc.isenabled() else gc.disable)
        self._older: list[object] = []
        if gc.get_freeze_count() > _MOST_IMMORTALS:  # the user's, which thawing would undo
            self._older = gc.get_objects()
            journal.on_undo(self._older.clear)
        else:
            journal.on_undo(gc.unfreeze)
            gc.freeze()

    def all(self) -> list[Any]:
        older, found = set(map(id, self._older)), gc.get_objects()
        return [each for each in found if id(each) not in older] if older else found


def disarm_all(objects: list[Any]) -> list[GeneratorType[Any, Any, Any]]:
    """Cancel the user's finalizers among the objects. Returns the user's paused generators."""
    kinds = {cls for cls in set(map(type, objects)) if is_users_function(finalizer_of(cls))}
    kinds |= {GeneratorType, weakref.finalize}
    paused = []
    for instance in [each for each in objects if type(each) in kinds]:
        if type(instance) is GeneratorType:
            if instance.gi_suspended and not is_library(instance.gi_code.co_filename):
                paused.append(instance)
        elif type(instance) is weakref.finalize:
            if (pending := instance.peek()) and (is_users(pending[0]) or is_users(pending[1])):
                instance.detach()
        else:
            disarm(instance)
    return paused


def close_generators(generators: list[GeneratorType[Any, Any, Any]]) -> None:
    """Run their `finally` blocks now, while those still see the copies."""
    for generator in generators:
        with contextlib.suppress(Exception):
            generator.close()
