"""Changes to the process, noted so that they can be undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

ABSENT: Any = object()
"""Stands for a name or an attribute that is not bound."""


class Journal:
    """A stack of steps that undo changes. One that raises does not keep the others from running."""

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def on_undo(self, step: Callable[..., object], *args: object) -> None:
        self._steps.append((step, args))

    def enter(self, block: contextlib.AbstractContextManager[Any]) -> None:
        """Enter a `with` block, which ends when this is undone."""
        block.__enter__()
        self.on_undo(block.__exit__, None, None, None)

    def keep(self, target: object, attribute: str) -> None:
        """Have `attribute` bound as it is now; an inherited one stays inherited."""
        self.on_undo(rebind, target, attribute, _own_value(target, attribute))

    def set(self, target: object, attribute: str, value: object) -> None:
        self.keep(target, attribute)
        try:
            rebind(target, attribute, value)
        except Exception:
            self._steps.pop()
            raise

    def keep_contents(self, container: Any) -> None:
        """Have a list or a dict hold what it holds now."""
        self.on_undo(refill, container, container.copy())

    def keep_setting(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        """Have a setting as it is now. It is written only if it has changed."""
        # A deleted folder, or torch's old and new flags mixed, cannot be read.
        with contextlib.suppress(RuntimeError, OSError):
            self.on_undo(_reset, read, write, read())

    def undo(self) -> list[BaseException]:
        """Run every step, latest first, whatever the others raise. Returns what they raised."""
        errors = []
        while self._steps:
            step, args = self._steps.pop()
            try:
                step(*args)
            except BaseException as error:
                errors.append(error)
        return errors


def rebind(target: object, attribute: str, value: object) -> None:
    """Set or delete an attribute. A metaclass gets no say: an Enum's would refuse."""
    is_class = isinstance(target, type)
    if value is not ABSENT:
        try:
            setattr(target, attribute, value)
        except AttributeError:
            if not is_class:
                raise
            type.__setattr__(target, attribute, value)
    elif attribute in getattr(target, "__dict__", (attribute,)):
        delattr(target, attribute)


def refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    for key in container.keys() - contents.keys():
        del container[key]
    container.update(contents)
    # Emptied only when the order demands it, since other threads may be reading.
    if list(container) != list(contents):
        container.clear()
        container.update(contents)


@contextlib.contextmanager
def replaced(target: object, attribute: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of a block."""
    before = _own_value(target, attribute)
    try:
        rebind(target, attribute, value)
        yield
    finally:
        rebind(target, attribute, before)


def _own_value(target: object, attribute: str) -> object:
    """Return the attribute's value, or `ABSENT` if it is missing or only inherited."""
    is_descriptor = hasattr(getattr(type(target), attribute, None), "__set__")
    if is_descriptor or not hasattr(target, "__dict__"):
        return getattr(target, attribute, ABSENT)
    return vars(target).get(attribute, ABSENT)


def _reset(read: Callable[[], Any], write: Callable[[Any], object], value: object) -> None:
    with contextlib.suppress(RuntimeError, OSError, ValueError):
        if read() == value:
            return
    with contextlib.suppress(AttributeError):  # it is read-only, and merely unequal to itself
        write(value)
