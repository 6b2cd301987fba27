"""The reference and a trial: what one run showed, as plain data that never changes."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ipy_inplace.core.causes import Cause
from ipy_inplace.core.outcomes import Raised
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.observe.progress import Coverage, LineKey
from ipy_inplace.run.execution import Edits
from ipy_inplace.verify.alignment import Statement
from ipy_inplace.verify.operations import Operations
from ipy_inplace.verify.recording import Recording


@dataclass(frozen=True)
class Observed:
    """What one run of a program showed."""

    recording: Recording
    coverage: Coverage
    operations: Operations
    error: Raised | None
    """The error that ended the run, unless it was an in-place one."""


class Forward(NamedTuple):
    """A run up to the first loss after the fault."""

    loss: Sequence[torch.Tensor]
    operations: Operations


@dataclass(frozen=True)
class Reference:
    """What the unchanged code computes, as far as that can be had in spite of its fault."""

    cause: Cause
    failing_call: int
    """The number of the backward call that fails."""
    run: Observed | None = None
    """A run in which backward read each tensor as it was when saved."""
    forward: Forward | None = None
    """For a write that autograd refuses: the forward pass, computed without autograd."""
    as_it_is: Recording | None = None
    """For a fault of the gradients themselves: the run with that fault."""
    shows_fault: bool = False
    """The checks found the fault in that run, so they would in a trial of the same length."""
    unseen_write: Statement | None = None
    """The faulty write, if it goes through NumPy and so is among no operations."""

    @property
    def can_verify(self) -> bool:
        """A second backward has a run only to measure by, since keeping the graph is no cure."""
        return self.run is not None and self.cause.spoils_save


class UnrunCall(NamedTuple):
    """A call of an edited function that a trial did not reach."""

    label: str
    body: Set[Statement]
    """That of the function, as it was written."""


@dataclass(frozen=True)
class Trial:
    """One run of edited code."""

    edits: Edits
    run: Observed
    faults: Sequence[Fault]
    left_out: Set[LineKey] = frozenset()
    """The first lines of the statements that were left out of the edited cells and files."""
    unrun_callers: Sequence[UnrunCall] = ()
    has_left_out_edit: bool = False
    """An edited statement reached for something that a re-run may not have."""
