"""How a re-run went, as records. `display/wording/` has the sentences for them."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from ipy_inplace.core.places import Site


class Refusal(Enum):
    """What a re-run was about to do when it was stopped."""

    START_PROCESS = auto()
    NETWORK = auto()
    INPUT = auto()
    WRITE_FILE = auto()
    DESCRIPTOR = auto()
    DATABASE = auto()
    OTHER_CALL = auto()
    IMPORT = auto()
    NATIVE_CODE = auto()
    RAW_THREAD = auto()
    OLD_THREAD = auto()
    OLD_EVENT_LOOP = auto()
    TORCH_SETTING = auto()
    FRONT_END = auto()
    OTHER_CELL = auto()
    CHANGE_IPYTHON = auto()
    COLLECTIVE = auto()
    PROCESS_GROUP = auto()
    UNCOPIED_OBJECT = auto()
    UNCOPIED_LEAF = auto()
    UNCOPIED_SCRIPT = auto()
    COPY_FAILED = auto()
    OUT_OF_MEMORY = auto()
    OTHER_RERUN = auto()
    LEFT_OUT_RESULT = auto()
    RAISED = auto()


@dataclass(frozen=True)
class Reason:
    """A refusal, with the things that it was about."""

    refusal: Refusal
    name: str | None = None
    """Of the file, function, package, class or error."""
    variable: str | None = None
    """The user's variable that holds the object."""
    is_part: bool = False
    """The object is only a part of that variable's value."""


@dataclass(frozen=True)
class Finished:
    """A re-run came to its end, or an observer had seen enough."""


@dataclass(frozen=True)
class Raised:
    """A re-run ended in an exception. Two are equal if their classes have one name."""

    name: str
    message: str = field(compare=False)


@dataclass(frozen=True)
class Declined:
    """A re-run, or one statement of it, was stopped before something that cannot be undone."""

    reason: Reason
    site: Site | None = None
    package: str | None = None
    """Allowing this package would let it go on."""

    @property
    def refusal(self) -> Refusal:
        return self.reason.refusal


@dataclass(frozen=True)
class OutOfTime:
    pass


Ending = Finished | Raised | Declined | OutOfTime


class Deviation(Enum):
    """A way in which a re-run differed from the user's run."""

    NO_WORKERS = auto()
    ONE_RANK = auto()


class Part(Enum):
    """Which kind of code a re-run ran."""

    CELLS = auto()
    CALL = auto()
    STATEMENT = auto()
    BLOCK = auto()
    LOOP_BODY = auto()
    PINNED_LOOP_BODY = auto()
    """With the batch and the random branches of the pass that failed."""


@dataclass(frozen=True)
class Extent:
    """What a re-run ran."""

    part: Part
    labels: tuple[str, ...]
    """Those of the cells, the place of the statement, or the name of the function."""


class MatchLevel(IntEnum):
    """How closely a re-run's failure resembles the original."""

    OTHER = 0
    NONFINITE_ALIKE = 1
    """For a step that the guard has stopped: the same variables are non-finite."""
    ALIKE = 2
    """The same operations, up to sizes and the number of loop repeats."""
    SAME_GRAPH = 3
    SAME_VALUES = 4


class Obstacle(Enum):
    """Why a line is unknown, where it is not the way in which a re-run ended."""

    NOT_RERUN = auto()
    UNSEEN = auto()
    NO_MATCH = auto()
    OTHER_PATH = auto()
    CHANGED_FILE = auto()
    INTERRUPTED = auto()


@dataclass(frozen=True)
class Progress:
    """The pass at which a loop goes on."""

    variable: str
    value: int
    scheduler: str | None = None
    """One that has counted a part of the failed pass, which is therefore not repeated."""


@dataclass(frozen=True, kw_only=True)
class NextRun:
    """What is left to run once a fix is applied."""

    cells: tuple[int, ...] = ()
    code: str | None = None
    """To be run in place of `cells`, where those cannot simply be run again."""
    builds: tuple[str, ...] = ()
    """The models that running `cells` makes anew."""
    keeps_weights: bool = False
    """A run of the code was seen to train weights that exist already, and to set none."""
    makes_weights: bool = False
    """It was seen to make the weights that it trains, as inside a function."""
    goes_on_at: Progress | None = None
    starts_over: bool = False
    """A loop that had got some way runs from its beginning."""
    schedulers: tuple[str, ...] = ()
    """Those that do not start over with it."""
    reload: bool = False
    """An edit of a file takes effect only when that is imported again."""


class HalfWritten(OSError):
    """A file could be neither written nor put back. `filename` is a backup of its old text."""
