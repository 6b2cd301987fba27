"""The ways in which a re-run ends early."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType

from ipy_inplace.core.outcomes import Reason, Refusal

OUT_OF_MEMORY = Reason(Refusal.OUT_OF_MEMORY)
Instructions = tuple[tuple[CodeType, int], ...]


class RefusedError(Exception):
    """The re-run was stopped before something that can be neither copied nor undone."""

    def __init__(
        self, reason: Reason, stack: Instructions = (), package: str | None = None
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.stack = stack
        """`(f_code, f_lasti)`, outermost first; empty if no line is to blame."""
        self.package = package
        """Allowing this package would let the re-run go on."""


class OutOfTimeError(Exception):
    """The budget is spent."""


class Restart(Exception):
    """More has to be copied or imported. `widen` sees to it, once the state is restored."""

    def __init__(self, widen: Callable[[], object]) -> None:
        super().__init__()
        self.widen = widen
