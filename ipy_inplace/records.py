"""What an investigation found: plain data that holds no tensor, frame or graph.

Fields described as prose are sentences in which code stands between backticks, as `quoted` writes
it and `prose_parts` reads it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal[
    "saved",
    "leaf",
    "view",
    "inference",
    "overlap",
    "twice",
    "silent",
    "unsupported",
    "cut",
    "nonfinite",
    "derivative",
]
Evidence = Literal["observed", "reproduced", "graph"]
Verdict = Literal["verified", "runs", "untested", "differs"]
EventName = Literal["made", "view", "saved", "written", "gap", "backward", "needed"]


def quoted(code: str) -> str:
    """`code` as it stands in prose: on one line, fenced by more backticks than it contains."""
    code = re.sub(r"\s*[\r\n]\s*", " ", code)
    longest = max(map(len, re.findall("`+", code)), default=0)
    fence, pad = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{pad}{code}{pad}{fence}"


def prose_parts(prose: str) -> Iterator[tuple[str, bool]]:
    """The pieces of a sentence, each with whether it is code."""
    position = 0
    for match in re.finditer(r"(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)", prose):
        yield prose[position : match.start()], False
        yield match[2].strip(" ") if len(match[1]) > 1 else match[2], True
        position = match.end()
    yield prose[position:], False


def source_label(cell: int | None, file: str | None) -> str:
    """`In[3]`, or a file's name without its folder."""
    return f"In[{cell}]" if cell is not None else re.split(r"[\\/]", file or "?")[-1]


@dataclass(frozen=True, kw_only=True)
class Frame:
    """A span of code. Lines count from 1 and columns, in characters, from 0, as in the editor."""

    cell: int | None = None
    file: str | None = None
    line: int
    code: str
    """The whole lines that the span touches, less `indent` leading characters on each."""
    column: int = 0
    end_line: int = 0
    end_column: int = 0
    indent: int = 0
    function: str | None = None
    library: bool = False
    cell_id: str | None = None

    @property
    def label(self) -> str:
        return f"{source_label(self.cell, self.file)}:{self.line}"

    @property
    def place(self) -> tuple[int | None, str | None, int]:
        return self.cell, self.file, self.line

    def split(self) -> tuple[str, str, str]:
        """`code` before, within and after the span."""
        start = max(self.column - self.indent, 0)
        end = max(self.code.rfind("\n") + 1 + self.end_column - self.indent, start)
        return self.code[:start], self.code[start:end], self.code[end:]


@dataclass(frozen=True, kw_only=True)
class Site(Frame):
    """The innermost line of the user's own code at which something happened."""

    stack: tuple[Frame, ...] = ()
    """From the cell inwards, through this line and on into libraries."""

    @property
    def own_frames(self) -> list[Frame]:
        return [frame for frame in self.stack if not frame.library]

    @property
    def library_frames(self) -> list[Frame]:
        """The way from this line into library code."""
        return list(itertools.takewhile(lambda frame: frame.library, self.stack[::-1]))[::-1]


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
    kind: Kind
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
    latent: bool = False
    """Seen only in a re-run that took another path, or once an earlier finding was mended."""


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
    older: tuple[Edit, ...] = ()
    """The same edit of the cell's earlier runs, whose code is still in use."""

    @property
    def label(self) -> str:
        return source_label(self.cell, self.file)


@dataclass(frozen=True)
class Comparison:
    """What a fix was compared with the reference on."""

    gradients: int
    steps: int
    largest_difference: float


@dataclass(frozen=True, kw_only=True)
class Fix:
    verdict: Verdict
    title: str
    """Prose: what the edits do."""
    edits: tuple[Edit, ...]
    check: str
    """Prose: what was run and compared."""
    changes: str | None = None
    """Prose: how the fix changes the training, if it does."""
    comparison: Comparison | None = None
    rerun: tuple[int, ...] = ()
    """The cells to run again after the edits, in order."""
    rebuilds: bool = False
    """Running them makes the model anew."""
    graph_cells: tuple[int, ...] = ()
    """The cells that built the failed graph. They run again even once the fix is applied."""
    edits_setup: bool = False
    """An edited line ran only when the model or its data was made."""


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
    """The save, the write or the need of a finding or hazard."""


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
    sources: dict[str, str] = field(default_factory=dict)
    """The text of the user's cells (under `In[3]`) and files (under their path) in `events`."""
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


# What the sentences of a report are made from. These are no part of its JSON.


@dataclass(frozen=True)
class Finished:
    """A re-run came to its end, or an observer had seen enough."""


@dataclass(frozen=True)
class Raised:
    kind: str
    message: str = field(compare=False)


@dataclass(frozen=True)
class Declined:
    """A re-run, or one statement of it, was stopped before something that cannot be undone."""

    reason: str
    """A clause, such as "it would use the network"."""
    site: Site | None = None
    package: str | None = None
    """Allowing this package would let it go on."""


@dataclass(frozen=True)
class OutOfTime:
    pass


Ending = Finished | Raised | Declined | OutOfTime


@dataclass(frozen=True, kw_only=True)
class NextRun:
    """What is left to run once a fix is applied."""

    cells: tuple[int, ...] = ()
    code: str | None = None
    """To be run in place of `cells`, where those cannot simply be run again."""
    builds: tuple[str, ...] = ()
    """The models that running `cells` makes anew."""
    keeps_weights: bool = False
    """The code trains a model that exists already."""
    reload: bool = False
    """An edit of a file takes effect only when that is imported again."""


@dataclass(frozen=True)
class Handover:
    """What came of applying a fix or of taking it back, and what the notebook's cells need now."""

    said: str
    """Prose."""
    is_done: bool = False
    edits: tuple[Edit, ...] = ()
    code: str | None = None
    """For a new cell."""
    after_cell_id: str | None = None
    next_step: str = ""
    """Prose."""


@dataclass(frozen=True)
class Differences:
    """How a run differs from the reference, in the user's names."""

    losses: tuple[str, ...] = ()
    """The labels of the backward calls that start from another value."""
    lost: tuple[str, ...] = ()
    gained: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    """Parameters that lose, gain or change their gradient, at the first point where any does."""
    effects: tuple[str, ...] = ()
    """Other state that ends up with other values."""
