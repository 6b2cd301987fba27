"""The one place that decides whether a re-run's write is the one that the user's run made."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from ipy_inplace.core.causes import SecondBackward
from ipy_inplace.core.outcomes import MatchLevel
from ipy_inplace.core.places import Site
from ipy_inplace.core.records import Finding
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.progress import Lines
from ipy_inplace.reproduce.choices import Choices, Level
from ipy_inplace.reproduce.rivals import Original, Rivals
from ipy_inplace.run.execution import Program
from ipy_inplace.run.runner import Runner
from ipy_inplace.source.syntax.branches import conditions_of
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.variables import own_nodes
from ipy_inplace.torch_api.tensors import storage_of, unobserved


class Certainty(NamedTuple):
    is_certain: bool
    rivals: Sequence[Site] = ()
    """The other lines that could have made the write, as far as they are known."""


class Witness:
    """Holds what the user's own run showed against what re-runs show."""

    def __init__(self, runner: Runner, failure: Failure | None, seen: Finding) -> None:
        self._runner, self._failure, self._seen = runner, failure, seen
        self._choices = Choices(runner.sources)

    def certainty(
        self, finding: Finding, program: Program, match: MatchLevel, is_from_start: bool
    ) -> Certainty:
        """Decide for the first finding of a re-run that failed alike. This may take another run."""
        seen, cause = self._seen, finding.cause
        if seen.written and finding.written:  # it was seen live
            return Certainty(seen.written.place == finding.written.place or cause.is_silent)
        if finding.written is None or cause.has_one_line:
            return Certainty(True)
        # Equal values say nothing of a write that changed none, unless the state was the same too.
        has_same_values = self._failure is not None and match is MatchLevel.SAME_VALUES
        if has_same_values and (finding.elements_changed or is_from_start):
            return Certainty(True)
        levels = self._choices.levels(finding)
        has_as_many_writes = _writes(seen) in (_writes(finding), None, 1)
        if has_as_many_writes and not any(level.is_choice for level in levels):
            return Certainty(True)
        if isinstance(cause, SecondBackward):
            rivals = [] if cause.in_every_step or has_same_values else self._other_calls(levels)
            return Certainty(not rivals, rivals)
        if cause.is_silent:  # a write through NumPy, at which no run can be stopped
            return Certainty(is_from_start)
        found = self._rivals(finding, program, _writes(seen) in (_writes(finding), None))
        return Certainty(found == [], found or ())

    def _rivals(self, finding: Finding, program: Program, has_as_many: bool) -> list[Site] | None:
        failure = self._failure
        with unobserved():
            tensor = failure.raising_save.tensor if failure else None
            storage = None if tensor is None else storage_of(tensor)
        producer = failure.fields.producer if failure else None
        lines = Lines()
        rivals = Rivals(finding, self._choices, Original(storage, producer, has_as_many), lines)
        return self._runner.run(program, observers=[lines, rivals])[rivals]

    def _other_calls(self, levels: Sequence[Level]) -> list[Site]:
        """Return the backward calls in other branches of the functions around the earlier one."""
        return [
            self._runner.sources.site_of(level.source, node)
            for level in levels
            for node in own_nodes(level.scope)
            if isinstance(node, ast.Call) and called_name(node) in ("backward", "grad")
            if node not in (level.node, level.backward) and conditions_of(level.source, node)
        ]


def _writes(finding: Finding) -> int | None:
    """Return how far the tensor's version moved after the save."""
    saved, found = finding.saved_version, finding.found_version
    return None if saved is None or found is None else found - saved
