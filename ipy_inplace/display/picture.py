"""The history of the gradients as a grid of bounded size, in which no bad state gets lost."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ipy_inplace.core.records import GradientHistory, ParameterState, ParameterStep, ReportData

MOST_ROWS, MOST_COLUMNS = 500, 200
STATES: tuple[ParameterState, ...] = (
    "non-finite",
    "no gradient",
    "not stepped",
    "not moving",
    "frozen",
    "trains",
)
"""The worst comes first."""
_BAD_STATES = STATES[:-1]
_NAME_PARTS = re.compile(r"\[[^\]]*\]|\.?[^.\[]+|.", re.DOTALL)
_LONGEST_NAME = 120


class Row(NamedTuple):
    """One parameter, or several that have had the same bad states."""

    module: str
    name: str
    members: int
    troubles: dict[ParameterState, int]
    """Each bad state, worst first, with the number of kept steps in which a member had it."""
    cells: list[ParameterStep | None]


@dataclass(frozen=True)
class Picture:
    columns: list[tuple[int, int]]
    """The first and the last step of each."""
    rows: list[Row]
    parameters: int
    troubles: dict[ParameterState, int]
    """Each bad state, worst first, with the number of parameters that had it in some step."""
    kept_steps: int
    total_steps: int

    @property
    def is_grouped(self) -> bool:
        return len(self.rows) < self.parameters

    @property
    def merges_steps(self) -> bool:
        return len(self.columns) < self.kept_steps


class _Parameter(NamedTuple):
    position: int
    parts: list[str]
    entries: Sequence[ParameterStep | None]
    bad_steps: dict[ParameterState, list[int]]


def has_picture(report: ReportData) -> bool:
    return bool(report.gradient_history.steps and report.gradient_history.parameters)


def explains_lead(report: ReportData) -> bool:
    """Whether the picture helps to see the finding or hazard that the report leads with."""
    return any(lead.cause.shows_in_gradients for lead in (*report.findings, *report.hazards)[:1])


class Painter:
    """Makes pictures of one history, each as coarse as it is asked to be."""

    def __init__(self, history: GradientHistory) -> None:
        self._history = history
        self._alike: dict[frozenset[ParameterState], list[_Parameter]] = defaultdict(list)
        for position, (name, entries) in enumerate(history.parameters.items()):
            parameter = _parameter(position, name, entries)
            self._alike[frozenset(parameter.bad_steps)].append(parameter)

    def picture(self, most_rows: int = MOST_ROWS, most_columns: int = MOST_COLUMNS) -> Picture:
        """Return the picture. `most_rows` has to allow for all 32 sets of bad states."""
        steps = self._history.steps
        width = math.ceil(len(steps) / most_columns)
        spans = [slice(start, start + width) for start in range(0, len(steps), width)]
        groups = sorted(self._groups(most_rows), key=lambda group: group[0].position)
        modules: dict[str, list[Row]] = defaultdict(list)
        for row in (_row(group, spans) for group in groups):
            modules[row.module].append(row)
        counts = {
            state: sum(len(alike) for states, alike in self._alike.items() if state in states)
            for state in _BAD_STATES
        }
        return Picture(
            columns=[(steps[span][0], steps[span][-1]) for span in spans],
            rows=[*itertools.chain.from_iterable(modules.values())],
            parameters=len(self._history.parameters),
            troubles={state: count for state, count in counts.items() if count},
            kept_steps=len(steps),
            total_steps=max(self._history.total_steps, len(steps)),
        )

    def _groups(self, most: int) -> list[list[_Parameter]]:
        """Group only parameters with the same bad states, so that the rare ones keep their rows."""
        groups: list[list[_Parameter]] = []
        for done, alike in enumerate(sorted(self._alike.values(), key=len)):
            groups += _by_module(alike, (most - len(groups)) // (len(self._alike) - done))
        return groups


def _parameter(position: int, name: str, entries: Sequence[ParameterStep | None]) -> _Parameter:
    bad_steps: dict[ParameterState, list[int]] = defaultdict(list)
    shown = list(entries)
    for step, entry in enumerate(entries):
        if entry is None:
            continue
        if entry.gradient_norm is not None and not math.isfinite(entry.gradient_norm):
            shown[step] = entry = entry._replace(state="non-finite")
        if entry.state != "trains":
            bad_steps[entry.state].append(step)
    return _Parameter(position, _NAME_PARTS.findall(name) or [""], shown, bad_steps)


def _by_module(parameters: list[_Parameter], most: int) -> list[list[_Parameter]]:
    """Return at most so many groups: the innermost modules that fit, or runs of neighbours."""
    groups = [[parameter] for parameter in parameters]
    for depth in range(max(len(parameter.parts) for parameter in parameters) - 1, 0, -1):
        if len(groups) <= most:
            break
        modules: dict[str, list[_Parameter]] = defaultdict(list)
        for parameter in parameters:
            modules["".join(parameter.parts[:depth])].append(parameter)
        if len(modules) < most / 8:  # a long list of layers would become a single row
            break
        groups = list(modules.values())
    size = math.ceil(len(groups) / most)
    runs = (groups[start : start + size] for start in range(0, len(groups), size))
    return [[*itertools.chain.from_iterable(run)] for run in runs]


def _row(group: list[_Parameter], spans: list[slice]) -> Row:
    troubles = {
        state: len({step for member in group for step in member.bad_steps[state]})
        for state in _BAD_STATES
        if state in group[0].bad_steps
    }
    by_step = list(zip(*(member.entries for member in group), strict=False))
    cells = [_worst(itertools.chain.from_iterable(by_step[span])) for span in spans]
    module, name = _label([member.parts for member in group])
    return Row(module[-_LONGEST_NAME:], name[-_LONGEST_NAME:], len(group), troubles, cells)


def _label(names: list[list[str]]) -> tuple[str, str]:
    """Return the module that all the names are in, and what they are called there."""
    depth = 0
    while all(len(parts) > depth + 1 and parts[depth] == names[0][depth] for parts in names):
        depth += 1
    first, last = (parts[depth].removeprefix(".") for parts in (names[0], names[-1]))
    return "".join(names[0][:depth]), first if first == last else f"{first} … {last}"


def _worst(entries: Iterable[ParameterStep | None]) -> ParameterStep | None:
    """Return the worst state among the entries, with the largest values that go with it."""
    present = list(filter(None, entries))
    if len(present) < 2:
        return present[0] if present else None
    state = min({entry.state for entry in present}, key=STATES.index)
    _, norms, ratios = zip(*(entry for entry in present if entry.state == state), strict=True)
    return ParameterStep(state, _largest(norms), _largest(ratios))


def _largest(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.nan if any(map(math.isnan, known)) else max(known, default=None)
