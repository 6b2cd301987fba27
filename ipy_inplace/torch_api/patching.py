"""Replace an attribute for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

_INHERITED = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _INHERITED)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if before is not _INHERITED:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)
