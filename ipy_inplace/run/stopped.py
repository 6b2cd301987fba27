"""What the guard leaves on its error, for the re-run of the step that it has stopped."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from ipy_inplace.run.cell_snapshot import RandomStates
from ipy_inplace.source.ownership import is_library

EVIDENCE = "_ipy_inplace_evidence"
"""The attribute of the error."""


@dataclass(frozen=True, eq=False)
class FrozenFrame:
    """Stands for a frame as it was at one moment, since the real one has gone on."""

    f_code: CodeType
    f_lasti: int
    f_globals: dict[str, Any]
    f_locals: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType) -> FrozenFrame:
        return cls(frame.f_code, frame.f_lasti, frame.f_globals, dict(frame.f_locals))


@dataclass
class Evidence:
    """Of one forward and backward pass."""

    random: list[RandomStates] = field(default_factory=list)
    """The states that it may have begun with, the likeliest first."""
    loss: torch.Tensor | None = None
    frames: list[FrozenFrame] | None = None
    """At its backward call, outermost first. Without them, the error's own frames are its."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A worker process may send the error on, and frames cannot be pickled."""
        return Evidence, ()


def frames_above(innermost: FrameType | None) -> list[FrameType]:
    """Return the frames from the cell or the script inwards, as a traceback would have them."""
    frames: list[FrameType] = []
    while innermost is not None:
        frames.insert(0, innermost)
        innermost = innermost.f_back
    own = (n for n, frame in enumerate(frames) if not is_library(frame.f_code.co_filename))
    return frames[next(own, 0) :]
