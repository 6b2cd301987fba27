"""What the shell, or a script, hands down to an investigation."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import FrameType

from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.diagnosis.names import LiveNames
from ipy_inplace.display.wording import notes
from ipy_inplace.run.budget import Budget
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.run.runner import Runner
from ipy_inplace.sandbox import Sandbox
from ipy_inplace.source.index import SourceIndex


@dataclass(frozen=True)
class Session:
    """What the shell, or a script, hands down."""

    namespace: dict[str, object]
    history: Sequence[CellRun] = ()
    """Up to the cell under study."""
    budget: float = 0
    """Seconds for re-runs; 0 for none."""
    fixes: bool = True
    allowed: Collection[str] = ()
    """Packages that a re-run may call for real."""
    on_progress: Callable[[str], None] = lambda _: None
    track_next: Callable[[Sequence[CellRun]], None] | None = None
    """Has the next run of these cells tracked live. A script has no such thing, and no magics."""
    block: tuple[FrameType, int] | None = None
    """The frame and the line of a `with watch():`."""
    can_revise: bool = True
    """Whether a finding that is already shown can still be given more detail."""

    @property
    def cell(self) -> int | None:
        return self.history[-1].source.cell if self.history else None

    @property
    def has_magics(self) -> bool:
        return self.track_next is not None

    def status(self, doing: str) -> Callable[[float], None]:
        """Return what shows the seconds that have gone by, and what they are spent on."""
        return lambda elapsed: self.on_progress(notes.progress(doing, elapsed, self.budget))

    def runner(self, sources: SourceIndex, failure: Failure | None) -> Runner:
        """Return a runner with the whole budget. It must not outlive the investigation."""
        frames = sources.frames(failure.path, self.cell) if failure else []
        return Runner(
            self.namespace,
            self.history,
            sources,
            Budget(self.budget),
            failing=[frame for frame in frames if not frame.library],
            activations=failure.activations if failure else list,
            allowed=self.allowed,
            on_progress=self.status(notes.RERUNNING),
        )


def warning_of_changes(sandbox: Sandbox, session: Session) -> str | None:
    live = LiveNames([session.namespace])
    tensors = [live.name(tensor) for tensor in sandbox.aftercheck.changed_tensors()]
    return notes.changed_state(tensors, sandbox.aftercheck.changed_files())
