"""The ways in which a re-run ends early."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.source.bytecode import Instruction

OUT_OF_MEMORY = Reason(Refusal.OUT_OF_MEMORY)


@dataclass(eq=False)
class RefusedError(Exception):
    """The re-run was stopped before something that can be neither copied nor undone."""

    reason: Reason
    stack: Sequence[Instruction] = ()
    """Outermost first; empty if no line is to blame."""
    package: str | None = None
    """Allowing this package would let the re-run go on."""


class OutOfTimeError(Exception):
    """The budget is spent."""


@dataclass(eq=False)
class Restart(Exception):
    """More has to be copied or imported. `widen` sees to it, once the state is restored."""

    widen: Callable[[], object]
