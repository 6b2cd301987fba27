"""What an investigation found: plain data that holds no tensor, frame or graph.

Fields described as prose are sentences in which code stands between backticks, as
`display/wording/prose.py` writes and reads them. The engine leaves them empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ipy_inplace.core.causes import Cause
from ipy_inplace.core.places import Site, source_label

Evidence = Literal["observed", "reproduced", "graph"]
Verdict = Literal["verified", "runs", "untested", "differs"]
EventName = Literal["made", "view", "saved", "written", "gap", "backward", "needed", "blamed"]
ParameterState = Literal[
    "trains", "frozen", "no gradient", "not stepped", "not moving", "non-finite"
]


@dataclass(frozen=True)
class TensorInfo:
    name: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    device: str | None = None


@dataclass(frozen=True)
class Link:
    """A view or alias that ties the saved tensor to the written one."""

    site: Site
    operation: str
    name: str | None
    base: str | None = None
    """The variable that it was taken of."""


@dataclass(frozen=True)
class GradientError:
    """A parameter with a wrong gradient, and its error relative to the right one if measured."""

    name: str
    relative_error: float | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    cause: Cause
    """The JSON has its `kind` instead."""
    evidence: Evidence
    tensor: TensorInfo
    written: Site | None = None
    """The first write after the save; for `twice`, the earlier backward."""
    saved: Site | None = None
    """The save; for leaf, view, inference and overlap, the line that made the tensor so."""
    culprit: Site | None = None
    """The line to blame. For the in-place kinds it is `written`."""
    needed: Site | None = None
    """Where it raised, or the backward that read the wrong value. A hazard has none."""
    backward: Site | None = None
    """The backward call, where the error was raised at another line."""
    headline: str = ""
    """Prose that stands alone."""
    why: str = ""
    """Prose."""
    unknown: str | None = None
    """Prose: what was not observed, why not, and the next step."""
    page: str = ""
    """The manual's page on this cause."""
    count: int = 1
    """How many saved tensors this write spoiled, loop repeats included."""
    links: tuple[Link, ...] = ()
    also_saved: tuple[Site, ...] = ()
    """Other lines whose saves the same write spoiled."""
    node: str | None = None
    """The autograd node that needs the tensor, such as `EmbeddingBackward0`."""
    write_operation: str | None = None
    saved_version: int | None = None
    found_version: int | None = None
    elements_changed: bool | None = None
    wrong_gradients: tuple[GradientError, ...] = ()
    storage: int | None = None
    """The `Event.storage` of this tensor and its views."""
    candidates: tuple[Site, ...] = ()
    """Where `written` is unknown, the lines that could have made the write."""
    held_by: str | None = None
    """For a hazard, the variable whose backward would fail."""
    reset: Site | None = None
    """A line such as `state.zero_()`, which gives new values and keeps the old graph."""
    in_eval_mode: str | None = None
    """A module that is being trained in eval mode, for which alone the write is meant."""
    latent: bool = False
    """Seen only in a re-run that took another path, or once an earlier finding was mended."""

    @property
    def kind(self) -> str:
        """As in the JSON. It is there for users; our own code goes by the cause's traits."""
        return self.cause.kind

    @property
    def blamed(self) -> Site | None:
        return self.culprit or self.written


@dataclass(frozen=True, kw_only=True)
class Edit:
    """The whole new text of one cell or file."""

    cell: int | None = None
    file: str | None = None
    source: str
    original: str
    cell_id: str | None = None
    encoding: str = "utf-8"
    """A file's. Its byte order mark and its line endings are part of the text."""
    folders: int = 0
    """As for a `Frame`."""
    module: str | None = None
    """The name under which the file has been imported."""
    older: tuple[Edit, ...] = ()
    """The same edit of the cell's earlier runs, whose code is still in use. In the JSON, the lines
    that the cell no longer has are empty."""

    @property
    def label(self) -> str:
        return source_label(self.cell, self.file, self.folders)


@dataclass(frozen=True)
class Comparison:
    """What a fix was compared with the reference on."""

    gradients: int
    steps: int
    largest_difference: float


@dataclass(frozen=True)
class WeightSource:
    """A line at the top of a cell under which weights get their values before they are trained."""

    cell: int | None
    line: int
    is_new: bool
    """They are made there. Otherwise they are only written to."""


@dataclass(frozen=True, kw_only=True)
class Fix:
    verdict: Verdict = "untested"
    title: str = ""
    """Prose: what the edits do."""
    edits: tuple[Edit, ...]
    check: str = ""
    """Prose: what was run and compared."""
    changes: str | None = None
    """Prose: how the fix changes the training, if it does."""
    changes_training: bool = False
    """It is meant to differ from the code as written."""
    comparison: Comparison | None = None
    rerun: tuple[int, ...] = ()
    """The cells to run again after the edits, in order."""
    rebuilds: bool = False
    """Running them makes the model anew."""
    graph_cells: tuple[int, ...] = ()
    """The cells that built the failed graph. They run again even once the fix is applied."""
    edits_setup: bool = False
    """An edited line ran only when the model or its data was made."""
    weight_sources: tuple[WeightSource, ...] | None = None
    """Those that a run of `graph_cells` showed; None if no such run got as far as backward."""


class Event(NamedTuple):
    """One row of the trace."""

    step: int
    event: EventName
    operation: str
    site: Site | None
    """Shared between the events of one line and stack."""
    tensor: str | None = None
    storage: int | None = None
    """Equal for a tensor and its views."""
    version_before: int | None = None
    version_after: int | None = None
    conflict: bool = False
    """The save, the write, the need or the blamed line of a finding or hazard."""
    is_earlier: bool = False
    """It happened while another cell ran, before the one that the report is about."""


class ParameterStep(NamedTuple):
    """What one training step did to one parameter. None stands for what was not there to read."""

    state: ParameterState
    gradient_norm: float | None = None
    update_ratio: float | None = None
    """The norm of the change, over the norm of the weights."""


@dataclass(frozen=True)
class GradientHistory:
    """The parameters of one run, step by step. A long run is thinned to at most 200 steps."""

    steps: tuple[int, ...] = ()
    """The numbers of the steps that were kept, counted from 1."""
    total_steps: int = 0
    parameters: dict[str, tuple[ParameterStep | None, ...]] = field(default_factory=dict)
    """By the user's name, one entry for each of `steps`; None where it had no part in that step."""


@dataclass(frozen=True, kw_only=True, repr=False)
class ReportData:
    """The fields of a `Report`, which is all that the renderers need of it."""

    findings: tuple[Finding, ...] = ()
    """What is broken, one per cause. Where the code raised, the first is about that very error."""
    hazards: tuple[Finding, ...] = ()
    """Overwritten after a save, but no backward has needed it."""
    fixes: tuple[Fix, ...] = ()
    """Best first."""
    warning: str | None = None
    """Prose that comes before all else: real state that changed during a re-run."""
    advice: str | None = None
    """Prose: what to do when there is no fix."""
    all_clear: str | None = None
    """Prose: the one line that stands for a report without findings or hazards."""
    notes: tuple[str, ...] = ()
    """Prose: what was re-run, skipped or left out."""
    pending: str | None = None
    """Prose: what is still being worked on."""
    events: tuple[Event, ...] = ()
    dropped_events: int = 0
    gradient_history: GradientHistory = GradientHistory()
    sources: dict[str, dict[int, str]] = field(default_factory=dict)
    """The lines around the sites in `events`, by number, under `In[3]` or a file's path."""
    changed_files: tuple[str, ...] = ()
    """The paths of the files whose text is no longer the code that ran."""
    rank: int | None = None
    """The process's rank, in a distributed run."""
    partial_gradients: tuple[str, ...] = ()
    """The parameters that got a gradient before backward failed."""
    stopped: bool = False
    """The user ended the diagnosis early."""
    has_magics: bool = False
    """It was made by the extension, so it may speak of `%inplace`."""
    is_check: bool = False
    """It comes from `%inplace check`: the one fix is the user's own edit."""


class ShownCell(NamedTuple):
    """A cell as the editor has it."""

    id: str
    number: int | None
    text: str


Screen = Sequence[ShownCell]
"""Empty where the front end does not tell."""


@dataclass(frozen=True)
class Handover:
    """What came of applying a fix or of taking it back, and what the notebook's cells need now."""

    said: str
    """Prose."""
    edits: tuple[Edit, ...] = ()
    code: str | None = None
    """For a new cell."""
    after_cell_id: str | None = None
    is_refusal: bool = False
    """What was asked for is needed and has not happened, so no later cell may count on it."""
    next_step: str = ""
    """Prose."""
